"""How a layer asks for fusion: under torch.compile, its output goes through an op that the graph pass takes out."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_SOURCES = [
    file
    for package in ("_lowering", "_base", "_torch", "_fusion")
    for file in sorted((Path(__file__).parents[1] / package).glob("*.py"))
]
# It is part of the graph, and so of the keys of Inductor's caches. Graphs with no fused layer keep their keys.
PASS_VERSION = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCES)).hexdigest()[:16]


@torch.library.custom_op("fusedfp8::fusable", mutates_args=())
def _fusable(product: torch.Tensor, version: str) -> torch.Tensor:
    return product.clone()  # an op cannot return its input. Only a backend other than Inductor gets here


@_fusable.register_fake
def _(product: torch.Tensor, version: str) -> torch.Tensor:
    # Importing the passes registers them. That imports Inductor too, which would slow `import fusedfp8` by seconds.
    with _disable_current_modes():
        from . import graph_pass, recomputed, training_pass  # noqa: F401
    return torch.empty_like(product)


_fusable.register_autograd(lambda ctx, gradient: (gradient, None))
MARKER = torch.ops.fusedfp8.fusable.default


def mark_for_fusion(product: Any) -> torch.Tensor:
    """For the result of a layer's `linear` call."""
    # Not `is_exporting()`, which torch 2.11's Dynamo always takes to be true.
    if not torch.compiler.is_dynamo_compiling() or torch.compiler._is_exporting_flag or hasattr(product, "device_mesh"):
        return product  # type: ignore[no-any-return]
    return MARKER(product, PASS_VERSION)  # type: ignore[no-any-return]
