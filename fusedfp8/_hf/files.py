"""A checkpoint's config and tensors, from a folder or the hub."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file

from .scheme import Scheme, read_scheme

Source = str | os.PathLike[str]


class Blueprint(NamedTuple):
    model_class: Any
    config: Any  # without its quantization_config, so that transformers builds ordinary layers
    scheme: Scheme | None  # None for a float checkpoint

    def on_meta(self, dtype: torch.dtype) -> Any:
        with torch.device("meta"):
            return self.model_class._from_config(self.config, dtype=dtype)


def fetch(source: Source, patterns: list[str]) -> Path:
    if Path(source).is_dir():
        return Path(source)
    if not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"name_or_folder must be a folder or a hub name, and there is no folder {source}")
    return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns=["*/*"]))


def read_blueprint(source: Source) -> Blueprint:
    folder = fetch(source, ["config.json"])
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{source} has no config.json")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    schemes = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    name = (config.architectures or [""])[0]
    model_class = getattr(transformers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise ValueError(f"the config's architectures must name a model that transformers has, not {name!r}")
    return Blueprint(model_class, config, next((read_scheme(each) for each in schemes if each is not None), None))


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """They are mapped from the files, so they take no memory until they are read."""
    index, names = folder / "model.safetensors.index.json", {"model.safetensors"}
    if not (folder / "model.safetensors").is_file() and index.is_file():
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError) as error:
            raise ValueError(f"{index} must be JSON with a weight_map") from error
    tensors: dict[str, torch.Tensor] = {}
    for name in sorted(names):
        if Path(name).name != name:
            raise ValueError(f"{index} must name files in its own folder, not {name!r}")
        try:
            tensors |= load_file(folder / name)
        except SafetensorError as error:
            raise ValueError(f"{folder / name} is damaged: {error}") from error
    return tensors
