"""Tells when code runs in an `autograd.Function`'s forward pass, as a region under reentrant checkpointing does.

Autograd follows only the tensors among such a region's arguments and results, and an `FP8Tensor` is none.
"""

import inspect
from typing import Any, NamedTuple

import torch


class Region(NamedTuple):
    number: int
    has_backward: bool  # some tensor among its arguments needs a gradient


def current_region() -> Region | None:
    """The outermost one. Unlike `torch.no_grad`, a region also turns off forward-mode gradients."""
    if torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    node: Any = None
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] != ("self",):
            node = next((each for each in frame.f_locals.values() if _is_node(each)), node)
        frame = frame.f_back
    return None if node is None else Region(node._sequence_nr(), bool(node.next_functions))


def _is_node(value: object) -> bool:
    return isinstance(value, torch.autograd.function.BackwardCFunction)
