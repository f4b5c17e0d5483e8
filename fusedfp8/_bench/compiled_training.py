"""Compiled training steps of an MLP and of a Llama block, in each of their forms, with the memory that they take."""

import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._models.convert import convert
from .._modules.mlp import FusedFP8MLP
from .._torch.functional import linear
from . import llama
from .timing import Method, Row, race
from .warming import Job

STANDARD_STEPS = [(8192, *llama.LLAMA_8B)]
MLP_FORMS = ("fused", "recompute", "plain", "BF16")
MEGABYTE = 1e6


@dataclass(frozen=True)
class Step:
    """A forward and a backward pass."""

    forward: Callable[[Tensor], Tensor]
    module: nn.Module
    x: Tensor
    dy: Tensor

    def __call__(self, _: int = 0) -> Sequence[Tensor]:
        leaf = self.x.detach().requires_grad_()
        return torch.autograd.grad(self.forward(leaf), [leaf, *self.module.parameters()], self.dy)

    def saved_bytes(self) -> int:
        """What the forward pass leaves allocated, but for its result."""
        before = torch.cuda.memory_allocated()
        out = self.forward(self.x.detach().requires_grad_())
        return torch.cuda.memory_allocated() - before - out.nbytes

    def peak_bytes(self) -> int:
        """With the parameters and their gradients."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self()
        return torch.cuda.max_memory_allocated() - before + sum(each.nbytes for each in self.module.parameters())


def _step(function: Callable[..., Tensor], module: nn.Module, tokens: int, hidden: int, *arguments: Any) -> Step:
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    x, dy = (torch.randn(1, tokens, hidden, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    return Step(lambda leaf: compiled(module, leaf, *arguments), module, x, dy)


def as_two_layers(mlp: FusedFP8MLP, x: Tensor, multiply: Callable[..., Any]) -> Tensor:
    normed = functional.rms_norm(x, x.shape[-1:], mlp.norm_weight, mlp.eps)
    gate, up = multiply(normed, mlp.gate_up).chunk(2, -1)
    out: Tensor = x + multiply(functional.silu(gate) * up, mlp.down)
    return out


def mlp_step(form: str, tokens: int, hidden: int, intermediate: int) -> Step:
    torch.manual_seed(0)
    mlp = FusedFP8MLP(hidden, intermediate, device="cuda", dtype=torch.bfloat16)
    if form in ("plain", "BF16"):
        return _step(as_two_layers, mlp, tokens, hidden, linear if form == "plain" else functional.linear)
    mlp.recompute = form == "recompute"
    return _step(FusedFP8MLP.forward, mlp, tokens, hidden)


def block_forms() -> list[str]:
    """torchao advises leaving narrow layers, such as K and V, in BF16. It is raced both ways."""
    peers = ["torchao", "torchao, BF16 K V"] if importlib.util.find_spec("torchao") else []
    return ["fused", "unfused", *peers, "BF16"]


def block_step(form: str, tokens: int, hidden: int, intermediate: int) -> Step:
    torch.manual_seed(0)
    block = llama.on_gpu(lambda: llama.Block(hidden, intermediate))
    if form.startswith("torchao"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        left = () if form == "torchao" else ("k", "v")
        config = Float8LinearConfig.from_recipe_name("tensorwise")
        convert_to_float8_training(block, module_filter_fn=lambda _, name: name not in left, config=config)
    elif form != "BF16":
        convert(block, fuse=form == "fused", min_features=0)
    return _step(llama.Block.forward, block, tokens, hidden, *llama.angles(tokens))


def _race(steps: dict[str, Step], method: Method) -> tuple[dict[str, float], dict[str, str]]:
    """The times; then the memory, and how far the fused form's gradients are from BF16's, at the worst."""
    torch.compiler.reset()
    pairs = zip(steps["fused"](), steps["BF16"](), strict=True)
    error = max(float((ours - theirs).float().norm() / theirs.float().norm()) for ours, theirs in pairs)
    times = race(steps, 1, method)
    memory = {
        f"{what} MB, {name}": f"{measure(step) / MEGABYTE:.0f}"
        for what, measure in (("saved", Step.saved_bytes), ("peak", Step.peak_bytes))
        for name, step in steps.items()
    }
    return times, memory | {"fused error": f"{error:.1%}"}


def mlp_against_plain(tokens: int, hidden: int, intermediate: int, method: Method) -> Row:
    steps = {form: mlp_step(form, tokens, hidden, intermediate) for form in MLP_FORMS}
    times, notes = _race(steps, method)
    ratios = {f"vs {name}": times[name] / times["fused"] for name in ("plain", "BF16")}
    return Row(tokens, (hidden, intermediate), times, ratios, notes)


def block_against_peers(tokens: int, hidden: int, intermediate: int, method: Method) -> Row:
    steps = {form: block_step(form, tokens, hidden, intermediate) for form in block_forms()}
    times, notes = _race(steps, method)
    ratios = {f"vs {name}": times[name] / times["fused"] for name in ("unfused", "BF16")}
    if peers := [time for name, time in times.items() if name.startswith("torchao")]:
        ratios["vs torchao"] = min(peers) / times["fused"]
    return Row(tokens, (hidden, intermediate), times, ratios, notes)


def _run_once(make_step: Callable[..., Step], form: str, case: tuple[int, ...]) -> None:
    torch.compiler.reset()
    make_step(form, *case)()


def mlp_jobs(cases: Iterable[tuple[int, ...]]) -> list[Job]:
    return [functools.partial(_run_once, mlp_step, form, case) for case in cases for form in MLP_FORMS]


def block_jobs(cases: Iterable[tuple[int, ...]]) -> list[Job]:
    return [functools.partial(_run_once, block_step, form, case) for case in cases for form in block_forms()]
