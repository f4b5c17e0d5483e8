"""Where each layer's weights lie in a checkpoint. The layout is read from its keys and shapes."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import dot_natural_key

from .._formats.blocks import FP8
from .._frozen.fp4_layout import GPT_OSS, VALUE_DTYPES
from .._frozen.layout import COMPRESSED_SUFFIX, SCALE_SUFFIX, Layout, Parts
from .._reference.cast import quantize_weight
from .._transformers_layers.experts import MATRICES, ONE_MATRIX
from .files import Checkpoint
from .formats import Scheme
from .grid import MX, WHOLE
from .names import KEPT_SCALES, KEPT_UNPADDED_SCALES, Names

SCALE_KEY = re.compile(rf"(.+?)(?:(?<=_proj)[._]weight)?(?:{SCALE_SUFFIX}|{COMPRESSED_SUFFIX})")
# How the keys of values and of their scales end in DeepSeek-V4 and in gpt-oss.
OTHER_PAIRS = (".weight", ".scale"), GPT_OSS.suffixes
# Those of activations and of the KV cache. Ours are dynamic, and our cache holds floats.
UNUSED_SCALES = r"([._](input|activation)_scale(_ub)?|\.(output|prob_output|kv|[qkv])_scale)$"
APART = re.compile(rf"(?P<module>.+)\.{ONE_MATRIX.pattern}")


class Entry(NamedTuple):
    """One stored tensor: a whole weight, or one expert's matrix."""

    key: str
    scale_key: str | None
    expert: int | None = None
    half: int = 0


@dataclass
class StoredWeight:
    entries: list[Entry]
    transposed: bool = False  # stacked experts as `[E, in, out]`
    is_fp4: bool = False

    @property
    def is_scaled(self) -> bool:
        return any(entry.scale_key for entry in self.entries)

    @property
    def is_apart(self) -> bool:
        return self.entries[0].expert is not None


def tied_weights(model: Any) -> list[set[str]]:
    """As a transformers model declares them. One that is loading is tied only afterwards."""
    groups: dict[str, set[str]] = defaultdict(set)
    for follower, leader in model.all_tied_weights_keys.items():
        groups[leader] |= {follower, leader}
    return list(groups.values())


