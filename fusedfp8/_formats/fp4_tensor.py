"""`FP4Tensor`: a weight in MXFP4, as its publisher stored it."""

import torch
from torch.utils import _pytree

from .blocks import FP4, FP4_GROUP

E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
NAN_EXPONENT = 255


class FP4Tensor:
    """A weight `[..., N, K]` in MXFP4: E2M1 values, and a power of two for each 32 of a row.

    `data` is uint8 `[..., N, K/2]`, low nibble first. `scale` is E8M0 or uint8 `[..., N, K/32]`. Neither is copied.
    `interleaved` says that gate and up rows alternate, as gpt-oss's do: a gated op then takes the product's even and
    odd columns, and not its halves.
    """

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, *, interleaved: bool = False) -> None:
        for name, value in (("data", data), ("scale", scale)):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if not isinstance(interleaved, bool):
            raise TypeError(f"interleaved must be a bool, not {type(interleaved).__name__}")
        if data.dtype not in (FP4, torch.float4_e2m1fn_x2):
            other = "; INT4 is not supported" if data.dtype == torch.int32 else ""
            raise TypeError(f"data must be uint8, with two E2M1 values in each byte, not {data.dtype}{other}")
        if scale.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            other = "; NVFP4 is not supported" if scale.dtype == torch.float8_e4m3fn else ""
            raise TypeError(f"scale must be E8M0 or uint8, not {scale.dtype}{other}")
        if scale.device != data.device:
            raise ValueError(f"scale must be on data's device, {data.device}, not on {scale.device}")
        check_shapes("data", data, "scale", scale)
        if interleaved and data.shape[-2] % 2:
            raise ValueError(f"data must have an even number of rows if it is interleaved, not {data.shape[-2]}")
        self.data, self.scale = (each if each.dtype == FP4 else each.detach().view(FP4) for each in (data, scale))
        self.interleaved = interleaved

    @property
    def shape(self) -> torch.Size:
        """Of the values that it stands for."""
        return torch.Size([*self.data.shape[:-1], 2 * self.data.shape[-1]])

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "FP4Tensor":
        """The same tensor on another device."""
        return FP4Tensor(self.data.to(device=device), self.scale.to(device=device), interleaved=self.interleaved)

    def dequantize(self) -> torch.Tensor:
        """The values it stands for, in FP32. The rows keep their order."""
        return (groups_of(self.data) * power_of_two(self.scale)[..., None]).flatten(-2)

    def __repr__(self) -> str:
        return f"FP4Tensor(shape={list(self.shape)}, interleaved={self.interleaved}, device={self.device})"


def check_shapes(data_name: str, data: torch.Tensor, scale_name: str, scale: torch.Tensor) -> None:
    if data.ndim < 2 or 2 * data.shape[-1] % FP4_GROUP:
        raise ValueError(f"{data_name} must be [..., N, K/2] with K a multiple of {FP4_GROUP}, not {list(data.shape)}")
    wanted = (*data.shape[:-1], 2 * data.shape[-1] // FP4_GROUP)
    if scale.shape != wanted:
        raise ValueError(f"{scale_name} must be {list(wanted)}, for groups of {FP4_GROUP}, not {list(scale.shape)}")


def groups_of(data: torch.Tensor) -> torch.Tensor:
    """The unscaled values, as FP32 `[..., K/32, 32]`."""
    values = torch.tensor([*E2M1, *[-each for each in E2M1]], dtype=torch.float32, device=data.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)
    return pairs[data.int()].reshape(*data.shape[:-1], 2 * data.shape[-1] // FP4_GROUP, FP4_GROUP)


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """What an E8M0 byte stands for, in FP32. The smallest is subnormal there."""
    bits = (exponent.int() << 23).clamp(min=1 << 22)
    return bits.view(torch.float32).where(exponent != NAN_EXPONENT, torch.nan)


def _rebuild(parts: list[torch.Tensor], interleaved: bool) -> FP4Tensor:
    # Tracers put placeholders in the leaves, which the constructor would refuse.
    tensor = object.__new__(FP4Tensor)
    (tensor.data, tensor.scale), tensor.interleaved = parts, interleaved
    return tensor


_pytree.register_pytree_node(
    FP4Tensor,
    lambda tensor: ([tensor.data, tensor.scale], tensor.interleaved),
    _rebuild,  # type: ignore[arg-type]
    serialized_type_name="fusedfp8.FP4Tensor",
)
