"""How a float weight lies in MXFP4, and in its publisher's tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._formats.blocks import FP4, FP4_GROUP
from .._formats.fp4_tensor import FP4Tensor
from .layout import SCALE_SUFFIX, Layout, Parts

# Publishers differ in what they call a byte.
VALUE_DTYPES = (FP4, torch.int8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


class Published(NamedTuple):
    """Of the values and of the scales."""

    suffixes: tuple[str, str]  # after the weight's name
    dtypes: tuple[torch.dtype, torch.dtype]


GPT_OSS = Published(("_blocks", "_scales"), (torch.uint8, torch.uint8))
DEEPSEEK = Published(("", SCALE_SUFFIX), (torch.int8, torch.float8_e8m0fnu))  # as transformers stacks them


class FP4Layout(Layout):
    """Values are bytes `[..., out, in / 2]` and scales bytes `[..., out, in / 32]`, even if the weight is `transposed`.
    Rows keep their order, so both are views of the publisher's tensors.

    Only a checkpoint fills them: there is no cast to MXFP4, whose steps would erase any update.
    """

    __slots__ = ()

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def published(self) -> Published:
        return GPT_OSS if self.transposed else DEEPSEEK

    def float_shape(self, frozen_shape: tuple[int, ...]) -> torch.Size:
        *stack, rows, pairs = frozen_shape
        return torch.Size((*stack, 2 * pairs, rows) if self.transposed else (*stack, rows, 2 * pairs))

    def frozen_shape(self, float_shape: tuple[int, ...]) -> torch.Size:
        rows, columns = float_shape[-2:][::-1] if self.transposed else float_shape[-2:]
        return torch.Size((*float_shape[:-2], rows, columns // 2))

    def scale_shape(self, frozen_shape: tuple[int, ...]) -> tuple[int, ...]:
        return *frozen_shape[:-1], 2 * frozen_shape[-1] // FP4_GROUP

    def published_shapes(self, frozen_shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        of_scale = self.scale_shape(frozen_shape)
        return (*of_scale, FP4_GROUP // 2) if self.published is GPT_OSS else tuple(frozen_shape), of_scale

    def coarsen(self, scale: Tensor, shape: torch.Size) -> Tensor:
        return scale

    def for_kernels(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def lacks_padded_rows(self, values: Tensor) -> bool:
        return False

    def has_padded_rows(self, values: Tensor) -> bool:
        return False

    def dequantize(self, data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        if data.ndim > 2:
            return super().dequantize(data, scale, dtype)
        weight = FP4Tensor(data, scale).dequantize().to(dtype)
        return (weight.T if self.transposed else weight).contiguous()

    def to_published(self, parts: Parts) -> list[Tensor]:
        described = zip(parts, self.published.dtypes, self.published_shapes(parts[0].shape))
        return [part.view(dtype).view(shape) for part, dtype, shape in described]


def as_bytes(stack: Tensor) -> Tensor:
    """From a publisher's values or scales."""
    return stack.view(torch.uint8).flatten(2)


def check_published(key: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{key} must be MXFP4's {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{key} must be {list(shape)}, not {list(tensor.shape)}")
