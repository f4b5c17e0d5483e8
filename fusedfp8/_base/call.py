"""A call's arguments, as the torch ops hand them to the checks, the reference and the kernels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .blocks import FP8
from .chain import NO_OPS, Chain, is_gated
from .recipe import DEFAULT, Recipe, has_plain_blocks


class Groups(NamedTuple):
    """Which rows of x each weight of a stack multiplies."""

    bounds: torch.Tensor  # where each expert's rows end; or, masked, how many it has
    masked: bool = False
    expected_rows: int = 0  # for each expert, if the caller knows; it only guides the choice of kernel
    out: torch.Tensor | None = None
    sources: torch.Tensor | None = None  # the row of x behind each sorted row
    tail_is_read: bool = True  # whether sorted rows past the last bound must be zeros


class Training(NamedTuple):
    """A GEMM's part in a training step.

    | gradient | x                                          | weight                     |
    | none     | the input                                  | the weight                 |
    | "input"  | dy                                         | the weight's `.T`          |
    | "weight" | dy's columns, or `dy.T` if none were kept  | the input's columns        |
    """

    gradient: str = ""
    keeps_columns: bool = False  # x is also cast along its tokens: see `empty_columns`
    bias_dtype: torch.dtype | None = None  # of the bias gradient, if dy's columns carry sums for one


INFERENCE = Training()


class LinearCall(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None
    weight: torch.Tensor
    weight_scale: torch.Tensor | None
    chain: Chain
    out_dtype: torch.dtype
    accumulate_into: torch.Tensor | None = None
    groups: Groups | None = None
    recipe: Recipe = DEFAULT
    training: Training = INFERENCE

    @property
    def out_shape(self) -> tuple[int, ...]:
        rows = self.groups.sources.shape if self.groups and self.groups.sources is not None else self.x.shape[:-1]
        return (*rows, self.weight.shape[-2] // (1 + is_gated(self.chain.steps("epilogue"))))

    @property
    def rows(self) -> int:
        return math.prod(self.out_shape[:-1])

    @property
    def target(self) -> torch.Tensor | None:
        """The caller's tensor that the result goes into."""
        return self.groups.out if self.groups and self.accumulate_into is None else self.accumulate_into

    def with_target(self, target: torch.Tensor) -> "LinearCall":
        if self.groups and self.accumulate_into is None:
            return self._replace(groups=self.groups._replace(out=target))
        return self._replace(accumulate_into=target)

    def tensors(self) -> list[torch.Tensor | None]:
        tensors = [self.x, self.x_scale, self.weight, self.weight_scale, self.accumulate_into, *self.chain.tensors]
        if self.groups:
            tensors += self.groups.bounds, self.groups.out, self.groups.sources
        return tensors


# The output; then its scales if it is FP8, or x's columns if they are kept, or the bias gradient.
Result = list[torch.Tensor]
Runner = Callable[[LinearCall], Result]


class Routing(NamedTuple):
    """The tokens' choices of expert, sorted. All are int32."""

    offsets: torch.Tensor  # [E]: where each expert's rows end
    sources: torch.Tensor  # for each row, its token; undefined past the last offset
    positions: torch.Tensor  # for each choice, its row; -1 if it names no expert


class MoECall(NamedTuple):
    x: torch.Tensor
    gate_up: torch.Tensor
    gate_up_scale: torch.Tensor | None
    down: torch.Tensor
    down_scale: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor
    activation: Chain
    out_dtype: torch.dtype
    recipe: Recipe

    def tensors(self) -> list[torch.Tensor | None]:
        return [*self[:7], *self.activation.tensors]

    def expert_rows(self, routing: Routing, run: Runner) -> torch.Tensor:
        """The layer's two GEMMs: what each choice's expert makes of its token."""
        x, groups = self.x.reshape(-1, self.x.shape[-1]), Groups(routing.offsets, tail_is_read=False)
        gathered = groups._replace(sources=routing.sources)
        inner_dtype = dtype_between_gemms(self.recipe)
        first = LinearCall(x, None, self.gate_up, self.gate_up_scale, self.activation, inner_dtype, None, gathered)
        inner, *scale = run(first._replace(recipe=self.recipe))
        inputs = inner, scale[0] if inner_dtype == FP8 else None, self.down, self.down_scale
        return run(LinearCall(*inputs, NO_OPS, self.out_dtype, None, groups, self.recipe))[0]


def dtype_between_gemms(recipe: Recipe) -> torch.dtype:
    """If the first GEMM's epilogue cannot cast its output, the second's producers do."""
    return FP8 if has_plain_blocks(recipe) else torch.bfloat16
