"""What tells one layer's calls from another's: all that the checks and the kernels' source depend on.

The token count, the strides and the addresses are left out. So calls with one signature pass the same checks and
share a launcher, and a new token count repeats neither.
"""

import functools
from collections.abc import Hashable

from torch import Tensor

from .._formats.recipe import DEFAULT
from .._ops.chain import Chain
from .._ops.contract import Kind
from .._ops.keys import find_op
from . import settings
from .call import Gradient, LinearCall
from .checks import MAX_ROWS, has_row_for_each_sample
from .moe_call import MoECall
from .row_call import RowCall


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
        parts += _of_operands(chain, shape[:-1])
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


def row_signature(call: RowCall) -> Hashable:
    x, prologue, recipe, kept = call
    shape = x.shape
    width = shape[-1] if shape and 0 < x.numel() <= MAX_ROWS * shape[-1] else shape
    return (
        prologue.text,
        recipe is DEFAULT or recipe,
        *kept,
        x.dtype,
        x.device,
        width,
        *_of_operands(prologue, shape[:-1]),
    )


def _with_rows(tensor: Tensor, rows: tuple[int, ...]) -> Hashable:
    shape = tensor.shape
    return shape[: len(rows)] == rows, shape[len(rows) :], tensor.dtype, tensor.device


def _of_operands(chain: Chain, rows: tuple[int, ...]) -> list[Hashable]:
    parts: list[Hashable] = []
    for tensor, kind in zip(chain.tensors, _kinds_of_tensors(chain.text)):
        if kind is Kind.PerRow or kind is Kind.PerElement:
            parts.append(_with_rows(tensor, rows))
        elif kind is Kind.PerBatch:
            parts.append((has_row_for_each_sample(tensor, rows), tensor.shape[-1:], tensor.dtype, tensor.device))
        else:
            parts.append((tensor.shape, tensor.dtype, tensor.device))
    return parts


@functools.cache
def _kinds_of_tensors(text: str) -> list[Kind]:
    entries = (entry.split(":") for entry in text.split())
    operands = (each for key, forms in entries for each in zip(find_op(key).parameters, forms))
    return [parameter.kind for parameter, form in operands if form == "t"]
