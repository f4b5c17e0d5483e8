"""transformers' expert modules whose checkpoints are in MXFP4."""

from typing import Any, TypeGuard

import torch

from .._formats.fp4_tensor import FP4Tensor
from .._formats.recipe import Recipe
from .._frozen.fp4_layout import SCALE_DTYPES, VALUE_DTYPES, FP4Layout, as_bytes, check_published
from .._frozen.layout import SCALE_SUFFIX, Layout, Parts
from .._functional.dense import Ops, ops_after
from .._modules.adopt import adopt
from .._modules.experts import FusedFP8Experts
from .other_experts import OtherExperts, replacement

OWN_SUFFIXES = "", SCALE_SUFFIX


def _state_dict_entry(key: str) -> property:
    """PyTorch's distributed checkpoints look up each key of a state dict as an attribute."""

    def entry(module: torch.nn.Module) -> torch.Tensor:
        if key not in (state := module.state_dict()):
            raise AttributeError(key)
        return state[key]  # type: ignore[no-any-return]

    return property(entry)


class FP4Experts(OtherExperts):
    """A state dict has their weights as the publisher stored them. Once unfrozen, they are like any `OtherExperts`."""

    gate_up_proj_blocks, gate_up_proj_scales = map(_state_dict_entry, ("gate_up_proj_blocks", "gate_up_proj_scales"))
    down_proj_blocks, down_proj_scales = map(_state_dict_entry, ("down_proj_blocks", "down_proj_scales"))

    def _holds_fp4(self, name: str) -> bool:
        """A weight that peft has parametrized counts as its floats."""
        return name in self._parameters and self._is_frozen(name) and self._scale(name).dtype == torch.uint8

    def _fp4_layout(self, name: str) -> FP4Layout:
        return FP4Layout(*super()._layout(name)._replace(bits=4))

    def _layout(self, name: str) -> Layout:
        return self._fp4_layout(name) if self._holds_fp4(name) else super()._layout(name)

    def _stack(self, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._weight_parts(name) if self._holds_fp4(name) else super()._stack(name)

    def _bias(self, name: str) -> torch.Tensor:
        return FusedFP8Experts._bias(self, name) if self._holds_fp4(name) else super()._bias(name)

    def _activation_after(self, gate_up: torch.Tensor, scale: torch.Tensor | None) -> Ops:
        activation = super()._activation_after(gate_up, scale)
        if scale is None or scale.dtype != torch.uint8 or self.is_concatenated:
            return activation
        return ops_after(FP4Tensor(gate_up, scale, interleaved=True), "activation", activation)

    def _empty_parts(self, name: str, device: torch.device | str) -> Parts:
        layout = self._fp4_layout(name)
        data = torch.empty(layout.frozen_shape(self._parameter(name).shape), dtype=torch.uint8, device=device)
        return data, data.new_empty(layout.scale_shape(data.shape))

    def _state_in_words(self) -> str:
        return super()._state_in_words() + ", format=MXFP4" * any(map(self._holds_fp4, self._weight_names))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in filter(self._holds_fp4, () if keep_vars else self._weight_names):
            layout, key = self._fp4_layout(name), prefix + name
            del destination[key], destination[key + SCALE_SUFFIX]
            keys = (key + suffix for suffix in layout.published.suffixes)
            destination.update(zip(keys, layout.to_published(self._stored_parts(name))))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        entries, published_keys = dict(state_dict), {}
        for name in filter(self._holds_fp4, self._weight_names):
            layout = self._fp4_layout(name)
            shapes = layout.published_shapes(self._stored_parts(name)[0].shape)
            for suffix, own, shape, dtypes in zip(
                layout.published.suffixes, OWN_SUFFIXES, shapes, (VALUE_DTYPES, SCALE_DTYPES)
            ):
                key = published_keys[prefix + name + own] = prefix + name + suffix
                # A parameter's own name may also come with floats, or with another frozen weight.
                if key in entries and (suffix or entries[key].dtype in dtypes):
                    try:
                        check_published(key, entries[key], shape, dtypes)
                    except ValueError as error:
                        return errors.append(str(error))
                    entries[prefix + name + own] = as_bytes(entries.pop(key))
        lacking: list[str] = []
        super()._load_from_state_dict(entries, prefix, metadata, strict, lacking, unexpected, errors)
        missing.extend(published_keys.get(key, key) for key in lacking)


def freeze_on_meta(module: Any, recipe: Recipe) -> None:
    """As a checkpoint would leave transformers' experts."""
    if isinstance(reason := replacement(module), str):
        raise ValueError(f"fusedfp8 cannot run {type(module).__name__} in MXFP4: {reason}")
    layer: Any = adopt(module, FP4Experts, recipe)
    layer._keep({name: layer._empty_parts(name, "meta") for name in layer._weight_names}, layer.down_proj.dtype)
    layer.freeze()


def holds_fp4(layer: torch.nn.Module) -> TypeGuard[FP4Experts]:
    return isinstance(layer, FP4Experts) and any(map(layer._holds_fp4, layer._weight_names))
