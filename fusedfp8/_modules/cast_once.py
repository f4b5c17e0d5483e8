"""`cast_once`: several micro-batches share one cast of each weight."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._autograd.cast_weights import CastWeight
from .._formats.recipe import Recipe, has_plain_blocks, key_of
from .._torch_ops import dispatch
from .linear import FusedFP8Linear
from .mlp import FusedFP8MLP

SAMPLE_SIZE = 256


@contextlib.contextmanager
def cast_once(model: nn.Module) -> Iterator[None]:
    """Within this scope, training passes share one cast of each `FusedFP8Linear`'s and `FusedFP8MLP`'s weights.

    The weights must not change meanwhile, so step the optimizer after it. A change raises `RuntimeError`, at the
    latest when the scope ends, which waits for the GPU. The casts take two bytes for each element until then.
    """
    weights = _weights_to_cast(model)
    with contextlib.ExitStack() as cleanup:
        watches = {id(weight): _cast(name, weight, recipe, cleanup) for name, weight, recipe in weights}
        _show_casts_to_compiled_graphs(model)

        def refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if id(parameter) in watches:
                    name = watches[id(parameter)].name
                    raise RuntimeError(f"the optimizer would change {name} within cast_once: step after the scope")

        cleanup.enter_context(register_optimizer_step_pre_hook(refuse_step))
        yield
        _check_contents(list(watches.values()))


def own_weights_to_cast(module: nn.Module) -> Iterator[tuple[str, Tensor, Recipe]]:
    if isinstance(module, (FusedFP8Linear, FusedFP8MLP)) and has_plain_blocks(module.recipe):
        for name in module._weight_names:
            weight = module._parameters.get(name)
            if weight is not None and weight.requires_grad and not module._is_frozen(name):
                yield name, weight, module.recipe


def _weights_to_cast(model: nn.Module) -> list[tuple[str, Tensor, Recipe]]:
    """A tied weight comes once."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    found: dict[int, tuple[str, Tensor, Recipe]] = {}
    for prefix, module in model.named_modules():
        for name, weight, recipe in own_weights_to_cast(module):
            found.setdefault(id(weight), (f"{prefix}.{name}".lstrip("."), weight, recipe))
    return list(found.values())


@_disable_dynamo
def _cast(name: str, weight: Tensor, recipe: Recipe, cleanup: contextlib.ExitStack) -> "Watch":
    if type(weight) is not nn.Parameter or weight.is_meta:
        raise TypeError(f"{name} must be a plain Parameter with memory for cast_once; under FSDP2, use gather_in_fp8")
    if getattr(weight, "fp8_cast", None) is not None:
        raise RuntimeError(f"{name} is within cast_once already")
    _refuse_capture(weight)
    values, scale, transposed, checksums = dispatch.weight_copies(weight.detach(), recipe)
    cast, watch = CastWeight(values, scale, transposed, key_of(recipe)), Watch(name, weight, checksums)
    cast.check = watch.check
    cleanup.enter_context(weight.register_hook(watch.after_backward))
    cleanup.callback(vars(weight).pop, "fp8_cast", None)
    vars(weight)["fp8_cast"] = cast
    return watch


@_disable_dynamo
def _show_casts_to_compiled_graphs(model: nn.Module) -> None:
    """Dynamo may skip a parameter's guards while its module's dict is unchanged, and so keep a graph that casts."""
    for module in model.modules():
        if isinstance(module, (FusedFP8Linear, FusedFP8MLP)):
            parameters = dict(module._parameters)
            module._parameters.clear()
            module._parameters.update(parameters)


def sample_of(weight: Tensor) -> Tensor:
    return weight.detach().diagonal()[:SAMPLE_SIZE].clone()


class Watch:
    """Notices a change to a weight.

    `_version` tells of most at once. Fused optimizers and writes through `.data` pass it by, so the checksums decide.
    Those miss a change that is undone again, as a perturbation for one pass is, so each backward pass keeps a sample.
    """

    def __init__(self, name: str, weight: Tensor, checksums: Tensor) -> None:
        self.name, self.weight, self.checksums = name, weight, checksums
        self.state = self._state()
        self.samples = [sample_of(self.weight)]

    def _state(self) -> tuple[Any, ...]:
        weight = self.weight
        return weight._version, weight.data_ptr(), weight.shape, weight.stride(), weight.dtype

    def check(self) -> None:
        """Without waiting for the GPU."""
        _refuse_capture(self.weight)
        if self._state() != self.state:
            self.fail()

    def after_backward(self, gradient: Tensor | None) -> None:
        """Unlike a layer's Python, a hook runs in a compiled model too."""
        self.check()
        self.samples.append(sample_of(self.weight))

    def differences(self) -> Tensor:
        self.check()
        samples = torch.stack(self.samples).view(torch.uint8)  # so that a NaN equals itself
        return (dispatch.checksums(self.weight.detach()) != self.checksums).any() | (samples != samples[0]).any()

    def fail(self) -> NoReturn:
        raise RuntimeError(
            f"{self.name} was changed within cast_once, so passes since then have used its old values: "
            "change it outside the scope"
        )


@_disable_dynamo
def _check_contents(watches: list[Watch]) -> None:
    differences = [watch.differences() for watch in watches]  # all are queued before the first wait
    for watch, differs in zip(watches, differences):
        if differs:
            watch.fail()


def _refuse_capture(weight: Tensor) -> None:
    if weight.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot be captured with cast_once: its replays would outlive the casts")
