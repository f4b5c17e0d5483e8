"""Makes an engine's gated MLP one fused call where no graph pass does: in a shared expert, or an uncompiled model.

The model's own `forward` still runs, and so does its down layer's, with the all-reduce. But it gets a `FusedMLP` for
`self`, in which the first layer and the gate only pass the tokens on. The down layer's method then computes all three.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from ..._calls.call import LinearCall, Weight
from ..._calls.chain_call import Earlier
from ..._formats.blocks import FP8
from ..._formats.recipe import has_plain_blocks
from ..._functional.dense import Operand, chain_of, make_call
from ..._ops.contract import BoundOp
from ..._precompile.recording import on_meta
from ..._torch_ops import library
from .dense import Dense
from .experts import GATES
from .hooks import functions_of, is_a_known_forward, is_unpatched
from .kernels import kernels_of, meta
from .startup import compile_ahead

PARTS = "gate_up_proj", "act_fn", "down_proj"


@dataclass
class Deferred:
    """Tokens on their way to the down layer. It is no tensor, so any other use of it is an error."""

    tokens: Operand
    gate_up: Any
    gate: BoundOp
    ndim = 2  # vLLM's layers flatten an input that has more

    def through(self, down: Any, bias: torch.Tensor | None) -> torch.Tensor:
        weights = _weight_of(self.gate_up, self.gate_up.bias), _weight_of(down, bias)
        return _gated_mlp(self.tokens, weights, self.gate, down.quant_method.dense)


class FusedMLP:
    def __init__(self, mlp: nn.Module, parts: list[nn.Module], gate: BoundOp) -> None:
        self._mlp, self._parts, self._gate = mlp, parts, gate
        self._methods: list[Any] = [parts[0].quant_method, parts[-1].quant_method]
        # A patch replaces a function in its class, or hides it in a subclass or in an object.
        self._watched, self._names = [(type(mlp), "forward")], []
        for each in (*parts, *self._methods):
            functions = [*functions_of(type(each)), (type(each), "__call__")]
            self._watched += dict.fromkeys([*functions, *((type(each), name) for _, name in functions)])
            self._names += [(each, name) for name in dict.fromkeys(name for _, name in functions)]
        self._known_functions = self._functions()

    def __getattr__(self, name: str) -> Any:
        if name == "_mlp":  # a copy has none at first
            raise AttributeError(name)
        return getattr(self._mlp, name)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        is_fused = self._methods[0].may_defer() and self._is_as_built()
        return type(self._mlp).forward(self if is_fused else self._mlp, *arguments, **options)

    def gate_up_proj(self, x: Any) -> tuple[Deferred, None]:
        return Deferred(self._methods[0].tokens_of(x), self._parts[0], self._gate), None

    def act_fn(self, deferred: Deferred) -> Deferred:
        return deferred

    def _functions(self) -> list[Any]:
        return [getattr(kind, name) for kind, name in self._watched]

    def _is_as_built(self) -> bool:
        """LoRA replaces a layer, and a hook or a patch would miss its tensor."""
        if self._functions() != self._known_functions or any(name in each.__dict__ for each, name in self._names):
            return False
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            return False
        for name, part in zip(PARTS, self._parts):
            if part._forward_hooks or part._forward_pre_hooks or self._mlp._modules[name] is not part:
                return False
        if self._parts[0].quant_method is not self._methods[0] or self._parts[-1].quant_method is not self._methods[1]:
            return False
        return self._mlp.__dict__.get("swiglu_limit") is None  # with one, SGLang's DeepSeek goes around `act_fn`


@functools.cache
def fuse_when_built() -> None:
    """The engines show a method its layer, and never that layer's parent."""
    nn.modules.module.register_module_module_registration_hook(_when_placed)


def _when_placed(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in PARTS or "forward" in vars(parent):
        return
    parts: list[Any] = [child if each == name else parent._modules.get(each) for each in PARTS]
    gate_up, activation, down = parts
    if not _are_a_pair(gate_up, down) or not (gate := _gate_of(activation, gate_up.quant_method.activations)):
        return
    involved = gate_up, gate_up.quant_method, activation, down, down.quant_method
    if is_a_known_forward(type(parent).forward) and all(is_unpatched(type(each)) for each in involved):
        parent.forward = FusedMLP(parent, parts, gate).forward
        _compile_ahead(gate_up, down, gate)


def _are_a_pair(gate_up: Any, down: Any) -> bool:
    """Of ours, with no padding and nothing between them but the gate."""
    methods: list[Any] = [getattr(each, "quant_method", None) for each in (gate_up, down)]
    if not all(hasattr(each, "may_defer") for each in methods):
        return False
    layers, first, second = methods[0].layers, methods[0].dense, methods[1].dense
    if type(gate_up) is not layers.MergedColumnParallelLinear or type(down) is not layers.RowParallelLinear:
        return False
    if gate_up.gather_output or gate_up.skip_bias_add or down.skip_bias_add or not down.input_is_parallel:
        return False
    is_padded = first.kept_rows or second.kept_rows or second.lead
    has_halves = [part.span.size for part in first.shard.parts] == [second.shard.shape[1]] * 2
    return has_halves and not is_padded and (first.storage.recipe, first.dtype) == (second.storage.recipe, second.dtype)


def _gate_of(activation: Any, activations: Any) -> BoundOp | None:
    if type(activation) is activations.GeluAndMul:
        return GATES["gelu_tanh" if activation.approximate == "tanh" else "gelu"]
    return GATES["silu"] if type(activation) is activations.SiluAndMul else None


def _weight_of(layer: Any, bias: torch.Tensor | None) -> Weight:
    values, scale = layer.quant_method.dense.tensors(layer)
    return Weight(values, scale, bias)


def _gated_mlp(x: Operand, weights: Sequence[Weight], gate: BoundOp, dense: Dense) -> torch.Tensor:
    """`dense` is either layer's."""
    (gate_up, down), recipe = weights, dense.storage.recipe
    between = FP8 if has_plain_blocks(recipe) else dense.dtype
    first = make_call(x, [gate_up._replace(bias=None)], chain_of(gate_up.bias, (), gate), between, recipe)
    ops = chain_of(down.bias, (), ())
    second = LinearCall(cast(Any, Earlier(0)), None, [down._replace(bias=None)], ops, dense.dtype, recipe)
    return library.chain([first, second])[-1]


def _compile_ahead(gate_up: Any, down: Any, gate: BoundOp) -> None:
    dense = gate_up.quant_method.dense
    down_bias = None if down.quant_method.ranks_of(down)[0] else down.bias  # the first rank adds it
    real = _weight_of(gate_up, gate_up.bias), _weight_of(down, down_bias)
    weights = [Weight._make(map(on_meta, each)) for each in real]
    run = functools.partial(_gated_mlp, meta(1, dense.shard.shape[1], dtype=dense.dtype), weights, gate, dense)
    key = *((each.data.shape, each.bias is None) for each in weights), gate.op, dense.storage, dense.dtype
    compile_ahead(key, lambda: kernels_of(run, dense.dtype))
