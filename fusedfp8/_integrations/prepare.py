"""When other libraries are patched: never on import, and only once one of our layers exists.

Importing a library's module here applies its patches, so each is applied once.
"""

import contextlib
import functools
import sys

import torch
from torch import nn

from .._modules.freezable import ON_NEW_LAYER, Freezable


def _prepare_libraries() -> None:
    _prepare_once()
    if "transformers.modeling_utils" in sys.modules:
        with contextlib.suppress(ImportError):  # our modules also work in the models of an older transformers
            from .transformers import patches  # noqa: F401
    if "diffusers.models.modeling_utils" in sys.modules:
        from . import diffusers  # noqa: F401


@functools.cache
def _prepare_once() -> None:
    from . import peft  # noqa: F401

    if torch.distributed.is_available():
        from . import fsdp  # noqa: F401
    nn.modules.module.register_module_module_registration_hook(_when_placed)


def _when_placed(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """The layer may be older than the import of its model's library."""
    if isinstance(child, Freezable):
        _prepare_libraries()


ON_NEW_LAYER.append(_prepare_libraries)
