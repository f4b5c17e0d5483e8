"""Compiled training steps of an MLP and of a Llama block, in each of their forms, with the memory that they take."""

import copy
import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._convert.convert import convert
from .._functional.dense import linear
from .._modules.mlp import FusedFP8MLP
from . import llama
from .block import MAX_GRAPHS
from .timing import Method, Row, race
from .warming import Job

STANDARD_STEPS = [(8192, *llama.LLAMA_8B)]
MLP_FORMS = ("fused", "recompute", "plain", "BF16")
MEGABYTE = 1e6
DEPTH = 8
SHORT_SEQUENCE = 2048
# Inductor may sum a norm's rows and its columns in one kernel. That saves a read, but with casts in it too, the kernel
# can take milliseconds. So the baselines are also raced without.
APART = ", sums apart"


@dataclass(frozen=True)
class Step:
    """A forward and a backward pass."""

    function: Callable[[nn.Module, Tensor], Tensor]
    module: nn.Module
    x: Tensor
    dy: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.module, x)

    def stacked(self) -> "Step":
        """With copies of the module in a row, as in a model. There, what each one saves counts for more."""

        def in_a_row(modules: nn.Module, x: Tensor) -> Tensor:
            for module in modules.children():
                x = self.function(module, x)
            return x

        return Step(in_a_row, nn.ModuleList(copy.deepcopy(self.module) for _ in range(DEPTH)), self.x, self.dy)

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


class Block(llama.Block):
    def rotated(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Each token's heads stay together, as in transformers and torchtitan, so attention's output needs no copy."""
        return llama.rotate(heads.transpose(1, 2), cos[:, None], sin[:, None]).transpose(1, 2)


def _step(form: str, function: Callable[..., Tensor], module: nn.Module, shape: Sequence[int], *arguments: Any) -> Step:
    options: dict[str, Any] = {"triton.mix_order_reduction": False} if form.endswith(APART) else {}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    x, dy = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    return Step(lambda layer, leaf: compiled(layer, leaf, *arguments), module, x, dy)


def as_two_layers(mlp: FusedFP8MLP, x: Tensor, multiply: Callable[..., Any]) -> Tensor:
    normed = functional.rms_norm(x, x.shape[-1:], mlp.norm_weight, mlp.eps)
    gate, up = multiply(normed, mlp.gate_up).chunk(2, -1)
    out: Tensor = x + multiply(functional.silu(gate) * up, mlp.down)
    return out


def mlp_step(form: str, tokens: int, hidden: int, intermediate: int) -> Step:
    torch.manual_seed(0)
    mlp, shape = FusedFP8MLP(hidden, intermediate, device="cuda", dtype=torch.bfloat16), (1, tokens, hidden)
    if form in ("plain", "BF16"):
        return _step(form, as_two_layers, mlp, shape, linear if form == "plain" else functional.linear)
    mlp.recompute = form == "recompute"
    return _step(form, FusedFP8MLP.forward, mlp, shape)


def block_forms() -> list[str]:
    """torchao advises leaving narrow layers, such as K and V, in BF16. It is raced both ways."""
    peers = ["torchao", "torchao, BF16 K V"] if importlib.util.find_spec("torchao") else []
    return ["fused", "unfused", *(form + suffix for form in (*peers, "BF16") for suffix in ("", APART))]


def block_step(form: str, tokens: int, hidden: int, intermediate: int, length: int | None = None) -> Step:
    """On sequences of this `length`, or else on one."""
    length = length or tokens
    if tokens % length:
        raise ValueError(f"--tokens must be multiples of the sequences' length, {length}, not {tokens}")
    torch.manual_seed(0)
    block = llama.on_gpu(lambda: Block(hidden, intermediate))
    if form.startswith("torchao"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        left = ("k", "v") if "K V" in form else ()
        config = Float8LinearConfig.from_recipe_name("tensorwise")
        convert_to_float8_training(block, module_filter_fn=lambda _, name: name not in left, config=config)
    elif not form.startswith("BF16"):
        convert(block, fuse=form == "fused")
    return _step(form, Block.forward, block, (tokens // length, length, hidden), *llama.angles(length))


def _race(steps: dict[str, Step], method: Method) -> tuple[dict[str, float], dict[str, str]]:
    """The times; then the memory, and how far the fused form's gradients are from BF16's, at the worst."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
        times = race(steps, 1, method)
    pairs = zip(steps["fused"](), steps["BF16"](), strict=True)
    error = max(float((ours - theirs).float().norm() / theirs.float().norm()) for ours, theirs in pairs)
    memory = {
        f"{what} MB, {name}": f"{measure(step) / MEGABYTE:.0f}"
        for what, measure in (("saved", Step.saved_bytes), ("peak", Step.peak_bytes))
        for name, step in steps.items()
    }
    for name in ("fused", "BF16"):
        memory[f"peak MB of {DEPTH}, {name}"] = f"{steps[name].stacked().peak_bytes() / MEGABYTE:.0f}"
    return times, memory | {"fused error": f"{error:.1%}"}


def mlp_against_plain(tokens: int, hidden: int, intermediate: int, method: Method) -> Row:
    steps = {form: mlp_step(form, tokens, hidden, intermediate) for form in MLP_FORMS}
    times, notes = _race(steps, method)
    ratios = {f"vs {name}": times[name] / times["fused"] for name in ("plain", "BF16")}
    return Row(tokens, (hidden, intermediate), times, ratios, notes)


def block_against_peers(tokens: int, hidden: int, intermediate: int, method: Method, length: int | None = None) -> Row:
    steps = {form: block_step(form, tokens, hidden, intermediate, length) for form in block_forms()}
    times, notes = _race(steps, method)
    ratios = {}
    for baseline in ("unfused", "BF16", "torchao"):
        if of_its_forms := [time for form, time in times.items() if form.startswith(baseline)]:
            ratios[f"vs {baseline}"] = min(of_its_forms) / times["fused"]
    return Row(tokens, (hidden, intermediate), times, ratios, notes)


def _run_once(make_step: Callable[..., Step], form: str, *sizes: int | None) -> None:
    torch.compiler.reset()
    make_step(form, *sizes)()


def mlp_jobs(cases: Iterable[tuple[int, ...]]) -> list[Job]:
    return [functools.partial(_run_once, mlp_step, form, *case) for case in cases for form in MLP_FORMS]


def block_jobs(cases: Iterable[tuple[int, ...]], length: int | None = None) -> list[Job]:
    return [functools.partial(_run_once, block_step, form, *case, length) for case in cases for form in block_forms()]
