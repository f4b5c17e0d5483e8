"""Launches the two ends of an expert layer."""

import torch

from .._base.blocks import ceil_div
from .._base.moe_call import Routing
from .._jit.driver import Grid, launch_once
from . import arguments
from .source import combine_source, sort_source

SORT_THREADS, COMBINE_THREADS = 1024, 128
# Each CTA of the sort reads every id, so more of them would only crowd L2.
MOST_SORT_CTAS = 32


def sort_grid(choices: int) -> Grid:
    return Grid((min(MOST_SORT_CTAS, ceil_div(choices, SORT_THREADS)), 1), SORT_THREADS)


def combine_grid(tokens: int, width: int) -> Grid:
    return Grid((tokens * ceil_div(width, 8 * COMBINE_THREADS), 1), COMBINE_THREADS)


def sort_by_expert(ids: torch.Tensor, experts: int) -> Routing:
    ids, choices = ids.contiguous(), ids.numel()
    routing = Routing(*(ids.new_empty(shape, dtype=torch.int32) for shape in (experts, choices, ids.shape)))
    addresses = (tensor.data_ptr() for tensor in routing)
    argument = arguments.Routing(arguments.Integers.of(ids), *addresses, choices, ids.shape[-1])
    ctas = sort_grid(choices).ctas[0]
    launch_once(sort_source(experts), ids.get_device(), [argument], ctas, SORT_THREADS)
    return routing


def combine(rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    weights, width, top_k = weights.contiguous(), rows.shape[-1], positions.shape[-1]
    out = rows.new_empty((*positions.shape[:-1], width))
    argument = arguments.Combination(*(tensor.data_ptr() for tensor in (rows, weights, positions, out)), top_k)
    ctas = combine_grid(positions.numel() // top_k, width).ctas[0]
    launch_once(combine_source(rows.dtype, weights.dtype, width), rows.get_device(), [argument], ctas, COMBINE_THREADS)
    return out