class Contents:
    """A checkpoint, as a model would take it. What would load wrongly is refused before anything is read."""

    def __init__(self, checkpoint: Checkpoint, names: Names, scheme: Scheme | None, weights: set[str]) -> None:
        """`weights` are the names of those that could run in FP8."""
        self.checkpoint, self.names, self.scheme = checkpoint, names, scheme
        self.weights: dict[str, StoredWeight] = {}  # those that can be read as they lie
        self.present: set[str] = set()  # the model's tensors that the checkpoint has
        self.kept_scales: dict[str, str] = {}
        self.plain: dict[str, str] = {}  # the key of each tensor that needs no conversion
        self.unused = {key for key in checkpoint.tensors if scheme and self._is_unused(key)}
        scale_keys = self._pair_scales(weights)
        entries, transposable, in_fp4 = defaultdict(list), set(), set()
        for key in sorted(checkpoint.tensors.keys() - scale_keys.values() - self.unused, key=dot_natural_key):
            if key.startswith((KEPT_SCALES, KEPT_UNPADDED_SCALES)):
                self.kept_scales[names.with_own_prefix(key.partition("/")[2].replace("/", "."))] = key
                continue
            name, entry = self._place(key, scale_keys.get(key), weights)
            if name not in names.tensors:
                self._check_stranger(key, name, weights)
                continue
            self.present.update((name, *(() if entry else names.target(key).siblings)))
            if entry and self._is_fp4(key, name):
                entries[name].append(entry)
                in_fp4.add(name)
                continue
            self._check_dtype(key, scale_keys.get(key), name, entry is not None)
            if entry:
                entries[name].append(entry)
                if entry.expert is None and names.tensors[name].ndim == 3:
                    transposable.add(name)
        self.weights = {name: StoredWeight(each, is_fp4=name in in_fp4) for name, each in entries.items()}
        for name in transposable:
            self.weights[name].transposed = self._is_transposed(name, transposable)

    def _is_unused(self, key: str) -> bool:
        return bool(re.search(UNUSED_SCALES, key)) and not self._is_the_model_s_own(key)

    def _is_fp4(self, key: str, name: str) -> bool:
        may_be = self.scheme is not None and self.scheme.has_fp4_experts and self.names.tensors[name].ndim == 3
        return may_be and (key.endswith(GPT_OSS.suffixes[0]) or self.checkpoint.tensors[key].dtype in VALUE_DTYPES)

    def _pair_scales(self, weights: set[str]) -> dict[str, str]:
        tensors, pairs = self.checkpoint.tensors, {}
        for key in tensors:
            for of_values, of_scales in OTHER_PAIRS if tensors[key].itemsize == 1 else ():
                if key.endswith(of_values) and (scale_key := key.removesuffix(of_values) + of_scales) in tensors:
                    pairs[key] = scale_key
            if not (match := SCALE_KEY.fullmatch(key)) or key in self.unused or self._is_the_model_s_own(key):
                continue
            owners = [match[1] + ".weight", match[1]]
            if owner := next((each for each in owners if each in tensors), None):
                pairs[owner] = key
            for each in [] if owner else owners:
                if self._place(each, key, weights)[0] in weights:
                    raise ValueError(f"the checkpoint lacks {each}, which {key} scales")
        return pairs

    def _is_the_model_s_own(self, key: str) -> bool:
        return self.names.with_own_prefix(self.names.renamed(key)) in self.names.tensors

    def _place(self, key: str, scale_key: str | None, weights: set[str]) -> tuple[str, Entry | None]:
        """The model's name for a stored tensor; and its entry, if it is of a weight and we can read it ourselves."""
        target = self.names.target(key)
        if key.endswith(GPT_OSS.suffixes[0]) and target.name not in self.names.tensors:
            target = self.names.target(key.removesuffix(GPT_OSS.suffixes[0]))
        if target.name not in self.names.tensors and (match := APART.fullmatch(key)):
            stack, half = MATRICES[match["matrix"]]
            if (name := self.names.target(f"{match['module']}.{stack}").name) in weights:
                return name, Entry(key, scale_key, int(match["expert"]), half)
        if target.name not in weights:
            if not target.steps:
                self.plain[target.name] = key
            return target.name, None
        is_stack = self.names.tensors[target.name].ndim == 3
        if is_stack and target.is_stacked_on_load:
            return target.name, Entry(key, scale_key, int(re.findall(r"\.(\d+)\.", key)[-1]), target.position)
        if not target.steps or (is_stack and target.is_transposed_on_load):
            return target.name, Entry(key, scale_key)
        return target.name, None

    def _check_stranger(self, key: str, name: str, weights: set[str]) -> None:
        """The tensors of a module that the model does not build are ignored. A built layer's scales cannot be."""
        layer, _, leaf = name.rpartition(".")
        if self.scheme and f"{layer}.weight" in weights and "scale" in leaf:
            raise ValueError(f"{key} scales a tensor that fusedfp8 cannot run in FP8")

    def _check_dtype(self, key: str, scale_key: str | None, name: str, is_readable: bool) -> None:
        dtype, own = self.checkpoint.tensors[key].dtype, self.names.tensors[name]
        if dtype == own.dtype and not scale_key:
            return
        is_narrow = dtype.is_floating_point and dtype.itemsize == 1
        if (is_narrow or scale_key) and self.scheme is None:
            raise ValueError(f"{key} is quantized, but config.json has no quantization_config")
        if scale_key and not is_readable:
            raise ValueError(f"{scale_key} scales a tensor that fusedfp8 cannot run in FP8")
        if (is_narrow or scale_key) and dtype != FP8:
            raise ValueError(f"{key} must be {FP8}, not {dtype}")
        if is_narrow and not scale_key:
            raise ValueError(f"{key} is FP8, but the checkpoint lacks {key + self._usual_suffix()}")
        if isinstance(own, torch.nn.Parameter) and own.is_floating_point() and not dtype.is_floating_point:
            raise ValueError(f"{key} must hold floats, not {dtype}")

    def _usual_suffix(self) -> str:
        return COMPRESSED_SUFFIX if self.scheme and WHOLE in self.scheme.grid else SCALE_SUFFIX

    def _is_transposed(self, name: str, stacks: set[str]) -> bool:
        """One of a layer's two stacks may be square, so both decide."""
        layer = name.rpartition(".")[0]
        return all(
            self.checkpoint.tensors[self.weights[each].entries[0].key].shape == self.names.tensors[each].mT.shape
            for each in stacks & {f"{layer}.{leaf}" for leaf in ("gate_up_proj", "up_proj", "down_proj")}
        )

    def stored_shape(self, name: str) -> torch.Size:
        """Of a weight that is stored whole, in the model's order."""
        stored = self.weights[name]
        tensor = self.checkpoint.tensors[stored.entries[0].key]
        return tensor.mT.shape if stored.transposed else tensor.shape

    def check_plain_shapes(self) -> None:
        """With a quantizer, some versions of transformers load a tensor of any shape."""
        for name, key in self.plain.items():
            if name in self.names.tensors and key in self.checkpoint.tensors:
                self._check_shape(key, self.names.tensors[name].shape)

    def check_entries(self, name: str) -> torch.Size:
        """That they make up the weight. Gives the shape of the floats that each stands for."""
        leaf, stored, shape = name.rpartition(".")[2], self.weights[name], self.names.tensors[name].shape
        if stored.is_apart:
            halves = 2 if leaf == "gate_up_proj" else 1
            wanted = {(expert, half) for expert in range(shape[0]) for half in range(halves)}
            for expert, half in sorted(wanted ^ {(entry.expert, entry.half) for entry in stored.entries}):
                matrix = next((each for each, place in MATRICES.items() if place == (leaf, half)), leaf)
                problem = "lacks" if (expert, half) in wanted else "has one expert too many:"
                raise ValueError(f"the checkpoint {problem} {name.removesuffix(leaf)}{expert}.{matrix}.weight")
            return torch.Size((shape[1] // halves, shape[2]))
        if len(stored.entries) > 1:
            raise ValueError(f"{stored.entries[0].key} and {stored.entries[1].key} are both {name}")
        return shape

    def check_weight(self, name: str, layer: Any, in_fp8: bool) -> None:
        stored, shape = self.weights[name], self.check_entries(name)
        layout: Layout = layer._layout(name.rpartition(".")[2])
        if in_fp8 and not stored.is_apart:
            shape = layout.frozen_shape(shape)

        for entry in stored.entries:
            self._check_shape(entry.key, shape, stored.transposed)
            dtype = self.checkpoint.tensors[entry.key].dtype
            if in_fp8 and not entry.scale_key:
                raise ValueError(f"{entry.key} must be {FP8} like the rest of its layer, not {dtype}")
            if entry.scale_key:
                self._check_scale(entry.scale_key, shape, layout, stored.transposed)

    def _check_shape(self, key: str, shape: tuple[int, ...], transposed: bool = False) -> None:
        wanted = [*shape[:-2], shape[-1], shape[-2]] if transposed else list(shape)
        if (found := list(self.checkpoint.tensors[key].shape)) != wanted:
            raise ValueError(f"{key} must be {wanted}, not {found}")

    def _check_scale(self, key: str, shape: torch.Size, layout: Layout, transposed: bool) -> None:
        assert self.scheme
        grid, scale = self.scheme.grid, self.checkpoint.tensors[key]
        shape = torch.Size((*shape[:-2], shape[-1], shape[-2])) if layout.transposed else shape
        if (layout.transposed or transposed) and scale.ndim == len(shape):  # it lies as `[in, out]`
            self._check_shape(key, grid.scale_shape(shape), transposed=True)
            scale = scale.mT
        grid.checked(key, scale, shape, self.scheme.recipe)

    def read(self, name: str, layer: Any, device: torch.device, dtype: torch.dtype) -> Parts:
        """The weight, frozen. Floats are rounded to `dtype` and cast, one stored tensor at a time."""
        leaf, stored = name.rpartition(".")[2], self.weights[name]
        layout: Layout = layer._layout(leaf)
        if not stored.is_apart:
            return self._read_entry(stored.entries[0], stored.transposed, layout, device, dtype, self.kept_scale(name))
        data = torch.zeros(layout.frozen_shape(self.names.tensors[name].shape), dtype=FP8, device=device)
        of_zeros = quantize_weight(torch.zeros(1, 1, device="cpu"), layout.recipe)[1].item()
        scale = data.new_full(layout.scale_shape(data.shape), of_zeros, dtype=torch.float32)
        kept, of_a_matrix = self.kept_scale(name), Layout(layout.recipe)
        for entry in stored.entries:
            piece = layer._piece(leaf, entry.expert, entry.half)
            own_scale = None if kept is None else kept[piece.scales]
            data[piece.values], scale[piece.scales] = self._read_entry(
                entry, False, of_a_matrix, device, dtype, own_scale
            )
        return data, scale

    def kept_scale(self, name: str) -> torch.Tensor | None:
        return self.checkpoint.read(self.kept_scales[name]) if name in self.kept_scales else None

    def _read_entry(
        self,
        entry: Entry,
        transposed: bool,
        layout: Layout,
        device: torch.device,
        dtype: torch.dtype,
        kept_scale: torch.Tensor | None,
    ) -> Parts:
        data = self.checkpoint.read(entry.key).to(device)
        data = data.mT.contiguous() if transposed else data
        if entry.scale_key is None:
            return freeze_floats(data if kept_scale is not None else data.to(dtype), layout, kept_scale)
        scale = self.checkpoint.read(entry.scale_key)
        scale = scale.mT if (layout.transposed or transposed) and scale.ndim == data.ndim else scale
        if layout.transposed:
            data, scale = self._in_the_recipe(entry.scale_key, data.mT, scale)
            return data.mT, scale.mT
        return self._in_the_recipe(entry.scale_key, data, scale)

    def _in_the_recipe(self, key: str, data: torch.Tensor, scale: torch.Tensor) -> Parts:
        assert self.scheme
        recipe, grid = self.scheme.recipe, self.scheme.grid
        if grid != MX:
            return data, grid.scale_for(key, scale, data.shape, recipe).to(data.device)
        if data.ndim == 2:
            return Layout(recipe).quantize(grid.floats(key, data, scale, recipe))
        values, scales = zip(*(self._in_the_recipe(key, *matrix) for matrix in zip(data, scale)))
        return torch.stack(values), torch.stack(scales)


def freeze_floats(weight: torch.Tensor, layout: Layout, kept_scale: torch.Tensor | None) -> Parts:
    if kept_scale is None:
        return layout.quantize(weight)
    wanted = layout.scale_shape(layout.frozen_shape(weight.shape))
    if kept_scale.shape != wanted or kept_scale.dtype != torch.float32:
        raise ValueError(f"a tensor under {KEPT_SCALES} must be FP32 and {list(wanted)}, not {list(kept_scale.shape)}")
    scale = kept_scale.to(weight.device).contiguous()
    return layout.values_under(weight, scale), scale
