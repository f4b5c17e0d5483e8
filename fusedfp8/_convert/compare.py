"""`compare`: what FP8 would change in a model, on the caller's own input."""

import bisect
import contextlib
import copy
import functools
import glob
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._formats.recipe import DEFAULT, Recipe
from .._modules.freezable import Freezable
from .._modules.inputs import copy_of
from .selection import Rules, checked_options, select

LAYERS_SHOWN = 10
ROWS_AT_ONCE = 256  # of the logits, whose FP32 copies are large
Hook = Callable[[nn.Module, Any, Any, torch.Tensor], torch.Tensor | None]


class Change(NamedTuple):
    """Of the logits, averaged over positions."""

    kl: float  # from the float model's distribution to the FP8 one's, in nats
    top1: float  # the share of positions whose likeliest class is the same

    def __str__(self) -> str:
        return f"KL {self.kl:.3g}, top-1 agreement {self.top1:.1%}"


@dataclass(frozen=True)
class Comparison:
    errors: dict[str, float]  # each layer's relative error on the float model's own activations, worst first
    kl: float  # with all of those layers in FP8
    top1: float
    skip: list[str]  # for `convert`: the caller's patterns, and the worst layers that the budget cannot afford
    with_skip: Change  # measured with those left in floats
    budget: float | None

    def __str__(self) -> str:
        return self.describe(LAYERS_SHOWN)

    def describe(self, layers: int) -> str:
        """With this many of the worst layers."""
        errors = list(self.errors.items())
        lines = [f"With {len(errors)} layers in FP8: {Change(self.kl, self.top1)}.", "Each layer's error, worst first:"]
        lines += [f"{error:8.2%}  {name}" for name, error in errors[:layers]]
        if rest := errors[layers:]:
            lines.append(f"{len(rest)} more, from {rest[0][1]:.2%} down to {rest[-1][1]:.2%}.")
        if self.budget is not None:
            lines += [f"For a KL of at most {self.budget:g}, this gives {self.with_skip}:", f"skip={self.skip!r}"]
        return "\n".join(lines)


