"""What `convert` did, for programs and for people."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from .._modules.freezable import Freezable

NAMES_SHOWN = 8  # for each reason, once the layers of a stack count as one


@dataclass(frozen=True)
class Report:
    converted: list[str]  # the layers that now run in FP8
    left: dict[str, str]  # the others, each with its reason
    other: dict[str, str] = field(default_factory=dict)  # the parameters of two or more dimensions that are no layer's
    sizes: dict[str, int] = field(default_factory=dict)  # the parameters under each of those names; shared ones once
    total: int = 0  # the model's parameters
    notes: list[str] = field(default_factory=list)  # how a loaded model differs from its publisher's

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
        groups = _by_reason(self.left | self.other)
        for reason, names in sorted(groups.items(), key=lambda group: -self._share_of(group[1])):
            lines.append(_line(f"{self._share_of(names):.1%}", names, reason))
        if (rest := 1 - self._share_of(self.sizes)) >= 0.0005 and self.total:
            lines.append(f"{rest:6.1%}  norms and other vectors")
        if not self.converted and any("min_features" in reason for reason in groups):
            lines.append("Pass min_features=0 to convert small layers too.")
        return "\n".join(lines + self.notes)


def _by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    return groups


def _line(share: str, names: list[str], reason: str) -> str:
    return f"{share:>6}  {abbreviate(names)}: {reason}"


def abbreviate(names: list[str]) -> str:
    """Names that differ only in their numbers become one, with a count."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    words = [each[0] if len(each) == 1 else f"{pattern} ({len(each)})" for pattern, each in alike.items()]
    unshown = sum(map(len, list(alike.values())[NAMES_SHOWN:]))
    return ", ".join(words[:NAMES_SHOWN]) + (f" and {unshown} more" if unshown else "")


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
