"""A checkpoint's config and tensors, from a folder or the hub."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype
from transformers.utils import (
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
)

from .._formats.blocks import FP8
from .._transformers_layers.experts import are_experts
from .._transformers_layers.fp4_experts import freeze_on_meta
from .formats import Scheme, read_scheme, with_experts
from .scheme import forget, stated

Source = str | os.PathLike[str]
Reader = Callable[[str], torch.Tensor]
DTYPES = {**str_to_torch_dtype, "F8_E8M0": torch.float8_e8m0fnu}
MODELOPT_FILE = "hf_quant_config.json"
COMPANIONS = ["*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "*.jinja", "*.py", "LICEN*", "NOTICE*"]
COMPANIONS += ["additional_chat_templates/*.jinja"]


class Blueprint(NamedTuple):
    model_class: Any
    config: Any  # without its quantization_config, so that transformers builds ordinary layers
    scheme: Scheme | None  # None for a float checkpoint

    def on_meta(self, dtype: torch.dtype) -> Any:
        """Experts that the checkpoint has in MXFP4 are frozen so."""
        with torch.device("meta"):
            model = self.model_class._from_config(self.config, dtype=dtype)
        if self.scheme and self.scheme.has_fp4_experts:
            for module in filter(are_experts, model.modules()):
                freeze_on_meta(module, self.scheme.recipe)
        return model


def locate(source: Source) -> str:
    """A folder with its `~` expanded, or a hub name."""
    if (folder := Path(source).expanduser()).is_dir():
        return str(folder)
    if not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"name_or_folder must be a folder or a hub name, and there is no folder {source}")
    return source


def read_blueprint(source: Source, **hub_options: Any) -> Blueprint:
    """The class comes from `architectures`, as a publisher may have a `model_type` of its own for it."""
    source = locate(source)
    if Path(source).is_dir() and not Path(source, hub_options.get("subfolder") or "", "config.json").is_file():
        raise FileNotFoundError(f"{source} has no config.json")
    settings, _ = transformers.PreTrainedConfig.get_config_dict(source, **hub_options)
    name = (settings.get("architectures") or [""])[0]
    model_class = getattr(transformers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise ValueError(f"the config's architectures must name a model that transformers has, not {name!r}")
    if settings.get("model_type") in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    else:
        config_class = getattr(transformers, name).config_class
        config = config_class.from_dict(settings | {"model_type": config_class.model_type})
    quantization = stated(config) or read_json(source, MODELOPT_FILE, **hub_options)
    forget(config)
    scheme = None if quantization is None else with_experts(read_scheme(quantization), settings)
    return Blueprint(model_class, config, scheme)


def fetch(source: Source, name: str, **hub_options: Any) -> Path | None:
    """One of a checkpoint's files, if it has it. Offline, that is if the cache does."""
    absent_is_fine = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    file = cached_file(source, name, **absent_is_fine, **hub_options)
    return Path(file) if file else None


def read_json(source: Source, name: str, **hub_options: Any) -> dict[str, Any] | None:
    if (file := fetch(source, name, **hub_options)) is None:
        return None
    try:
        return {**json.loads(file.read_bytes())}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} must hold a JSON object: {error}") from error


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, if readers would take the folder's checkpoint from shards."""
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    return files_in_index(index) if index.is_file() and not (folder / SAFE_WEIGHTS_NAME).is_file() else {}


def files_in_index(index: Path) -> dict[str, str]:
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{index} must be JSON with a weight_map") from error
    for name in files.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{index} must name files in its own folder, not {name!r}")
    return files


def weight_files(source: str) -> list[Path]:
    """Those that transformers would load. From the Hub, they are downloaded."""
    for single, index in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
        if file := fetch(source, single):
            return [file]
        if file := fetch(source, index):
            return [Path(cached_file(source, name)) for name in sorted(set(files_in_index(file).values()))]
    raise FileNotFoundError(f"{source} has no {SAFE_WEIGHTS_NAME}, {WEIGHTS_NAME} or index of shards")


def companion_files(source: str) -> dict[str, Path]:
    """The tokenizer, the processor, the generation settings and the licence, by their paths in the checkpoint."""
    folder = Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=COMPANIONS))
    files = {str(file.relative_to(folder)): file for each in COMPANIONS for file in folder.glob(each) if file.is_file()}
    return {name: file for name, file in files.items() if name != CONFIG_NAME and ".index." not in name}


class Checkpoint:
    """Reads a tensor at a time. The files are not mapped, since pages that were read would stay in memory."""

    def __init__(self, files: Iterable[Source]) -> None:
        self.files = [Path(file) for file in files]
        self.tensors: dict[str, torch.Tensor] = {}  # on the meta device
        self.homes: dict[str, Path] = {}  # the file that each is read from
        self._readers: dict[str, Reader] = {}
        found: set[tuple[str, str]] = set()
        for file in self.files:
            described, read = _open(file)
            for key, tensor in described.items():
                if key in self._readers and not _same_bytes(self.read(key), read(key)):
                    raise ValueError(f"{key} is in {file.name} and in another shard, with other values: one is stale")
                self._readers[key], self.tensors[key] = read, tensor
                self.homes[key] = file
                found.add((key, file.name))
        index = read_index(self.files[0].parent) if self.files else {}
        if set(index.values()) == {file.name for file in self.files}:
            for key, name in index.items():
                if key in self.tensors and (key, name) not in found:
                    raise ValueError(f"{key} is not in {name}, where the index has it: the copy elsewhere may be stale")

    def read(self, key: str) -> torch.Tensor:
        return self._readers[key](key)

    @property
    def has_fp8(self) -> bool:
        return any(tensor.dtype == FP8 for tensor in self.tensors.values())


def _open(file: Path) -> tuple[dict[str, torch.Tensor], Reader]:
    """Its tensors on the meta device, and how to read one."""
    if file.suffix != ".safetensors":
        tensors = load_state_dict(str(file))
        return {key: each.to("meta") for key, each in tensors.items()}, tensors.__getitem__
    try:
        opened = safe_open(file, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from error
    # To read a whole slice would take twice the tensor's memory.
    return {key: _on_meta(opened.get_slice(key)) for key in opened.keys()}, opened.get_tensor  # noqa: SIM118


def _on_meta(source: Any) -> torch.Tensor:
    return torch.empty(source.get_shape(), dtype=DTYPES.get(source.get_dtype(), torch.uint8), device="meta")


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))
