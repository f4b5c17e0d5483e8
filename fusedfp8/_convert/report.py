"""What `convert` did, for programs and for people."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from .._modules.freezable import Freezable
from .._modules.naming import abbreviate, by_reason


@dataclass(frozen=True)
class Report:
    converted: list[str]  # the layers that now run in FP8
    left: dict[str, str]  # the others, each with its reason
    other: dict[str, str] = field(default_factory=dict)  # the parameters of two or more dimensions that are no layer's
    sizes: dict[str, int] = field(default_factory=dict)  # the parameters under each of those names; shared ones once
    total: int = 0  # the model's parameters
    notes: tuple[str, ...] = ()  # how a loaded model differs from its publisher's

    @property
    def share(self) -> float:
        """Of the model's parameters, those that are in converted layers."""
        return self._share_of(self.converted)

    def _share_of(self, names: Iterable[str]) -> float:
        return sum(self.sizes.get(name, 0) for name in names) / max(1, self.total)

    def __str__(self) -> str:
        lines = [
            f"Layers converted: {len(self.converted)}. Left: {len(self.left)}. "
            f"In FP8: {self.share:.1%} of {self.total:,} parameters."
        ]
        groups = by_reason(self.left | self.other)
        for reason, names in sorted(groups.items(), key=lambda group: -self._share_of(group[1])):
            lines.append(_line(f"{self._share_of(names):.1%}", names, reason))
        if (rest := 1 - self._share_of(self.sizes)) >= 0.0005 and self.total:
            lines.append(f"{rest:6.1%}  norms and other vectors")
        if not self.converted and any("min_features" in reason for reason in groups):
            lines.append("Pass min_features=0 to convert small layers too.")
        return "\n".join([*lines, *self.notes])


def _line(share: str, names: list[str], reason: str) -> str:
    return f"{share:>6}  {abbreviate(names)}: {reason}"


def report_on(model: nn.Module, converted: list[str], left: dict[str, str]) -> Report:
    sizes, other, layers = dict.fromkeys([*converted, *left], 0), {}, {*converted, *left}
    total = 0
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            continue
        path, _, leaf = name.rpartition(".")
        module, size = model.get_submodule(path), parameter.numel()
        if isinstance(module, Freezable) and leaf in module._weight_names and not hasattr(parameter, "device_mesh"):
            size = module._layout(leaf).float_shape(parameter.shape).numel()
        total += size
        if path in layers:
            sizes[path] += size
        elif parameter.ndim > 1:
            is_embedding = isinstance(module, nn.Embedding)
            sizes[name], other[name] = size, "an embedding" if is_embedding else f"part of a {type(module).__name__}"
    return Report(converted, left, other, sizes, total)
