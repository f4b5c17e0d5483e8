"""A float checkpoint into an FP8 one, a shard at a time. The model exists only on the meta device.

As publishers do, it keeps the source's shards, names and config, and copies each tensor that it does not cast.
"""

import dataclasses
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .._checkpoints.export import Export, Tensors, own_copy
from .._checkpoints.files import Blueprint, Checkpoint, companion_files, locate, read_blueprint, read_json, weight_files
from .._checkpoints.formats import CAST_ON_LOAD
from .._checkpoints.names import Names
from .._checkpoints.save import DRAFT, unquantized_twin, write_checkpoint
from .._checkpoints.stored import Contents, tied_weights
from .._formats.blocks import FLOAT_DTYPES
from .._formats.stored_values import check_scaled
from .._frozen.layout import Layout
from .._modules.frozen_layers import frozen_layers, frozen_recipes
from .convert import convert
from .report import Report

CPU = torch.device("cpu")


class Converted(NamedTuple):
    report: Report  # of what is FP8 on disk
    source_bytes: int
    written_bytes: int


def convert_checkpoint(
    source: str, destination: Path, portable: bool, track: Callable[[list[str]], Iterable[str]], **selection: Any
) -> Converted:
    """`track` is given the stored tensors' keys, to show progress. `selection` is for `convert`."""
    source, destination = locate(source), destination.expanduser()
    if destination.exists() and not (
        destination.is_dir() and all(each.name.startswith(DRAFT) for each in destination.iterdir())
    ):
        raise ValueError(f"the destination must be a new or empty folder, as nothing is overwritten: not {destination}")
    blueprint = read_blueprint(source)
    if blueprint.scheme:
        raise ValueError(f"{source} is in FP8 already: name the float model that it was made from")
    checkpoint, companions = Checkpoint(weight_files(source)), companion_files(source)
    conversion = _Conversion(blueprint, checkpoint, portable, selection)
    settings = conversion.settings(read_json(source, CONFIG_NAME) or {})
    sizes: list[int] = []

    def write(draft: Path) -> None:
        sizes.extend(file.stat().st_size for file in _write_shards(conversion, draft, track))
        for name, file in companions.items():
            (draft / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, draft / name)
        (draft / CONFIG_NAME).write_text(json.dumps(settings, indent=2) + "\n")  # last: without it nothing loads

    write_checkpoint(destination, write)
    return Converted(conversion.report, sum(file.stat().st_size for file in checkpoint.files), sum(sizes))