def compare(
    model: nn.Module,
    /,
    *args: Any,
    budget: float | None = None,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    recipe: Recipe | None = None,
    min_features: int | None = None,
    **kwargs: Any,
) -> Comparison:
    """Run `model(*args, **kwargs)` as it is, and as `convert(model, freeze=True)` would make it. It is not changed.

    Args:
        model: a float one. Its output's `logits` are compared, or else its first float tensor.
        budget: the largest KL divergence to accept. The result's `skip` then meets it.
        skip, include, recipe, min_features: as for `convert`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    rules = checked_options(skip, include, recipe, min_features)
    patterns = rules.skip
    if budget is not None and not (isinstance(budget, (int, float)) and budget >= 0):
        raise ValueError(f"budget must be a KL divergence of 0 or more, not {budget!r}")
    if name := next((name or "it" for name, each in model.named_modules() if isinstance(each, Freezable)), None):
        raise ValueError(f"model must be a float one, but {name} runs in FP8 already: call compare before convert")

    trial = _Trial(model, args, kwargs, recipe or DEFAULT, rules)
    # Code that is compiled already would not call new hooks.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), _evaluating(model):
        errors = trial.layer_errors(patterns)
        worst = [glob.escape(name) for name in errors]

        @functools.cache
        def without_the_worst(count: int) -> Change:
            return trial.change([*patterns, *worst[:count]])

        def is_within_budget(count: int) -> bool:
            return budget is None or without_the_worst(count).kl <= budget

        # Leaving one more layer does not always help, but bisection ends on a count that it has seen to be enough.
        count = 0 if is_within_budget(0) else bisect.bisect_left(range(len(worst)), True, key=is_within_budget)
        return Comparison(errors, *without_the_worst(0), [*patterns, *worst[:count]], without_the_worst(count), budget)


class _Trial:
    """Runs the model with hooks that compute each layer in FP8 beside it, so no layer is touched."""

    def __init__(self, model: nn.Module, args: Any, kwargs: dict[str, Any], recipe: Recipe, rules: Rules) -> None:
        self.model, self.inputs, self.recipe, self.rules = model, (args, kwargs), recipe, rules

    def layer_errors(self, skip: list[str]) -> dict[str, float]:
        """Also keeps the float model's logits. A layer that the input does not reach has no entry."""
        squares: dict[nn.Module, torch.Tensor] = {}

        def measure(layer: nn.Module, args: Any, kwargs: Any, out: torch.Tensor) -> None:
            pair = self._in_fp8(layer, args, kwargs, out).double() - out, out.double()
            squares[layer] = squares.get(layer, 0) + torch.stack([each.square().sum() for each in pair])

        self.expected = self._logits(skip, measure)
        if not squares:
            raise ValueError("model must run a layer that convert would take: see its report, and min_features")
        errors = {
            name: math.sqrt(squares[layer][0] / squares[layer][1]) if squares[layer][0] else 0.0
            for name, layer in self.model.named_modules()
            if layer in squares
        }
        return dict(sorted(errors.items(), key=lambda each: -math.inf if math.isnan(each[1]) else -each[1]))

    def change(self, skip: list[str]) -> Change:
        logits, kl = self._logits(skip, self._in_fp8), 0.0
        for rows in zip(self.expected.split(ROWS_AT_ONCE), logits.split(ROWS_AT_ONCE)):
            expected, found = (each.float().log_softmax(-1) for each in rows)
            kl += float((expected.exp() * (expected - found)).where(expected != -math.inf, 0).sum())
        top1 = float((logits.argmax(-1) == self.expected.argmax(-1)).float().mean())
        return Change(max(kl, 0.0) / len(logits), top1)

    def _in_fp8(self, layer: nn.Module, args: Any, kwargs: Any, out: torch.Tensor) -> torch.Tensor:
        twin: Any = copy.copy(layer)
        cls = self.classes[layer]
        cls._adopted(twin)
        twin.__class__, twin.recipe = cls, self.recipe
        if hook := getattr(layer, "_hf_hook", None):  # accelerate has put offloaded weights away again
            args, kwargs = hook.pre_forward(layer, *args, **kwargs)
        result: torch.Tensor = cls.forward(twin.freeze(), *args, **kwargs)
        if hook:
            result = hook.post_forward(layer, result)
        return result.to(out.device)

    def _logits(self, skip: list[str], hook: Hook) -> torch.Tensor:
        """`[positions, classes]`, without the padding."""
        layers = select(self.model, True, self.rules._replace(skip=skip))
        self.classes = {each.module: each.verdict for each in layers if isinstance(each.verdict, type)}
        args, kwargs = copy_of(self.inputs)
        with contextlib.ExitStack() as stack:
            gpus = {each.device for each in self.model.parameters() if each.is_cuda}
            stack.enter_context(torch.random.fork_rng(gpus))  # every run draws the same numbers
            for layer in self.classes:
                stack.enter_context(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
            out = self.model(*args, **kwargs)
        leaves = [getattr(out, "logits", None), *tree_leaves(out)]
        floats = [each for each in leaves if isinstance(each, torch.Tensor) and each.is_floating_point() and each.ndim]
        if not floats or not floats[0].numel():
            raise ValueError(f"model must return logits or a float tensor that is not empty, not {type(out).__name__}")
        logits, mask = floats[0], kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.shape == logits.shape[:-1] and not _is_seq2seq(self.model):
            return logits[mask.to(logits.device).bool()]
        return logits.reshape(-1, logits.shape[-1])


def _is_seq2seq(model: nn.Module) -> bool:
    """Its `attention_mask` is the encoder's, and its logits are the decoder's."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout would hide FP8's error, and a batch norm would learn from the input."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
