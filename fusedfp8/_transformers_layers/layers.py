"""Which of our classes takes the place of a transformers layer."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from .._modules.freezable import Freezable
from . import grouped, other_experts
from .conv1d import FusedFP8Conv1D
from .experts import ConvertedExperts, are_experts, holds_stacks, why_unsupported


def replacement(name: str, module: nn.Module) -> type[Freezable] | str | None:
    """The class; or the reason why this layer has none; or None if it is no such layer."""
    if isinstance(module, nn.Linear):
        return grouped.replacement(module)
    if isinstance(module, Conv1D):
        return FusedFP8Conv1D if type(module) is Conv1D else f"{type(module).__name__} is a subclass of Conv1D"
    if are_experts(module) and not why_unsupported(module):
        return ConvertedExperts
    if are_experts(module) or other_experts.is_llama_4_s(module):
        return other_experts.replacement(module)
    if holds_stacks(name, module):
        return f"{type(module).__name__} has a forward pass of its own"
    return None
