"""How a layer asks for fusion."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .marker import MARKER, PASS_VERSION, fusable


def mark_for_fusion(product: Any) -> torch.Tensor:
    """For the result of a layer's `linear` call."""
    # Not `is_exporting()`, which torch 2.11's Dynamo always takes to be true.
    if not torch.compiler.is_dynamo_compiling() or torch.compiler._is_exporting_flag or hasattr(product, "device_mesh"):
        return product  # type: ignore[no-any-return]
    return MARKER(product, PASS_VERSION)  # type: ignore[no-any-return]


@fusable.register_fake
def _when_traced(product: torch.Tensor, version: str) -> torch.Tensor:
    # Importing the passes registers them. That imports Inductor too, which would slow `import fusedfp8` by seconds.
    with _disable_current_modes():
        from . import graph_pass, recomputed, training_pass  # noqa: F401
    return torch.empty_like(product)
