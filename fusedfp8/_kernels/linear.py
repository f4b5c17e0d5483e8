"""From a checked call to its launch."""

import functools

import torch

from .._base import settings
from .._base.call import LinearCall, Result, Runner
from .._base.contract import Kind
from .addressing import addressable, as_matrix, matrix_strides
from .choice import choose
from .gemm import Gemm
from .plan import make_plan
from .problem import Problem


@functools.cache
def sm_count(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def prepare(call: LinearCall) -> Runner:
    """A function that runs this call, and any other whose tensors are laid out alike."""
    ready = with_addressable_tensors(call)
    problem, m = Problem.of(ready), call.rows
    limit, batch_invariant = settings.current
    card = sm_count(call.x.get_device())
    sms = min(card, limit or card)
    expected = call.groups.expected_rows * problem.experts if call.groups else 0
    tiling = choose(problem, min(m, expected or m), sms, batch_invariant=batch_invariant)
    gemm = Gemm(ready, problem, make_plan(problem, m, tiling, limited=sms < card))
    if all(ours is theirs for ours, theirs in zip(ready.tensors(), call.tensors())):
        return gemm

    def run_on_copies(call: LinearCall) -> Result:
        result = gemm(with_addressable_tensors(call))
        into = call.target
        return result if into is None or into is result[0] else [into.copy_(result[0])]

    return run_on_copies


def with_addressable_tensors(call: LinearCall) -> LinearCall:
    groups = call.groups and call.groups._replace(
        bounds=call.groups.bounds.contiguous(), out=None if call.groups.out is None else addressable(call.groups.out)
    )
    return call._replace(
        x=addressable(call.x),
        x_scale=None if call.x_scale is None else as_matrix(call.x_scale),
        weight=addressable(call.weight),
        weight_scale=None if call.weight_scale is None else as_matrix(call.weight_scale),
        chain=call.chain.with_tensors(_addressable_operand),
        accumulate_into=None if call.accumulate_into is None else addressable(call.accumulate_into),
        groups=groups,
    )


def _addressable_operand(kind: Kind, value: torch.Tensor) -> torch.Tensor:
    if kind is Kind.PerRow:
        return value if matrix_strides(value.unsqueeze(-1)) else value.contiguous()
    return value if kind is Kind.Scalar else addressable(value)
