"""A frozen model as a checkpoint's tensors and `quantization_config`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from .._formats.blocks import BLOCK
from .._formats.recipe import Recipe, has_whole_rows
from .._frozen.fp4_layout import DEEPSEEK, GPT_OSS
from .._frozen.layout import COMPRESSED_SUFFIX, FINER_BLOCKS, SCALE_SUFFIX, Layout
from .._frozen.reload import Piece
from .._modules.freezable import Freezable
from .._transformers_layers.conv1d import FusedFP8Conv1D
from .._transformers_layers.experts import MATRICES, ConvertedExperts
from .._transformers_layers.fp4_experts import holds_fp4
from .._transformers_layers.other_experts import LLAMA_4, EveryTokenExperts, OtherExperts
from .mxfp4 import apart
from .names import KEPT_SCALES, KEPT_UNPADDED_SCALES, Names, Target
from .scheme import anchored, describe, float_layers, fp4_form

Tensors = dict[str, torch.Tensor]
WHOLE = Piece((), ())
# Blocks are made smaller only if more of the frozen weights than this would otherwise be written as floats.
RAGGED_SHARE = 0.1
# Why a frozen layer is stored as floats. `portable=False` cures all but the first three.
NO_FP8_LAYOUT = "no FP8 layout exists for such experts, or for a weight that is cut or joined as it loads"
REPLACED = "floats have taken its weight's place"
BESIDE_MXFP4 = "gpt-oss's format has only floats beside its experts"
NO_QUANTIZER = "stock transformers cannot load this architecture in FP8"
MISREAD = "stock transformers misreads such a layer in FP8"
RAGGED = "stock transformers misreads its ragged blocks"
JOINED = "SGLang joins it with kv_a_proj_with_mqa, which is stored as floats"


class Form(NamedTuple):
    """How one weight would be stored in FP8."""

    pieces: dict[str, Piece]  # by key
    is_portable: bool  # transformers reads it, given whole blocks
    transposed: bool = False


class Export:
    """How a model's frozen layers are stored. Of `state` only the shapes count here, so it may be on the meta device.

    `model` is a shallow copy, whose conversions are its architecture's. If `portable`, a layer that transformers
    would misread in FP8 is stored as floats, and `in_floats` has the reason.
    """

    def __init__(
        self, model: Any, state: Tensors, frozen: dict[str, Freezable], recipe: Recipe, portable: bool
    ) -> None:
        self.in_fp4, self.fp4_form = (
            {path: layer for path, layer in frozen.items() if holds_fp4(layer)},
            fp4_form(frozen),
        )
        frozen = {path: layer for path, layer in frozen.items() if path not in self.in_fp4}
        self.model, self.state, self.frozen, self.recipe = model, state, frozen, recipe
        self.names = Names(model, get_model_conversion_mapping(model))
        self.suffix = COMPRESSED_SUFFIX if has_whole_rows(recipe) else SCALE_SUFFIX
        self.block = BLOCK, recipe.block_k
        self.config_key = "quantization_config"

        self.in_fp8 = {path: self._forms(path, layer) for path, layer in frozen.items()}
        self.in_floats: dict[str, str] = {}
        self._keep(filter(self._has_scales, frozen), REPLACED)
        self._keep([path for path, forms in self.in_fp8.items() if forms], NO_FP8_LAYOUT)
        if self.fp4_form is GPT_OSS:
            self._keep([], BESIDE_MXFP4)
        elif portable and any(map(_cuts_a_weight, self.names.converters)):
            # transformers' quantizers fail on such a model whatever is stored, so it must look like a float one.
            self._keep([], NO_QUANTIZER)
            self.config_key = "compression_config"
        elif portable:
            readable = [path for path, forms in self.in_fp8.items() if all(f.is_portable for f in forms.values())]
            self._keep(readable, MISREAD)
            if has_whole_rows(recipe):
                _check_compressed_tensors_builds(model)
            else:
                self._keep_whole_blocks()
        self.config = describe(recipe, self._left(), self.block, self.fp4_form)

    def _keep(self, paths: Iterable[str], reason_for_the_others: str) -> None:
        kept = {path: self.in_fp8[path] for path in paths}
        self.in_floats |= {path: reason_for_the_others for path in self.in_fp8 if path not in kept}
        self.in_fp8 = kept

    def advice(self, not_portable: str) -> str:
        """On the layers that are stored as floats. `not_portable` is how the caller says `portable=False`."""
        advice = "fusedfp8 loads the frozen layers that are stored as floats in FP8, and other readers do not."
        if set(self.in_floats.values()) <= {NO_FP8_LAYOUT, REPLACED, BESIDE_MXFP4}:
            return advice
        return f"{advice} If stock transformers need not read the checkpoint, {not_portable} stores them in FP8."

    def tensors(self) -> Tensors:
        """All that the checkpoint holds."""
        rest = dict(self.state)
        tensors: Tensors = {}
        for path, layer in self.frozen.items():
            for leaf in layer._weight_names:
                if (name := f"{path}.{leaf}") + SCALE_SUFFIX not in rest:  # floats have taken its place
                    continue
                data, scale = rest.pop(name), rest.pop(name + SCALE_SUFFIX)
                if path in self.in_fp8:
                    tensors |= self.weight_in_fp8(name, data, scale)
                    continue
                # FP16 has too few exponents to give the values back.
                dtype = torch.float32 if layer._dtype_of_floats() == torch.float32 else torch.bfloat16
                # An offloaded layer's scales stay on the GPU.
                rest[name] = layer._layout(leaf).dequantize(data, scale.to(data.device), dtype).cpu()
                prefix = KEPT_SCALES if getattr(layer, "_pads", True) else KEPT_UNPADDED_SCALES
                tensors[prefix + name.replace(".", "/")] = own_copy(scale)
        for path, layer in self.in_fp4.items():
            for leaf in layer._weight_names:
                keys = [f"{path}.{leaf}{suffix}" for suffix in layer._fp4_layout(leaf).published.suffixes]
                parts = {key: rest.pop(key) for key in keys}
                if self.fp4_form is DEEPSEEK:
                    parts = apart(self._matrix_keys(keys[0], layer), *parts.values())
                tensors |= {key: own_copy(part) for key, part in parts.items()}
        for follower, leader in self.model.all_tied_weights_keys.items():
            if follower in rest and leader in rest and rest[follower].data_ptr() == rest[leader].data_ptr():
                del rest[follower]
        return tensors | revert_weight_conversion(self.model, rest)  # type: ignore[no-any-return]

    def weight_in_fp8(self, name: str, data: torch.Tensor, scale: torch.Tensor) -> Tensors:
        form = self.in_fp8[name.rpartition(".")[0]][name]
        tensors: Tensors = {}
        for key, piece in form.pieces.items():
            tensors |= self.piece_in_fp8(key, data[piece.values], scale[piece.scales], form.transposed)
        return tensors

    def piece_in_fp8(self, key: str, values: torch.Tensor, scales: torch.Tensor, transposed: bool = False) -> Tensors:
        if self.block in FINER_BLOCKS:
            scales = Layout(self.recipe).refine(scales, values.shape, self.block)
        if transposed:
            values, scales = values.mT, scales.mT
        if self.fp4_form is DEEPSEEK and key.endswith(".weight"):
            scales = scales.to(torch.float8_e8m0fnu) if self.recipe.power_of_two else scales
            return {key: own_copy(values), key.removesuffix("weight") + "scale": own_copy(scales)}
        return {key: own_copy(values), key + self.suffix: own_copy(scales)}

    def _has_scales(self, path: str) -> bool:
        return all(f"{path}.{leaf}{SCALE_SUFFIX}" in self.state for leaf in self.frozen[path]._weight_names)

    def _forms(self, path: str, layer: Freezable) -> dict[str, Form]:
        """By weight. None at all, if the model's checkpoints cut or move one's blocks."""
        if isinstance(layer, OtherExperts):
            return {}
        forms = {}
        for leaf in layer._weight_names:
            name = f"{path}.{leaf}"
            is_stack = isinstance(layer, ConvertedExperts)
            form = self._stack_form(name, layer) if is_stack else self._matrix_form(name, layer)
            if form is None:
                return {}
            forms[name] = form
        return forms

    def _saved_as(self, name: str, probe: torch.Tensor) -> Tensors:
        try:
            return revert_weight_conversion(self.model, {name: probe})  # type: ignore[no-any-return]
        except (IndexError, KeyError, RuntimeError, ValueError):  # its conversion needs other tensors too
            return {}

    def _matrix_form(self, name: str, layer: Freezable) -> Form | None:
        keys = self._saved_as(name, self.state[name].to("meta"))
        if len(keys) != 1 or self.names.target(key := next(iter(keys))) != Target(name):
            return None
        follows = self.names.with_own_prefix(self.names.renamed(key + SCALE_SUFFIX)) == name + SCALE_SUFFIX
        return Form({key: WHOLE}, follows and not isinstance(layer, FusedFP8Conv1D))

    def _matrix_keys(self, name: str, layer: Any) -> Tensors:
        """Numbers each expert's matrices, and gives the keys under which transformers would save those numbers."""
        halves = 2 if name.endswith("gate_up_proj") else 1
        return self._saved_as(name, torch.arange(layer.experts * halves, device="cpu").view(-1, halves, 1))

    def _stack_form(self, name: str, layer: Any) -> Form | None:
        path, _, leaf = name.rpartition(".")
        halves = 2 if leaf == "gate_up_proj" else 1
        if not (saved := self._matrix_keys(name, layer)):
            return None
        first = next(iter(saved))
        target, is_padded = self.names.target(first), layer._layout(leaf).padding is not None
        can_be_cut = layer._pads or layer.stored_intermediate % BLOCK == 0 or has_whole_rows(self.recipe)
        if target.is_stacked_on_load:
            if not can_be_cut:
                return Form({name: WHOLE}, False)
            pieces = {key: layer._piece(leaf, *divmod(int(number), halves)) for key, number in saved.items()}
            return Form(pieces, path.endswith(".experts") and first.endswith(".weight"))
        if target.steps and not target.is_transposed_on_load:
            return None
        if not is_padded:
            return Form({first: WHOLE}, False, target.is_transposed_on_load)
        matrices = {each: half for each, (stack, half) in MATRICES.items() if stack == leaf and each.endswith("_proj")}
        pieces = {
            f"{first.removesuffix(leaf)}{expert}.{matrix}.weight": layer._piece(leaf, expert, half)
            for expert in range(layer.experts)
            for matrix, half in matrices.items()
        }
        return Form(pieces, False)

    def _keep_whole_blocks(self) -> None:
        """transformers infers a block's size from the count of scales, so it misreads a ragged one."""
        total = self._size(self.in_fp8)
        choices = {block: self._whole_in(block) for block in (self.block, *FINER_BLOCKS)}
        enough = (block for block, layers in choices.items() if self._size(layers) >= (1 - RAGGED_SHARE) * total)
        self.block = next(enough, self.block)
        self._keep(choices[self.block], RAGGED)
        partners = {path.replace("kv_a_proj_with_mqa", "q_a_proj") for path in self.in_floats}
        self._keep([path for path in self.in_fp8 if path not in partners], JOINED)

    def _size(self, layers: dict[str, dict[str, Form]]) -> int:
        return sum(self.state[name].numel() for forms in layers.values() for name in forms)

    def _whole_in(self, block: tuple[int, int]) -> dict[str, dict[str, Form]]:
        def is_whole(name: str, form: Form) -> bool:
            rows, columns = self.state[name][next(iter(form.pieces.values())).values].shape
            return rows % block[0] == 0 and columns % block[1] == 0

        return {path: forms for path, forms in self.in_fp8.items() if all(map(is_whole, forms, forms.values()))}

    def _left(self) -> list[str]:
        """By their stored names. transformers matches the model's, and finds those only through simple renamings."""
        is_exact = has_whole_rows(self.recipe)  # compressed-tensors takes names as they are
        forms = [form for each in self.in_fp8.values() for form in each.values()]
        stored_fp8 = [key.rpartition(".")[0] for form in forms for key in form.pieces]
        left: list[str] = []
        for path in float_layers(self.model, {*self.in_fp8, *self.in_fp4}):
            names = [self._stored_name(path)]
            if is_exact or self.names.renamed(names[0]) != path:
                names.append(path)
            left += names if is_exact else [anchored(name, [*stored_fp8, *self.in_fp8]) for name in names]
        return list(dict.fromkeys(left))

    def _stored_name(self, path: str) -> str:
        """A name that no converter matches is only renamed."""
        leaf = ".weight" if f"{path}.weight" in self.names.tensors else ".probe"
        keys = self._saved_as(
            path + leaf, self.names.tensors.get(path + leaf, torch.empty(0)).new_empty(0, device="meta")
        )
        return next(iter(keys)).removesuffix(leaf) if len(keys) == 1 else path


def _cuts_a_weight(converter: Any) -> bool:
    return len(converter.target_patterns) > 1 and converter.source_patterns[0].endswith(".weight")


def _check_compressed_tensors_builds(model: Any) -> None:
    for name, module in model.named_modules():
        built_as = LLAMA_4[1] if isinstance(module, EveryTokenExperts) else type(module).__name__
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(built_as)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            raise ValueError(
                f"transformers builds other layers in place of {name} when it reads a scale for each channel: "
                "use a recipe with blocks, or fusedfp8.save_pretrained(..., portable=False)"
            )


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors takes no views. The copy is on the host, as the GPU may have no room for a second model."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
