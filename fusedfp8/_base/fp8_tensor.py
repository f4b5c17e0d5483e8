"""`FP8Tensor`: E4M3 values and the scales that give them meaning."""

import torch
from torch.utils import _pytree

from .blocks import BLOCK, FLOAT_DTYPES, FP8, token_scale_shape, weight_scale_shape

SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu)


class FP8Tensor:
    """A tensor stored as `data * scale`.

    `data` is `float8_e4m3fn`. For activations `[..., K]`, `scale` is `[..., ceil(K/128)]`. For a weight
    `[..., N, K]` it is `[..., ceil(N/128), ceil(K/128)]`, as in DeepSeek-V3's checkpoints. Scales in BF16, FP16
    or E8M0 are widened to FP32, which is exact.
    """

    def __init__(self, data: torch.Tensor, scale: torch.Tensor) -> None:
        for name, value in (("data", data), ("scale", scale)):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if data.dtype != FP8:
            raise TypeError(f"data must be {FP8}, not {data.dtype}")
        if scale.dtype not in SCALE_DTYPES:
            raise TypeError(f"scale must be FP32, BF16, FP16 or E8M0, not {scale.dtype}")
        if scale.device != data.device:
            raise ValueError(f"scale must be on data's device, {data.device}, not on {scale.device}")
        if data.ndim == 0:
            raise ValueError("data must have at least one dimension")
        shapes = [token_scale_shape(data.shape), *([weight_scale_shape(data.shape)] if data.ndim > 1 else [])]
        if not any(scale.shape == shape for shape in shapes):
            wanted = " or ".join(f"{list(shape)} for {blocks}" for shape, blocks in zip(shapes, ("1x128", "128x128")))
            raise ValueError(f"scale for data {list(data.shape)} must be {wanted} blocks, not {list(scale.shape)}")
        self.data = data
        self.scale = scale.float()

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "FP8Tensor":
        """The same tensor on another device."""
        return FP8Tensor(self.data.to(device=device), self.scale.to(device=device))

    def dequantize(self) -> torch.Tensor:
        """The values it stands for, in FP32."""
        scale = self.scale.repeat_interleave(BLOCK, dim=-1)[..., : self.shape[-1]]
        if scale.shape != self.shape:
            scale = scale.repeat_interleave(BLOCK, dim=-2)[..., : self.shape[-2], :]
        return self.data.float() * scale

    def __repr__(self) -> str:
        return f"FP8Tensor(shape={list(self.shape)}, scale={list(self.scale.shape)}, device={self.device})"


def _rebuild(parts: list[torch.Tensor], _: None) -> FP8Tensor:
    # Tracers put placeholders in the leaves, which the constructor would refuse.
    tensor = object.__new__(FP8Tensor)
    tensor.data, tensor.scale = parts
    return tensor


_pytree.register_pytree_node(
    FP8Tensor,
    lambda tensor: ([tensor.data, tensor.scale], None),
    _rebuild,  # type: ignore[arg-type]
    serialized_type_name="fusedfp8.FP8Tensor",
)
