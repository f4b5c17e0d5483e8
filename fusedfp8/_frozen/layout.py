"""How a float weight lies in its frozen form."""

from typing import NamedTuple

import torch

from .._formats.blocks import BLOCK, FP4, FP8, ceil_div, has_padded_rows, needs_padded_rows, round_up, with_padded_rows
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import DEFAULT, Recipe, has_whole_rows, weight_scale_shape
from .._functional.dense import quantize_weight

SCALE_SUFFIX = "_scale_inv"  # DeepSeek-V3's name. Values are multiplied by it.
COMPRESSED_SUFFIX = "_scale"  # compressed-tensors' name
Parts = tuple[torch.Tensor, torch.Tensor]  # values, and their scales
VALUE_DTYPES = FP8, FP4  # of a frozen weight
NO_FP4_CAST = "an MXFP4 weight takes no new floats, as its steps would erase an update: call unfreeze() on its module"
# transformers misreads ragged blocks. So a save may repeat each scale for smaller blocks, which are whole.
FINER_BLOCKS = ((64, 64), (32, 32))


def overwrite(own: Parts, new: Parts) -> None:
    """In one call, so that an interrupt cannot come between values and scales."""
    torch._foreach_copy_(list(own), [each.to(own[0].device) for each in new])
    torch.autograd.graph.increment_version(own)


def gates_first(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """From `gate, up, gate, up, ...` along `dim`, which is counted from the end."""
    return torch.unflatten(tensor, dim, (-1, 2)).transpose(dim, dim - 1).flatten(dim - 1, dim)


class Padding(NamedTuple):
    """Dimension `dim` holds `sections` runs of `size` elements, and zeros follow each up to a whole block."""

    dim: int  # counted from the end
    sections: int
    size: int


class Layout(NamedTuple):
    recipe: Recipe = DEFAULT
    transposed: bool = False  # the weight is `[in, out]`. Its frozen form has that shape, and lies as `[out, in]`.
    padding: Padding | None = None
    interleaved: bool = False  # its outputs are gate and up by turns. In its frozen form the gates come first.
    bits: int = 8  # of a value. With 4 it is an `FP4Layout`.

    @property
    def is_plain(self) -> bool:
        return not (self.transposed or self.interleaved) and self.padding is None

    def float_shape(self, frozen_shape: tuple[int, ...]) -> torch.Size:
        shape = list(frozen_shape)
        if self.padding:
            shape[self.padding.dim] = self.padding.sections * self.padding.size
        return torch.Size(shape)

    def frozen_shape(self, float_shape: tuple[int, ...]) -> torch.Size:
        shape = list(float_shape)
        if self.padding:
            shape[self.padding.dim] = self.padding.sections * round_up(self.padding.size, BLOCK)
        return torch.Size(shape)

    def scale_shape(self, frozen_shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.transposed:
            *stack, inputs, outputs = frozen_shape
            return *stack, *weight_scale_shape((outputs, inputs), self.recipe)[::-1]
        return weight_scale_shape(frozen_shape, self.recipe)

    def refine(self, scale: torch.Tensor, shape: torch.Size, block: tuple[int, ...]) -> torch.Tensor:
        """The same scales, repeated for smaller blocks of a weight of this shape."""
        rows, columns = (torch.arange(0, size, step, device=scale.device) for size, step in zip(shape[-2:], block))
        return scale[..., rows // BLOCK, :][..., columns // self.recipe.block_k]

    def coarsen(self, scale: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Undoes `refine`. Scales that it did not make are returned as they are."""
        if self.transposed or has_whole_rows(self.recipe) or scale.shape == self.scale_shape(shape):
            return scale
        for block in FINER_BLOCKS:
            if scale.shape == (*shape[:-2], *map(ceil_div, shape[-2:], block)):
                coarse = scale[..., :: BLOCK // block[0], :: self.recipe.block_k // block[1]].float()
                if torch.equal(self.refine(coarse, shape, block).nan_to_num(), scale.float().nan_to_num()):
                    return coarse.contiguous()
        return scale

    def padded(self, weight: torch.Tensor) -> torch.Tensor:
        """A weight that has its padding already is returned as it is."""
        if self.padding is None or weight.shape != self.float_shape(weight.shape):
            return weight
        result = weight.new_zeros(self.frozen_shape(weight.shape))
        self._real_part(result).copy_(self._real_part(weight))
        return result

    def _real_part(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self.padding
        dim, sections, size = self.padding
        return torch.unflatten(tensor, dim, (sections, -1)).narrow(dim, 0, size)

    def for_kernels(self, tensor: torch.Tensor) -> torch.Tensor:
        """Values or scales, laid out in memory so that the kernels read them without a copy."""
        rows = tensor.mT if self.transposed else tensor
        # FSDP and collectives take only contiguous parameters.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rows = with_padded_rows(rows) if needs_padded_rows(rows) and not is_distributed else rows.contiguous()
        return rows.mT if self.transposed else rows

    def has_padded_rows(self, values: torch.Tensor) -> bool:
        return has_padded_rows(values.mT if self.transposed else values)

    def as_multiplied(self, weight: torch.Tensor) -> torch.Tensor:
        """Floats as `[out, in]`, with any gates first."""
        weight = weight.mT if self.transposed else weight
        return gates_first(weight, -2) if self.interleaved else weight

    def lacks_padded_rows(self, values: torch.Tensor) -> bool:
        return needs_padded_rows(values.mT if self.transposed else values) and not self.has_padded_rows(values)

    def quantize(self, weight: torch.Tensor) -> Parts:
        if self.padding and weight.ndim > 2:  # one matrix at a time, as padding copies the floats
            data, scales = zip(*map(self.quantize, weight.detach()))
            return torch.stack(data), torch.stack(scales)
        cast = quantize_weight(self.as_multiplied(self.padded(weight.detach())), self.recipe)
        return (cast.data.mT, cast.scale.mT) if self.transposed else (cast.data, cast.scale)

    def dequantize(self, data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The float weight, contiguous."""
        if data.ndim > 2:  # one matrix at a time, as the FP32 copies of a whole stack may not fit
            return torch.stack([self.dequantize(*matrix, dtype) for matrix in zip(data, scale)])
        if self.transposed:
            return self._replace(transposed=False).dequantize(data.T, scale.T, dtype).T.contiguous()
        weight = FP8Tensor(data, scale, self.recipe).dequantize().to(dtype)
        if self.interleaved:
            weight = torch.stack(weight.chunk(2), 1).flatten(0, 1)
        if self.padding:
            weight = self._real_part(weight).flatten(self.padding.dim - 1, self.padding.dim)
        return weight.contiguous()

    def values_under(self, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """Undoes `dequantize`, bit for bit: BF16 rounds far more finely than FP8."""
        if weight.ndim > 2:
            return torch.stack([self.values_under(*matrix) for matrix in zip(weight, scale)])
        weight = self.padded(weight)
        ones = weight.new_ones(weight.shape, dtype=FP8)
        values = weight / self._replace(padding=None).dequantize(ones, scale, torch.float32)
        return (gates_first(values, -1 if self.transposed else -2) if self.interleaved else values).to(FP8)
