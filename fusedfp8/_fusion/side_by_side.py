"""`torch.cat` of matrices, with each written by a kernel of its own, straight into its columns.

On a GPU, Inductor would make one kernel that computes every piece under masks, at half the bandwidth.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import register_lowering

from .._torch_ops import library


def _concatenate(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, 1)


SIDE_BY_SIDE = library.define("side_by_side(Tensor[] pieces) -> Tensor", _concatenate, _concatenate)


@register_lowering(SIDE_BY_SIDE, type_promotion_kind=None)
def _lowered(pieces: list[Any]) -> Any:
    return ir.TensorBox(ir.ConcatKernel.create(pieces, 1))
