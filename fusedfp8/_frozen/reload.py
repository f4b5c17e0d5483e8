"""What one `load_state_dict` call means for a module whose weights may be frozen."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch

from .._formats.blocks import FLOAT_DTYPES, FP8
from .._formats.fp8_tensor import SCALE_DTYPES
from .._formats.stored_values import check_scaled, unguarded
from .forms import is_sharded, local, quantize_for, shard_of, transparent_part
from .layout import COMPRESSED_SUFFIX, NO_FP4_CAST, SCALE_SUFFIX, Layout, Parts, overwrite
from .transparent import TransparentWeight

Index = tuple[int | slice, ...]


class Piece(NamedTuple):
    """One stored tensor, as an index into a frozen weight and one into its scale."""

    values: Index
    scales: Index


def _check_scaled(key: str, floats: Any) -> None:
    if isinstance(floats, torch.Tensor) and transparent_part(floats) is None:
        check_scaled(key, local(floats))


class Reload:
    """Checks everything, and changes nothing until `write_pieces`.

    Values that come without their scales, or scales without their values, wait on the host for the other. So the
    module's memory never holds a mixture, which a captured graph could not notice.
    """

    def __init__(self, module: Any, state_dict: dict[str, Any], prefix: str) -> None:
        self.module, self.prefix = module, prefix
        # For `nn.Module` to copy.
        self.entries = {self._own_key(key, state_dict): tensor for key, tensor in state_dict.items()}
        self.unpaired: dict[str, torch.Tensor | None] = dict(module._unpaired or {})
        self.taken: set[str] = set()  # keys that are not among the entries, and are not missing either
        self.whole_weights: list[str] = []  # the frozen ones among the entries
        self.pieces: list[tuple[str, Piece, Parts]] = []
        for name in module._weight_names:
            self._add_weight(name)
        keys = [key.removeprefix(prefix).removesuffix(SCALE_SUFFIX) for key in self.entries if key.startswith(prefix)]
        for key, (name, piece) in module._pieces_in(keys).items():
            self._add_piece(key, name, piece)

    def _own_key(self, key: str, keys: Container[str]) -> str:
        """Takes compressed-tensors' name for a scale as ours."""
        stem = key.removesuffix(COMPRESSED_SUFFIX)
        is_a_scale = stem != key and stem.endswith(("weight", *self.module._weight_names))
        if not is_a_scale or stem + SCALE_SUFFIX in keys or hasattr(self.module, key.removeprefix(self.prefix)):
            return key
        return stem + SCALE_SUFFIX

    @torch.no_grad()
    def write_pieces(self) -> None:
        for name, piece, parts in self.pieces:
            data, scale = self.module._stored_parts(name)
            overwrite((data[piece.values], scale[piece.scales]), parts)

    def _add_weight(self, name: str) -> None:
        key, layout = self.prefix + name, self.module._layout(name)
        weight = self.entries.get(key)
        if self.module._transparent and name not in self.module._parameters:  # pruned: its original has the scales
            self.entries.pop(key + SCALE_SUFFIX, None)
            return
        if not self.module._is_frozen(name):
            if isinstance(weight, TransparentWeight):
                self.entries[key] = weight.rounded()
                self.entries.pop(key + SCALE_SUFFIX, None)
            elif key + SCALE_SUFFIX in self.entries or getattr(weight, "dtype", None) == FP8:
                raise ValueError(f"{key}: the checkpoint is FP8, so call freeze() on the module before loading it")
            else:
                _check_scaled(key, weight)
            self.taken.add(key + SCALE_SUFFIX)
            return
        if type(weight) is TransparentWeight and weight.fp8_layout == layout:
            self.entries[key], self.entries[key + SCALE_SUFFIX] = weight.parts()
        own = self.module._stored_parts(name)
        parts = self._pair(name, own, layout.float_shape(own[0].shape), getattr(self.module, name), layout)
        if parts:
            self.whole_weights.append(name)
            for each, part, target in zip((key, key + SCALE_SUFFIX), parts, own):
                self.entries[each] = shard_of(part, target) if is_sharded(target) and not is_sharded(part) else part
            # The whole weight replaces any piece of it that was waiting.
            waiting = self.module._pieces_in([each.removesuffix(SCALE_SUFFIX) for each in self.unpaired])
            for piece_key in (each for each, (owner, _) in waiting.items() if owner == name):
                self._stop_waiting(piece_key)

    def _add_piece(self, key: str, name: str, piece: Piece) -> None:
        data, scale = self.module._stored_parts(name)
        own = data[piece.values], scale[piece.scales]
        if parts := self._pair(key, own, own[0].shape, own[0], self.module._layout(name)._replace(padding=None)):
            self.pieces.append((name, piece, parts))

    def _stop_waiting(self, name: str) -> None:
        self.unpaired.pop(name, None)
        self.unpaired.pop(name + SCALE_SUFFIX, None)

    def _pair(
        self, name: str, own: Parts, float_shape: torch.Size, place: torch.Tensor, layout: Layout
    ) -> Parts | None:
        """Takes one tensor's entries, and gives its values and scales once both are here."""
        key, scale_key = self.prefix + name, self.prefix + name + SCALE_SUFFIX
        data, scale = unguarded(self.entries.pop(key, None)), self.entries.pop(scale_key, None)
        if data is not None:
            is_float = data.dtype in FLOAT_DTYPES and scale is None
            if data.shape != own[0].shape and not (is_float and data.shape == float_shape):
                raise ValueError(f"{key}: the checkpoint's shape must be {list(own[0].shape)}, not {list(data.shape)}")
            if is_float and layout.bits == 4:
                raise ValueError(f"{key}: {NO_FP4_CAST}")
            if is_float:
                _check_scaled(key, data)
                data, scale = quantize_for(
                    place, data.rounded() if isinstance(data, TransparentWeight) else data, layout, own
                )
            elif data.dtype != own[0].dtype:
                raise TypeError(f"{key}: data must be {own[0].dtype}, or floats with no scale, not {data.dtype}")
        if scale is not None:
            if (scale := layout.coarsen(scale, own[0].shape)).shape != own[1].shape:
                raise ValueError(f"{scale_key} must be {list(own[1].shape)}, not {list(scale.shape)}")
            if scale.dtype not in (*SCALE_DTYPES, own[1].dtype):
                raise TypeError(f"{key}: scale must be FP32, BF16, FP16 or E8M0, not {scale.dtype}")

        if data is None and scale is None:
            return None
        self.taken.update(each for each, part in ((key, data), (scale_key, scale)) if part is not None)
        data = self.unpaired.get(name + SCALE_SUFFIX) if data is None else data
        scale = self.unpaired.get(name) if scale is None else scale
        if data is None or scale is None:
            # A copy, as senders reuse their buffers.
            awaited, here = (name, scale) if data is None else (name + SCALE_SUFFIX, data)
            assert here is not None
            self.unpaired[awaited] = here.detach().to("cpu", copy=True)
            return None
        self._stop_waiting(name)
        self.taken.update((key, scale_key))
        return data, scale.to(own[1].dtype)
