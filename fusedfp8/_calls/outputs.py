"""What a call returns. It is declared here once, for the launch, the fake and the reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._formats.blocks import FP8, empty_transposed_copy
from .._formats.recipe import empty_scales_for
from .call import Gradient, LinearCall


class Outputs(NamedTuple):
    products: Sequence[Tensor]
    scale: Tensor | None = None  # of an FP8 product
    transposed_values: Tensor | None = None  # x's transposed copy
    transposed_scale: Tensor | None = None
    bias_gradient: Tensor | None = None
    kept_sums: Tensor | None = None

    def flatten(self) -> list[Tensor]:
        """For a torch op, which returns only tensors."""
        return [*self.products, *(each for each in self[1:] if isinstance(each, Tensor))]


class DeclaredOutputs(NamedTuple):
    """Which outputs a call has. It holds for any token count."""

    widths: Sequence[int]  # of the products
    has_scale: bool
    copied_width: int | None  # of x, if it has a transposed copy
    has_bias_gradient: bool
    has_kept_sums: bool

    @classmethod
    def of(cls, call: LinearCall) -> Self:
        gradient, copies_transposed, bias_dtype, keeps_sums = call.training
        has_bias_gradient = gradient == Gradient.WEIGHT and bias_dtype is not None
        copied_width = call.k if copies_transposed else None
        return cls(call.product_widths, call.out_dtype == FP8, copied_width, has_bias_gradient, keeps_sums)

    def allocate(self, call: LinearCall, row_shape: Sequence[int]) -> Outputs:
        """New tensors, but for the caller's own targets."""
        x = call.x
        products = call.targets or [x.new_empty((*row_shape, width), dtype=call.out_dtype) for width in self.widths]
        return self.around(products, call, row_shape)

    def around(self, products: Sequence[Tensor], call: LinearCall, row_shape: Sequence[int]) -> Outputs:
        """These products, with new tensors for the rest."""
        x = call.x
        scale = transposed_values = transposed_scale = bias_gradient = kept_sums = None
        if self.has_scale:
            scale = empty_scales_for(products[0], call.recipe)
        if call.has_unwritten_rows:
            for each in (*products, *([] if scale is None else [scale])):
                each.zero_()
        if (width := self.copied_width) is not None:
            with_sums = call.training.bias_dtype is not None
            transposed_values, transposed_scale = empty_transposed_copy(x, math.prod(row_shape), width, with_sums)
        if self.has_bias_gradient:
            bias_gradient = x.new_empty(row_shape, dtype=call.training.bias_dtype)
        if self.has_kept_sums:
            kept_sums = x.new_empty((math.prod(row_shape), sum(call.heights)), dtype=torch.bfloat16)
        return Outputs(products, scale, transposed_values, transposed_scale, bias_gradient, kept_sums)

    def unflatten(self, tensors: Sequence[Tensor]) -> Outputs:
        count = len(self.widths)
        copy = self.copied_width is not None
        present = self.has_scale, copy, copy, self.has_bias_gradient, self.has_kept_sums
        rest = list(tensors[count:])
        return Outputs(tensors[:count], *[rest.pop(0) if is_present else None for is_present in present])


def empty_outputs(call: LinearCall) -> Outputs:
    return DeclaredOutputs.of(call).allocate(call, call.row_shape)
