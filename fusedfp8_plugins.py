"""The entry points that vLLM and SGLang call in each of their processes, whether or not fusedfp8 is asked for.

This module is outside the package, because importing that loads torch and CUDA's bindings. It only makes the name
known. The rest is imported when an engine is given `--quantization fusedfp8`.
"""

import functools
import importlib
import logging
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any

NAME = "fusedfp8"
TESTED = {"vllm": (0, 36), "sglang": (1, 0)}


def config_module(engine: str) -> Any:
    _check_version(engine, metadata.version(engine))
    return importlib.import_module(f"fusedfp8._integrations.{engine}.config")


@functools.cache
def _check_version(engine: str, version: str) -> None:
    """Both engines change their internals between minor versions, so a later one must still have our hooks."""
    found, tested = tuple(map(int, re.findall(r"\d+", version)[:2])), TESTED[engine]
    needs = f"--quantization {NAME} needs {engine} {tested[0]}.{tested[1]}"
    if found < tested:
        raise ValueError(f"{needs} or later, but {version} is installed")
    if found > tested:
        if changed := importlib.import_module("fusedfp8._integrations.serving.hooks").changed_hooks(engine):
            raise ValueError(f"{needs}: {version} is installed, and has changed {', '.join(changed)}")
        logging.getLogger(NAME).warning(
            "%s has not been tested with %s %s, whose hooks are unchanged", NAME, engine, version
        )


def register_vllm() -> None:
    try:
        _register_vllm()
    except Exception as error:  # vLLM would not start, even for those who never ask for fusedfp8
        logging.getLogger(NAME).warning("--quantization %s needs vllm %d.%d: %r", NAME, *TESTED["vllm"], error)


def _register_vllm() -> None:
    from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

    class OnRequest(QuantizationConfig):
        """It has no instances: each kind of checkpoint has a config of its own."""

        def __new__(cls) -> Any:
            return config_module("vllm").config_for(None)

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return config_module("vllm").config_for(config)

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(cls, config: Any, asked: str | None, *args: Any, **kwargs: Any) -> str | None:
            if asked != NAME:
                return None
            config_module("vllm").check_checkpoint(config, *args, **kwargs)
            return NAME

    register_quantization_config(NAME)(OnRequest)


def register_sglang() -> None:
    from sglang.srt.arg_groups.choices import add_quantization_method_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # SGLang's table of methods imports its CUDA kernels, so ours joins it only once a model asks for it.
    def verify_quantization(verify: Callable[[Any], None], model_config: Any) -> None:
        if model_config.quantization != NAME:
            return verify(model_config)
        config_module("sglang").verify_quantization(verify, model_config)

    add_quantization_method_choices([NAME])
    target = "sglang.srt.configs.model_config.ModelConfig._verify_quantization"
    HookRegistry.register(target, verify_quantization, HookType.AROUND)
