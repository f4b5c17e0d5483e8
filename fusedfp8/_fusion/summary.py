"""What the pass did with a GEMM, in words."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from .._calls.call import LinearCall
from .._torch_ops import schemas

SUMMARY = "fusedfp8_summary"  # in the `meta` of each GEMM that the pass has seen
STEP_SUMMARIES = "fusedfp8_step_summaries"  # and of each chain


@dataclass
class Summary:
    fused: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # what was not, and why


def summarized(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> list[tuple[Summary, LinearCall]]:
    """The GEMM that the node is, or a chain's steps. Nothing if the pass has not seen it."""
    if SUMMARY not in node.meta and STEP_SUMMARIES not in node.meta:
        return []
    arguments: Any = fx.map_arg(node.args, value_of)
    if SUMMARY in node.meta:
        return [(node.meta[SUMMARY], schemas.gemm_call(*arguments))]
    return list(zip(node.meta[STEP_SUMMARIES], schemas.chain_steps(*arguments)))
