"""Freezes weights as transformers loads a model. It loads the other tensors, and places, shards and ties them all."""

import math
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import get_device

from .._formats.blocks import BLOCK
from .._formats.recipe import Recipe, has_whole_rows, weight_scale_rows
from .._formats.stored_values import check_scaled
from .._frozen.forms import is_sharded, local, shard_of, sharded_like
from .._frozen.layout import SCALE_SUFFIX, Layout, Parts
from .._frozen.transparent import wrap
from .._modules.freezable import Freezable
from .._transformers_layers.experts import ConvertedExperts
from .._transformers_layers.fp4_experts import FP4Experts
from .._transformers_layers.other_experts import OtherExperts
from .mxfp4 import check_fp4, read_fp4
from .names import KEPT_UNPADDED_SCALES
from .stored import Contents, freeze_floats


class Loader:
    """For layers that have our classes already, and float weights on the meta device."""

    def __init__(self, contents: Contents, layers: dict[str, Freezable], is_parallel: bool) -> None:
        self.contents, self.layers = contents, layers
        self.device_map: Any = None
        self.missing_keys: set[str] = set()  # transformers' own set, once a weight has come through here
        self.weights = {f"{path}.{leaf}" for path, layer in layers.items() for leaf in layer._weight_names}
        self.claims: dict[str, str] = {}  # the stored tensors that we read ourselves, with their weights' names
        for path, layer in layers.items():
            self._prepare(path, layer, is_parallel)

    def _prepare(self, path: str, layer: Any, is_parallel: bool) -> None:
        contents, names = self.contents, [f"{path}.{leaf}" for leaf in layer._weight_names]
        stored = {name: contents.weights[name] for name in names if name in contents.weights}
        in_fp8, in_fp4 = any(each.is_scaled for each in stored.values()), isinstance(layer, FP4Experts)
        if in_fp4 and is_parallel:
            raise ValueError(f"{path} is stored in MXFP4, which distributed_config cannot shard: use device_map")
        if in_fp8 and not in_fp4 and isinstance(layer, OtherExperts):
            raise ValueError(f"{path} is stored in FP8, but fusedfp8 reads experts of its kind only as floats")
        if isinstance(layer, ConvertedExperts):
            gate_up = names[0]
            is_stacked = in_fp8 and gate_up in stored and not stored[gate_up].is_apart
            is_as_cast = is_stacked and contents.stored_shape(gate_up) == layer.gate_up_proj.shape
            was_as_cast = contents.kept_scales.get(gate_up, "").startswith(KEPT_UNPADDED_SCALES)
            layer._pads = not (is_as_cast or was_as_cast)
        for name, weight in stored.items():
            if in_fp4:
                check_fp4(contents, name, layer)
            else:
                contents.check_weight(name, layer, in_fp8)
            # transformers reads only a rank's own part of a float tensor, and stacks what our pieces cannot hold.
            if in_fp8 or not (is_parallel or (weight.is_apart and not getattr(layer, "_pads", True))):
                keys = [key for entry in weight.entries for key in (entry.key, entry.scale_key) if key]
                self.claims |= {contents.names.renamed(key): name for key in keys}
        layer._hf_quantized_needs_local_tp = True
        # Or transformers would draw random numbers for a float copy of each weight.
        if getattr(layer, "bias", None) is None or f"{path}.bias" in contents.present:
            layer._is_hf_initialized = True

    def load(self, name: str) -> dict[str, torch.Tensor]:
        path, _, leaf = name.rpartition(".")
        layer, empty = self.layers[path], self.layers[path]._parameters[leaf]
        assert empty is not None
        device = torch.device(get_device(self.device_map, name, valid_torch_device=True))
        if isinstance(layer, FP4Experts):
            if _is_offloaded(self.device_map, name):
                raise ValueError(f"{name} is stored in MXFP4, which cannot be offloaded: device_map must give it a GPU")
            return self._place(name, read_fp4(self.contents, name, layer, device), layer._fp4_layout(leaf))
        parts = self.contents.read(name, layer, device, empty.dtype)
        return self._place(
            name, self._own_part(name, parts, empty) if is_sharded(empty) else parts, layer._layout(leaf)
        )

    def cast(self, name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """A float weight that transformers has read: this rank's part of it, if it is sharded."""
        path, _, leaf = name.rpartition(".")
        layer, empty = self.layers[path], self.layers[path]._parameters[leaf]
        if weight.shape != local(empty).shape:
            raise ValueError(f"{name} must be {list(local(empty).shape)}, not {list(weight.shape)}")
        check_scaled(name, weight)
        self._note_own_sizes(layer)
        kept_scale = None if is_sharded(empty) else self.contents.kept_scale(name)
        return self._place(name, freeze_floats(weight, layer._layout(leaf), kept_scale), layer._layout(leaf))

    def _note_own_sizes(self, layer: Any) -> None:
        if isinstance(layer, ConvertedExperts) and is_sharded(layer.down_proj):
            layer.experts, _, layer.stored_intermediate = local(layer.down_proj).shape

    def _own_part(self, name: str, parts: Parts, empty: Any) -> Parts:
        from torch.distributed.tensor import Replicate

        layer = self.layers[name.rpartition(".")[0]]
        recipe: Recipe = layer.recipe
        blocks = [1, weight_scale_rows(recipe), 1 if has_whole_rows(recipe) else recipe.block_k][-empty.ndim :]
        of_scale = list(empty.placements)
        for dim, (size, own, block) in enumerate(zip(empty.shape, local(empty).shape, blocks)):
            cuts = {
                i: each
                for i, each in enumerate(empty.placements)
                if getattr(each, "dim", None) in (dim, dim - empty.ndim)
            }
            runs = math.prod(
                empty.device_mesh.size(i) * int(getattr(each, "split_factor", 1)) for i, each in cuts.items()
            )
            if own != size and (size % (runs * block) or parts[0].shape[dim] != size):
                raise ValueError(
                    f"{name} is stored in FP8, so its shards must be whole blocks of {BLOCK}: "
                    f"{list(empty.shape)} cannot be cut into {list(local(empty).shape)}"
                )
            if has_whole_rows(recipe) and dim == empty.ndim - 1:
                of_scale = [Replicate() if i in cuts else each for i, each in enumerate(of_scale)]
        data, scale = local(shard_of(parts[0], empty)), local(shard_of(parts[1], empty, of_scale))
        return data.contiguous(), scale.contiguous()

    def _place(self, name: str, parts: Parts, layout: Layout) -> dict[str, torch.Tensor]:
        """Gives the tensors that transformers must write to disk, if the weight is offloaded there."""
        path, _, leaf = name.rpartition(".")
        layer, empty = self.layers[path], self.layers[path]._parameters[leaf]
        assert empty is not None
        is_on_disk = get_device(self.device_map, name) == "disk"
        if is_on_disk:  # accelerate wants an offloaded weight in its stored shape
            layout = layout._replace(padding=None)
        data, scale = map(layout.for_kernels, parts)
        weight = wrap(data.to("meta") if is_on_disk else data, scale, layout, empty.dtype)
        parameter = nn.Parameter(sharded_like(empty, weight, whole_shape=True), requires_grad=False)
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
        layer._parameters[leaf], layer._buffers[leaf + SCALE_SUFFIX], layer._transparent = parameter, scale, True
        layer._link_scales()
        return {name: data.contiguous(), name + SCALE_SUFFIX: scale.contiguous()} if is_on_disk else {}

    def finish(self) -> None:
        """Gives tied layers their leader's scales, and freezes any weight that came by another way."""
        owners: dict[int, Freezable] = {}
        for layer in self.layers.values():
            if isinstance(layer, ConvertedExperts) and is_sharded(layer.down_proj):
                self._note_own_sizes(layer)
                layer._pads = local(layer.down_proj).fp8_layout.padding is not None
        for layer in sorted(self.layers.values(), key=lambda each: not each.frozen):
            owner = owners.setdefault(id(layer._parameters[layer._weight_names[0]]), layer)
            if owner is layer:
                layer.freeze()
            else:
                layer._share_frozen_weights(owner)


def _is_offloaded(device_map: dict[str, Any], name: str) -> bool:
    """accelerate runs a model on the host only if it has no other device."""
    on_host = {str(each) for each in device_map.values()} <= {"cpu", "disk"}
    return str(get_device(device_map, name)) in (("disk",) if on_host else ("disk", "cpu"))


class ClaimedWeights(WeightConverter):  # type: ignore[misc]
    """Takes the loader's stored tensors out of transformers' hands, and loads each weight when its turn comes."""

    PATTERN = "fusedfp8"

    def __init__(self, loader: Loader) -> None:
        super().__init__(self.PATTERN, self.PATTERN, [Cast(loader)])
        self.loader = loader

    def __deepcopy__(self, memo: object) -> "ClaimedWeights":
        """transformers copies a converter for each weight, to collect its tensors. This one collects none."""
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        name = self.loader.claims.get(source_key)
        return (source_key, None) if name is None else (name, self.PATTERN)

    def add_tensor(self, *arguments: Any) -> None:
        pass

    @torch.inference_mode(False)
    def convert(self, layer_name: str, loading_info: Any = None, **context: Any) -> dict[str, torch.Tensor]:
        self.loader.missing_keys = loading_info.missing_keys
        loading_info.missing_keys.discard(layer_name)
        return self.loader.load(layer_name)


class Cast(ConversionOps):  # type: ignore[misc]
    """The last step for a float weight that transformers reads, because it is sharded, joined or cut."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    @torch.inference_mode(False)
    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **context: Any) -> dict[str, Any]:
        self.loader.missing_keys = missing_keys
        result: dict[str, Any] = {}
        for name, value in input_dict.items():
            if name in self.loader.weights:
                missing_keys.discard(name)
                result |= self.loader.cast(name, value[0] if isinstance(value, list) else value)
            else:
                result[name] = value
        return result
