"""Pickles name a class or a function by its module. These are the names that formats 1 and 2 wrote and that moved."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from torch import nn

# From an old module, to where each of its names is now.
MOVED = {
    "_base.contract": {"BoundOp": "_ops.contract", "Kind": "_ops.contract", "find_op": "_ops.keys"},
    "_hf.conv1d": {"FusedFP8Conv1D": "_transformers_layers.conv1d"},
    "_hf.experts": {"ConvertedExperts": "_transformers_layers.experts"},
    "_hf.other_experts": dict.fromkeys(
        ["OtherExperts", "UngatedExperts", "EveryTokenExperts"], "_transformers_layers.other_experts"
    ),
    "_hf.scheme": {"Scheme": "_checkpoints.formats"},
    "_models.compare": dict.fromkeys(["Change", "Comparison"], "_convert.compare"),
    "_models.quantizer": {"FusedFP8Quantizer": "_integrations.transformers.quantizer"},
    "_models.report": {"Report": "_convert.report"},
    "_modules.fused_mlp": {"new_fused_mlp": "_stored.pickles"},
    "_modules.layout": dict.fromkeys(["Layout", "Padding"], "_frozen.layout"),
    "_modules.precompile": {"Precompiled": "_precompile.precompile"},
    "_modules.transparent": dict.fromkeys(["Window", "restore"], "_frozen.transparent"),
}


def new_fused_mlp(cls: type[nn.Module]) -> nn.Module:
    """Format 2 gave a model's MLP a class of our own. It gets the class that it had before it was converted."""
    return object.__new__(cls)


def _find(homes: dict[str, str], name: str) -> Any:
    """Only on demand, as some of the modules need transformers."""
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"fusedfp8.{homes[name]}"), name)


def _add_stand_in(old: str) -> None:
    """pickle imports the module, and an import ends at once if the name is in `sys.modules`."""
    module = ModuleType(f"fusedfp8.{old}")
    vars(module)["__getattr__"] = functools.partial(_find, MOVED.get(old, {}))
    sys.modules[module.__name__] = module


for _old in ("_base", "_hf", "_models", *MOVED):  # first the folders that are gone
    _add_stand_in(_old)
