"""What tells one layer's calls from another's: all that the checks and the kernels' source depend on.

The token count, the strides and the addresses are left out. So calls with one signature pass the same checks and
share a launcher, and a new token count repeats neither.
"""

import functools
from collections.abc import Hashable

from torch import Tensor

from .._formats.recipe import DEFAULT
from .._ops.contract import Kind
from .._ops.keys import find_op
from . import settings
from .call import Gradient, LinearCall
from .checks import MAX_ROWS
from .moe_call import MoECall


def signature_of(call: LinearCall) -> Hashable:
    x, x_scale, weights, chain, out_dtype, recipe, targets, accumulates, groups, training, may_cast_apart = call
    shape, elements = x.shape, x.numel()
    parts = [
        settings.current,
        chain.text,
        out_dtype,
        recipe is DEFAULT or recipe,  # a dataclass is slow to hash
        training,
        accumulates,
        may_cast_apart,
        x.dtype,
        x.device,
    ]
    if training.gradient is Gradient.WEIGHT:  # its tokens lie along K, and its tensors come from a call that passed
        return *parts, shape[0], call.weight.shape[0], elements > 0
    if training.gradient:
        parts.append(call.transposes_weights)

    parts.append(shape[-1] if shape and 0 < elements <= MAX_ROWS * shape[-1] else shape)
    for weight in weights:
        for tensor in weight:
            parts.append(None if tensor is None else (tensor.shape, tensor.dtype, tensor.device))
    if x_scale is not None:
        parts += "x_scale", _with_rows(x_scale, shape[:-1])
    if chain.tensors:
        for tensor, has_rows in zip(chain.tensors, _tensors_with_rows(chain.text)):
            parts.append(_with_rows(tensor, shape[:-1]) if has_rows else (tensor.shape, tensor.dtype, tensor.device))
    for target in targets:
        parts += "target", _with_rows(target, call.row_shape)
    if groups:
        bounds, sources = groups.bounds, groups.sources
        parts += len(shape), groups.masked and shape[:1], groups.tail_is_read, bounds.shape, bounds.dtype, bounds.device
        parts.append(None if sources is None else (sources.ndim, sources.dtype, sources.device))
    return tuple(parts)


def moe_signature(call: MoECall) -> Hashable:
    x, ids, weights, recipe = call.x, call.ids, call.weights, call.recipe
    shape, choices = x.shape, ids.shape
    fits = choices == weights.shape and len(shape) == len(choices) > 0 and shape[:-1] == choices[:-1]
    parts = [settings.current, call.activation.text, call.out_dtype, recipe is DEFAULT or recipe]
    parts.append(shape[-1] if fits and 0 < ids.numel() <= MAX_ROWS else None)
    parts += x.dtype, x.device, ids.dtype, ids.device, weights.dtype, weights.device
    parts.append(None if call.x_scale is None else _with_rows(call.x_scale, shape[:-1]))
    for tensor in (*call[1:5], call.down_bias, *call.activation.tensors):
        parts.append(None if tensor is None else (tensor.shape, tensor.dtype, tensor.device))
    return tuple(parts)


def _with_rows(tensor: Tensor, rows: tuple[int, ...]) -> Hashable:
    shape = tensor.shape
    return shape[: len(rows)] == rows, shape[len(rows) :], tensor.dtype, tensor.device


@functools.cache
def _tensors_with_rows(text: str) -> list[bool]:
    """For each of a chain's tensors, whether it has a row for each token."""
    entries = (entry.split(":") for entry in text.split())
    operands = (each for key, forms in entries for each in zip(find_op(key).parameters, forms))
    return [parameter.kind in (Kind.PerRow, Kind.PerElement) for parameter, form in operands if form == "t"]
