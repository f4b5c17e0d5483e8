"""An MLP as two GEMMs: one or two weights with an activation, and one more weight. No gradient flows through."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.blocks import FP8
from .._base.call import LinearCall, Weight
from .._base.chain import NO_OPS, Chain
from .._base.outputs import Outputs, empty_outputs
from .._base.recipe import Recipe, has_plain_blocks
from .._kernels.cast_apart import CastApart
from .._kernels.launcher import Launcher
from .._kernels.mlp_layer import MLPLayer
from . import dispatch, library
from .autograd import BIAS_ALONE
from .functional import default_out_dtype, needs_gradient
from .guard import Guard, has_rows


class MLPOperands(NamedTuple):
    tensors: Sequence[Tensor | None]  # each weight's data, scale and bias in turn
    recipes: Sequence[Recipe]  # one for each weight
    activation: Chain

    @property
    def weights(self) -> list[Weight]:
        return [Weight._make(self.tensors[start : start + 3]) for start in range(0, len(self.tensors), 3)]

    @property
    def obstacle(self) -> str:
        """Why a gate and an up projection cannot share a launch."""
        if len(self.recipes) == 2:
            return ""
        gate, up, _ = self.weights
        if self.recipes[0] != self.recipes[1]:
            return "its layers' recipes differ"
        if gate.data.dtype != up.data.dtype or gate.data.shape != up.data.shape:
            return "its first two weights differ in shape or dtype"
        if gate.bias is not None and up.bias is not None and gate.bias.dtype != up.bias.dtype:
            return "its biases differ in dtype"
        return ""

    def first(self, x: Tensor, out_dtype: torch.dtype) -> LinearCall:
        weights, recipe = self.weights[:-1], self.recipes[0]
        operands = (weights, self.activation) if len(weights) == 2 else _alone(weights[0], self.activation)
        dtype = FP8 if has_plain_blocks(recipe) and recipe == self.recipes[-1] else out_dtype
        return LinearCall(x, None, *operands, dtype, recipe, may_cast_apart=True)

    def second(self, inner: Outputs, out_dtype: torch.dtype) -> LinearCall:
        operands = _alone(self.weights[-1], NO_OPS)
        return LinearCall(inner.products[0], inner.scale, *operands, out_dtype, self.recipes[-1])

    def run(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        return library.linear(self.second(library.linear(self.first(x, out_dtype)), out_dtype)).products[0]


def _alone(weight: Weight, chain: Chain) -> tuple[list[Weight], Chain]:
    """A lone weight's bias is its first epilogue."""
    if weight.bias is None:
        return [weight], chain
    return [weight._replace(bias=None)], Chain(BIAS_ALONE + chain.text, [weight.bias], [])


class Shortcut:
    """Keeps one module's launches for as long as its tensors stay where they are."""

    def __init__(self) -> None:
        self.kept: tuple[Guard, Sequence[Recipe], MLPLayer | None] | None = None

    def run(self, mlp: MLPOperands, x: Tensor) -> Tensor | None:
        """None for a call that must go the general way, or that needs a gradient."""
        (tensors, recipes, _), kept = mlp, self.kept
        if not (kept and kept[1] == recipes and kept[0].holds(x, tensors)):
            if not (library.nothing_is_watching((x, *tensors)) and x.is_cuda and has_rows(x)):
                return None
            if needs_gradient((x, *tensors)):
                return None
            self.kept = kept = Guard(x, tensors), recipes, _layer_for(mlp, x, default_out_dtype(x))
        layer = kept[2]
        return layer.run(x) if layer else None


def _layer_for(mlp: MLPOperands, x: Tensor, out_dtype: torch.dtype) -> MLPLayer | None:
    first_call = mlp.first(x, out_dtype)
    if mlp.obstacle or first_call.out_dtype != FP8:
        return None
    first = dispatch.launcher_of(first_call)
    second_call = mlp.second(empty_outputs(first_call), out_dtype)
    second = dispatch.launcher_of(second_call)
    if not (isinstance(first, (Launcher, CastApart)) and isinstance(second, Launcher)):
        return None
    layer = MLPLayer(first, second, (first_call, second_call))
    return layer if layer.needs_no_copy else None
