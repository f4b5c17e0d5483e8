"""`explain_fusion`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._calls.call import LinearCall
from .._fusion.summary import Summary
from .experts import FusedFP8Experts
from .fuse import fused_layers


@dataclass(frozen=True)
class Launch:
    layers: list[str]  # whose products it computes
    fused: list[str]  # what else it does
    left: list[str]  # what it does not, each with its reason

    def __str__(self) -> str:
        fused = ": " + ", ".join(self.fused) if self.fused else ""
        return "\n".join([f"  {' + '.join(self.layers)}{fused}", *(f"    left {each}" for each in self.left)])


@dataclass(frozen=True)
class FusionReport:
    launches: list[Launch]  # in the order in which they ran
    outside: list[str]  # the layers that ran outside any compiled graph, or not at all
    chains: list[list[Launch]]  # runs of `launches` that become one for a few tokens, where that is faster
    experts: list[str]  # the expert layers. Each is one call, with its routing, activation and weighted sum

    def __str__(self) -> str:
        layers = sum(len(each.layers) for each in self.launches)
        outside = [f"Outside any compiled graph: {', '.join(self.outside)}."] if self.outside else []
        chains = [
            f"One launch for a few tokens: {', '.join(' + '.join(step.layers) for step in chain)}."
            for chain in self.chains
        ]
        experts = [f"Experts, each one call: {', '.join(self.experts)}."] if self.experts else []
        total = f"Layer calls: {layers}. Launches: {len(self.launches)}."
        return "\n".join([total, *map(str, self.launches), *chains, *experts, *outside])


def explain_fusion(model: nn.Module, /, *args: Any, **kwargs: Any) -> FusionReport:
    """Call a model once, and report what `torch.compile` fuses in that call, and why it leaves the rest.

    Gradients and autocast change what can be fused, so call this as you call the model: for inference, under
    `torch.no_grad()`. It generates no code but the GEMMs'.
    """
    from .._fusion.dry_run import run_fused  # Inductor takes seconds to import

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)
    layers = fused_layers(model)
    experts = [name for name, each in model.named_modules() if isinstance(each, FusedFP8Experts)]
    if not (layers or experts):
        raise ValueError("model has no layer that asks for fusion: call convert(model) first, without fuse=False")
    # A graph knows a weight only as one of its inputs.
    names: dict[tuple[object, int], list[str]] = defaultdict(list)
    for name, layer in layers.items():
        names[_place(layer._weight_parts("weight")[0])].append(name)
    runs, seen = [], set[str]()

    def described(summary: Summary, call: LinearCall) -> Launch:
        tensors = [each for each in call.inputs() if isinstance(each, torch.Tensor)]
        found = [names[_place(each)] for each in tensors if _place(each) in names]
        seen.update(name for tied in found for name in tied)
        return Launch([" = ".join(tied) for tied in found] or ["?"], [*summary.fused], [*summary.left])

    run_fused(model, args, kwargs, lambda gemms: runs.append([described(*each) for each in gemms]))
    launches, chains = [each for run in runs for each in run], [run for run in runs if len(run) > 1]
    return FusionReport(launches, [name for name in layers if name not in seen], chains, experts)


def _place(tensor: torch.Tensor) -> tuple[object, int]:
    return (tensor.untyped_storage(), int(tensor.storage_offset()))
