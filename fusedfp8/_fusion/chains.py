"""Finds chains: runs of GEMMs on frozen weights, each of which reads the product of the one before."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch import fx

from .._calls.call import LinearCall
from .._calls.chain_call import MAX_STEPS, Earlier, is_returned
from .._formats.blocks import FP8
from .._formats.recipe import has_plain_blocks
from .._ops.contract import Kind
from .._torch_ops import library, schemas
from . import nodes
from .gemm import Gemm, adding_like, call_of, read_gemm, with_row_shape
from .nodes import Builder, value
from .summary import STEP_SUMMARIES


def link_chains(gemms: Collection[fx.Node], builder: Builder) -> None:
    """Each chain becomes one node, in the place of its first GEMM."""
    free = {node for node in gemms if call_of(node).weight_scale is not None and has_plain_blocks(call_of(node).recipe)}
    while free:
        members = [read_gemm(min(free), builder)]
        free.remove(members[0].node)
        steps = [members[0].call]
        while len(members) < MAX_STEPS and (found := _next_step(members, free, builder)):
            members.append(found[0])
            steps.append(found[1])
            free.remove(found[0].node)
        if len(members) > 1:
            _write_chain(members, steps, builder)


def _next_step(members: Sequence[Gemm], free: set[fx.Node], builder: Builder) -> tuple[Gemm, LinearCall] | None:
    last = members[-1]
    readers = list(dict.fromkeys(nodes.readers(last.product, nodes.keeps_rows)))
    if len(last.outputs.products) > 1 or (last.call.out_dtype == FP8 and len(readers) > 1):
        return None
    for node in sorted(free.intersection(readers)):
        step = _as_step(call_of(node), members)
        if step and _make_ready(step, members[0].node):
            return read_gemm(node, builder), step
    return None


def _as_step(call: Any, members: Sequence[Gemm]) -> LinearCall | None:
    products = {each.product: Earlier(index) for index, each in enumerate(members)}

    def earlier(node: Any) -> Any:
        return products.get(nodes.original(node, nodes.keeps_rows), node)

    if earlier(call.x) != Earlier(len(members) - 1):
        return None
    if any(each.kind is Kind.PerBatch for op, _ in call.chain.steps() for each in op.parameters):
        return None  # its samples need not be those of the chain's x
    chain = call.chain.with_tensors(lambda kind, node: earlier(node) if kind is Kind.PerElement else node)
    # A prologue runs in the epilogue of the step before, while that step's product is still being written.
    if any(isinstance(each, Earlier) for each in chain.only("prologue").tensors):
        return None
    return call._replace(x=earlier(call.x), x_scale=None, chain=chain)  # type: ignore[no-any-return]


def _make_ready(step: LinearCall, start: fx.Node) -> bool:
    """Moves all that the step is given ahead of the chain. So none of it may come from the chain, or be random."""
    given: list[Any] = [each for each in step.inputs() if isinstance(each, fx.Node)]
    return not any(map(nodes.is_random, nodes.needed_after(given, start))) and nodes.hoist(given, start)


def _write_chain(members: Sequence[Gemm], steps: Sequence[LinearCall], builder: Builder) -> None:
    row_shape = value(members[0].product).shape[:-1]
    returned = [each for index, each in enumerate(members) if is_returned(steps, index)]
    results = [each for gemm in returned for each in (*gemm.outputs.products, gemm.outputs.scale) if each]
    with adding_like(members[0].node):
        later = [step._replace(chain=with_row_shape(step.chain, row_shape, builder)) for step in steps[1:]]
        chain = builder.call(library.gemm_chain, *schemas.chain_arguments([steps[0], *later]))
        for index, result in enumerate(results):
            new = builder.call(operator.getitem, chain, index)
            result.replace_all_uses_with(builder.reshape(new, value(result).shape))
    chain.meta[STEP_SUMMARIES] = [each.summary for each in members]
    for gemm in reversed(members):
        gemm.erase()
