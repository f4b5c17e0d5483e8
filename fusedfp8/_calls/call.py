"""A call's arguments, as the torch ops hand them to the checks, the reference and the kernels."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._formats.blocks import FP8, width_of
from .._formats.recipe import DEFAULT, Recipe
from .._ops.chain import BIAS_ALONE, Chain, is_gated

MAX_WEIGHTS = 4


class Weight(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor | None = None  # if the data is FP8 or FP4
    bias: torch.Tensor | None = None  # only beside other weights: a lone weight's bias is its first epilogue


class Groups(NamedTuple):
    """Which rows of x each weight of a stack multiplies."""

    bounds: torch.Tensor  # where each expert's rows end; or, masked, how many it has
    masked: bool = False
    expected_rows: int = 0  # for each expert, if the caller knows; it only guides the choice of kernel
    sources: torch.Tensor | None = None  # the row of x behind each sorted row; x is then FP8
    tail_is_read: bool = True  # whether sorted rows past the last bound must be zeros


class Gradient(enum.StrEnum):
    """Which GEMM of a training step a call is.

    | gradient | x                                                | weight                      |
    | NONE     | the input                                        | the weight                  |
    | INPUT    | dy                                               | the weight's `.T`           |
    | WEIGHT   | dy's transposed copy, or `dy.T` if none was made | the input's transposed copy |

    An input gradient's several weights are stacked along its K, and x has their dys side by side. All but the last
    must be whole blocks long.
    """

    NONE = ""
    INPUT = "input"
    WEIGHT = "weight"


class Training(NamedTuple):
    """A GEMM's part in a training step."""

    gradient: Gradient = Gradient.NONE
    copies_transposed: bool = False  # x is also cast along its tokens: see `empty_transposed_copy`
    bias_dtype: torch.dtype | None = None  # of the bias gradient, if dy's transposed copy carries sums for one
    keeps_sums: bool = False  # the products as they are before the biases and the epilogue, side by side in BF16


INFERENCE = Training()


class LinearCall(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None
    weights: Sequence[Weight]
    chain: Chain
    out_dtype: torch.dtype
    recipe: Recipe = DEFAULT
    targets: Sequence[torch.Tensor] = ()  # the caller's tensors that the products go into
    accumulates: bool = False  # they are added to the targets
    groups: Groups | None = None
    training: Training = INFERENCE
    may_cast_apart: bool = False  # the prologue and the cast may be a launch of their own, where that is faster

    @property
    def weight(self) -> torch.Tensor:
        """The first, whose K and dtype all share."""
        return self.weights[0].data

    @property
    def weight_scale(self) -> torch.Tensor | None:
        return self.weights[0].scale

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The leading dimensions of each product."""
        return self.groups.sources.shape if self.groups and self.groups.sources is not None else self.x.shape[:-1]

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def is_plain(self) -> bool:
        """What `nn.Linear` could be asked."""
        takes_floats = self.x_scale is None and self.out_dtype != FP8
        return takes_floats and len(self.weights) == 1 and self.chain.text in ("", BIAS_ALONE)

    @property
    def has_prologue(self) -> bool:
        return bool(self.chain.only("prologue").text)

    @property
    def has_unwritten_rows(self) -> bool:
        """In a new product. They must not show what the allocator left there."""
        return self.groups is not None and self.groups.masked and not self.targets

    @property
    def stacks_weights(self) -> bool:
        return len(self.weights) > 1 and self.training.gradient == Gradient.INPUT

    @property
    def transposes_weights(self) -> bool:
        """An input gradient does, unless its weights are FP8 with rows along its K, as a transposed copy has."""
        if self.training.gradient != Gradient.INPUT:
            return False
        return self.groups is not None or any(
            [scale is None or data.stride(-1) != 1 for data, scale, _ in self.weights]
        )

    @property
    def k(self) -> int:
        return sum([width_of(weight.data) for weight in self.weights[: None if self.stacks_weights else 1]])

    @property
    def heights(self) -> list[int]:
        return [weight.data.shape[-2] for weight in self.weights[: 1 if self.stacks_weights else None]]

    @property
    def product_widths(self) -> list[int]:
        """A gated epilogue makes one product, of a weight's halves or of two weights."""
        return [sum(self.heights) // 2] if is_gated(self.chain.steps("epilogue")) else self.heights

    @property
    def casts_both_ways(self) -> bool:
        """Whether a prologue's result is rounded to BF16, and then cast along its rows and maybe its tokens."""
        is_training = self.training.copies_transposed or self.training.gradient == Gradient.INPUT
        return is_training and self.groups is None and self.has_prologue

    def inputs(self) -> list[torch.Tensor | None]:
        tensors = [self.x, self.x_scale, *self.chain.tensors]
        for weight in self.weights:
            tensors.extend(weight)  # Dynamo 2.11 cannot add a NamedTuple to a list
        if self.groups:
            tensors += self.groups.bounds, self.groups.sources
        return tensors


class Backprop(NamedTuple):
    """What a differentiable call needs beside itself."""

    anchor: torch.Tensor | None = None  # of an FP8 x
    weight_grad_into: torch.Tensor | None = None
    recompute: bool = False
    masters: Sequence[torch.Tensor] = ()  # the floats that take the gradients, if the weights were cast ahead
    transposed_master: torch.Tensor | None = None  # a lone one's transposed copy


class ColumnsCall(NamedTuple):
    """For the transposed copy of `x [M, width]` after a prologue, or of FP8 rows. Either is rounded to BF16 first."""

    x: torch.Tensor
    x_scale: torch.Tensor | None
    prologue: Chain
    recipe: Recipe

    @property
    def width(self) -> int:
        return self.x.shape[1] // (2 if is_gated(self.prologue.steps()) else 1)