def _write_shards(conversion: "_Conversion", draft: Path, track: Callable[[list[str]], Iterable[str]]) -> list[Path]:
    homes = conversion.checkpoint.homes
    keys = sorted(homes, key=lambda key: homes[key])
    last_keys = list({homes[key]: key for key in keys}.values())
    count = len(last_keys)
    names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    files = dict(zip(last_keys, names if count > 1 else [SAFE_WEIGHTS_NAME]))
    shard: Tensors = {}
    weight_map: dict[str, str] = {}
    total = 0
    for key in track(keys):
        shard |= conversion.tensors_from(key)
        if key in files:
            save_file(shard, draft / files[key], {"format": "pt"})
            weight_map |= dict.fromkeys(shard, files[key])
            total += sum(tensor.nbytes for tensor in shard.values())
            shard = {}
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (draft / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return [draft / name for name in files.values()]


class _Conversion:
    """What becomes of each stored tensor. All is checked before any is read."""

    def __init__(self, blueprint: Blueprint, checkpoint: Checkpoint, portable: bool, selection: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        stored_dtypes = (each.dtype for each in checkpoint.tensors.values() if each.ndim > 1)
        dtypes = (each for each in (blueprint.config.dtype, *stored_dtypes) if each in FLOAT_DTYPES)
        self.dtype = next(dtypes, torch.bfloat16)
        model = blueprint.on_meta(self.dtype)
        names, ties = Names(model, get_model_conversion_mapping(model)), tied_weights(model)
        report = convert(model, freeze=True, **selection)
        if not (layers := frozen_layers(model)):
            raise ValueError(f"no layer would be converted. {report}")
        self.layers = {f"{path}.{leaf}": layer for path, layer in layers.items() for leaf in layer._weight_names}
        self.contents = Contents(checkpoint, names, None, set(self.layers))
        self.export = export = Export(
            unquantized_twin(model), model.state_dict(), layers, frozen_recipes(model)[0], portable
        )
        self.in_fp8 = {name for forms in export.in_fp8.values() for name in forms}
        self.is_untied = any(set() < group & self.in_fp8 < group for group in ties)
        self.report = dataclasses.replace(
            report,
            converted=[path for path in report.converted if path in export.in_fp8],
            left=report.left | export.in_floats,
            notes=(export.advice("--no-portable"),) if export.in_floats else (),
        )
        self.owners = {entry.key: name for name, each in self.contents.weights.items() for entry in each.entries}
        self.twins = self._twins(ties)
        self._check(model, ties)

    def _twins(self, ties: list[set[str]]) -> dict[str, list[str]]:
        """By key, the tied weights that the source leaves out, and that no reader could tie to it in FP8."""
        keys = self.contents.plain | {name: key for key, name in self.owners.items()}
        twins: dict[str, list[str]] = defaultdict(list)
        for group in ties:
            if group & self.in_fp8 and (stored := group & keys.keys()):
                twins[keys[min(stored)]] += sorted(group - stored)
        return twins

    def _check(self, model: Any, ties: list[set[str]]) -> None:
        contents = self.contents
        present = contents.present.union(*(group for group in ties if group & contents.present))
        for name, _ in model.named_parameters():
            if name not in present and not any(
                re.search(each, name) for each in model._keys_to_ignore_on_load_missing or ()
            ):
                raise ValueError(f"the checkpoint lacks {name}")
        for name in sorted(self.in_fp8 - contents.weights.keys() - set().union(*self.twins.values())):
            raise ValueError(f"the checkpoint does not have {name} as a tensor of its own: pass --skip for its layer")
        for name in contents.weights:
            contents.check_weight(name, self.layers[name], in_fp8=False)
        contents.check_plain_shapes()

    def settings(self, source: dict[str, Any]) -> dict[str, Any]:
        """The source's config.json, for the new checkpoint."""
        quantization = dict(self.export.config)
        # Engines build some modules that transformers does not, such as a prediction layer.
        names, tensors = self.contents.names, self.checkpoint.tensors
        matrices = (key for key in tensors if key.endswith(".weight") and tensors[key].ndim == 2)
        strangers = [key for key in matrices if key not in self.owners and names.target(key).name not in names.tensors]
        listed = "ignore" if "ignore" in quantization else "modules_to_not_convert"
        quantization[listed] = [*quantization[listed], *(key.removesuffix(".weight") for key in strangers)]
        if stay := [name for name in self.layers if name not in self.in_fp8]:
            quantization[CAST_ON_LOAD] = stay
        settings: dict[str, Any] = source | {
            self.export.config_key: quantization,
            "dtype": str(self.dtype).removeprefix("torch."),
        }
        if self.is_untied:
            for each in (settings, settings.get("text_config") or {}):
                each["tie_word_embeddings"] = False
        return settings

    def tensors_from(self, key: str) -> Tensors:
        name, export = self.owners.get(key, ""), self.export
        if name in self.in_fp8 and self.checkpoint.tensors[key].ndim == 3:  # in the layout that readers want
            return export.weight_in_fp8(name, *self.contents.read(name, self.layers[name], CPU, self.dtype))
        tensor = self.checkpoint.read(key)
        if name in self.in_fp8:
            tensors = export.piece_in_fp8(key, *self._cast(name, tensor))
        else:
            is_pickled = self.checkpoint.homes[key].suffix != ".safetensors"  # so it may be a view of another
            tensors = {key: own_copy(tensor) if is_pickled else tensor}
        for twin in self.twins.get(key, ()):
            if twin in self.in_fp8:
                tensors |= export.weight_in_fp8(twin, *self._cast(twin, tensor))
            else:
                tensors[twin] = own_copy(tensor)
        return tensors

    def _cast(self, name: str, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A dense layer's weight, or one of an expert's."""
        layout: Layout = self.layers[name]._layout(name.rpartition(".")[2])
        check_scaled(name, matrix)
        return layout._replace(padding=None).quantize(matrix.to(self.dtype))
