"""`FP8Tensor`: E4M3 values and the scales that give them meaning."""

from typing import Any

import torch
from torch.utils import _pytree

from .blocks import BLOCK, FLOAT_DTYPES, FP8, with_padded_rows
from .recipe import (
    DEFAULT,
    Recipe,
    block_in_words,
    check_recipe,
    has_whole_rows,
    key_of,
    recipe_of,
    token_scale_shape,
    weight_scale_shape,
)
from .regions import Region, current_region
from .stored_values import unguarded

SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu)


def check_dtypes(data: torch.Tensor, scale: torch.Tensor) -> None:
    if data.dtype != FP8:
        raise TypeError(f"data must be {FP8}, not {data.dtype}")
    if scale.dtype not in SCALE_DTYPES:
        raise TypeError(f"scale must be FP32, BF16, FP16 or E8M0, not {scale.dtype}")


class FP8Tensor:
    """A tensor stored as `data * scale`.

    `data` is `float8_e4m3fn`. By default, `scale` is `[..., ceil(K/128)]` for activations `[..., K]`, and
    `[..., ceil(N/128), ceil(K/128)]` for a weight `[..., N, K]`, as in DeepSeek-V3's checkpoints. `recipe` names
    other blocks. Scales in BF16, FP16 or E8M0 are widened to FP32, which is exact.
    """

    recipe: Recipe = DEFAULT
    # Autograd would round a gradient for `data` to FP8. So an output that needs one has this stand-in, which has
    # its shape and no memory. Its values are never read.
    _anchor: torch.Tensor | None = None
    _region: Region | None = None  # that made it, and will make it again with gradients

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, recipe: Recipe | None = None) -> None:
        for name, value in (("data", data), ("scale", scale)):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        check_recipe(recipe)
        recipe = recipe or DEFAULT
        if data.dtype != FP8 and hasattr(data, "stored_values"):  # a frozen layer's weight
            data = data.stored_values()
        check_dtypes(data, scale)
        if scale.device != data.device:
            raise ValueError(f"scale must be on data's device, {data.device}, not on {scale.device}")
        if data.ndim == 0:
            raise ValueError("data must have at least one dimension")
        shapes = [token_scale_shape(data.shape, recipe)]
        if data.ndim > 1 and not has_whole_rows(recipe):
            shapes.append(weight_scale_shape(data.shape, recipe))
        if not any(scale.shape == shape for shape in shapes):
            wanted = " or ".join(
                f"{list(each)} for {block_in_words(recipe, rows)}" for each, rows in zip(shapes, (1, BLOCK))
            )
            raise ValueError(
                f"scale for data {list(data.shape)} must be {wanted} blocks, not {list(scale.shape)}; "
                "other blocks need their recipe"
            )
        self.data: torch.Tensor = unguarded(data)
        self.scale = scale.float()
        self.recipe = recipe

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "FP8Tensor":
        """The same tensor on another device."""
        data = self.data.to(device=device)
        data = data if data is self.data else with_padded_rows(data)
        moved = FP8Tensor(data, self.scale.to(device=device), self.recipe)
        moved._anchor = None if self._anchor is None else self._anchor.to(device=device)
        moved._region = self._region
        return moved

    def _anchor_for_use(self) -> torch.Tensor | None:
        """Raises where a gradient would be lost at the edge of a region."""
        if self._anchor is None and self._region is None:
            return None
        region = current_region()
        if self._region is None:
            is_lost = region is not None and not region.has_backward
        else:
            is_lost = torch.is_grad_enabled() if region is None else region != self._region
        if is_lost:
            raise RuntimeError(
                f"an FP8Tensor that {'leaves' if self._region else 'enters'} a reentrant checkpoint, or another "
                "autograd.Function, would lose its gradient: pass use_reentrant=False, or a float tensor"
            )
        return self._anchor

    def dequantize(self) -> torch.Tensor:
        """The values it stands for, in FP32."""
        scale = self.scale
        if not has_whole_rows(self.recipe):
            # Not `repeat_interleave` and a slice: for those, Inductor's CPU code drops a ragged last block.
            scale = scale[..., torch.arange(self.shape[-1], device=self.device) // self.recipe.block_k]
            if scale.shape != self.shape:
                scale = scale[..., torch.arange(self.shape[-2], device=self.device) // BLOCK, :]
        values = self.data.float() * scale
        anchor = self._anchor_for_use()
        return values if anchor is None else Anchored.apply(values, anchor)

    def __repr__(self) -> str:
        return f"FP8Tensor(shape={list(self.shape)}, scale={list(self.scale.shape)}, device={self.device})"


class Anchored(torch.autograd.Function):
    """Gives the first argument's values, and sends their gradient to the second."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


def _flatten(tensor: FP8Tensor) -> tuple[list[torch.Tensor], str]:
    return [tensor.data, tensor.scale, *([] if tensor._anchor is None else [tensor._anchor])], key_of(tensor.recipe)


def _rebuild(parts: list[torch.Tensor], key: str | None) -> FP8Tensor:
    # Tracers put placeholders in the leaves, which the constructor would refuse.
    tensor = object.__new__(FP8Tensor)
    tensor.data, tensor.scale, tensor._anchor = (*parts, None)[:3]  # type: ignore[assignment]
    tensor.recipe = recipe_of(key) if key else DEFAULT
    return tensor


_pytree.register_pytree_node(
    FP8Tensor,
    _flatten,
    _rebuild,  # type: ignore[arg-type]
    serialized_type_name="fusedfp8.FP8Tensor",
)
