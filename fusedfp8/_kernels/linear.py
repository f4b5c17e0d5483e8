"""From a checked call to its launch."""

import functools

import torch

from .._base import settings
from .._base.call import LinearCall, Result, Runner
from .._base.contract import Kind
from .addressing import addressable, as_matrix, matrix_strides, row_stride
from .choice import choose
from .gemm import Gemm
from .plan import make_plan
from .problem import Problem


@functools.cache
def sm_count(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def prepare(call: LinearCall) -> Runner:
    """A function that runs this call, and any other whose tensors are laid out alike."""
    problem, m = Problem.of(call), call.rows
    ready = _with_addressable_tensors(call, problem)
    assert problem.may_keep_columns or not call.training.keeps_columns
    limit, batch_invariant = settings.current
    card = sm_count(call.x.get_device())
    sms = min(card, limit or card)
    expected = call.groups.expected_rows * problem.experts if call.groups else 0
    tiling = choose(problem, min(m, expected or m), sms, batch_invariant=batch_invariant)
    plan = make_plan(problem, m, tiling, limited=sms < card, keeps_columns=call.training.keeps_columns)
    gemm = Gemm(ready, problem, plan)
    if all(ours is theirs for ours, theirs in zip(ready.tensors(), call.tensors())):
        return gemm

    def run_on_copies(call: LinearCall) -> Result:
        result = gemm(_with_addressable_tensors(call, problem))
        into = call.target
        return result if into is None or into is result[0] else [into.copy_(result[0]), *result[1:]]

    return run_on_copies


def _with_addressable_tensors(call: LinearCall, problem: Problem) -> LinearCall:
    if call.target is not None:
        call = call.with_target(addressable(call.target))
    return call._replace(
        x=_addressable_input(call.x, problem.transposes_tokens),
        x_scale=None if call.x_scale is None else as_matrix(call.x_scale),
        weight=_addressable_input(call.weight, problem.transposes_weight),
        weight_scale=None if call.weight_scale is None else as_matrix(call.weight_scale),
        chain=call.chain.with_tensors(_addressable_operand),
        groups=call.groups and call.groups._replace(bounds=call.groups.bounds.contiguous()),
    )


def _addressable_input(tensor: torch.Tensor, transposed: bool) -> torch.Tensor:
    if not transposed:
        return addressable(tensor)
    return tensor if row_stride(tensor.T) is not None else addressable(tensor.T).T


def _addressable_operand(kind: Kind, value: torch.Tensor) -> torch.Tensor:
    if kind is Kind.PerRow:
        return value if matrix_strides(value.unsqueeze(-1)) else value.contiguous()
    return value if kind is Kind.Scalar else addressable(value)
