"""Which layers ask for the graph pass."""

from collections.abc import Callable, Iterable

from torch import nn

from .freezable import Freezable

# Each is given the model. `_integrations` adds what a library's models need in order to fuse.
AFTER_CONVERT: list[Callable[[nn.Module], None]] = []


def fused_layers(model: nn.Module) -> dict[str, Freezable]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, Freezable) and getattr(each, "_fuses", False)}


def set_fusion(layers: Iterable[Freezable], fuse: bool) -> None:
    for layer in layers:
        if hasattr(layer, "_fuses"):
            layer._fuses = fuse  # type: ignore[assignment]
