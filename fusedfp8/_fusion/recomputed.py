"""Under activation checkpointing, a region's last layer runs again only for its transposed copy. That needs no GEMM."""

from typing import Any

import torch
from torch import fx
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern

from .._calls.call import LinearCall
from .._formats.recipe import key_of
from .._torch_ops import library
from .gemm import adding_like, call_of, read_gemm
from .nodes import Builder
from .summary import SUMMARY


def is_only_for_its_copy(node: fx.Node) -> bool:
    call = SUMMARY in node.meta and call_of(node)
    if not (call and call.training.copies_transposed and len(call.weights) == 1):
        return False
    return bool(node.users) and all(user.args[1] != 0 for user in node.users)


@register_graph_pattern(
    CallFunctionVarArgs(library.gemm), lambda match: is_only_for_its_copy(match.nodes[0]), pass_dict=pass_patterns[1]
)
def _on_gemm(match: Match, *args: object, **kwargs: object) -> None:
    keep_only_the_copy(match.nodes[0])


def keep_only_the_copy(node: fx.Node) -> None:
    builder = Builder(node.graph)
    with node.meta["val"][0].fake_mode, torch.no_grad():
        gemm = read_gemm(node, builder)
        if not builder.knows_shape_of(gemm.product):
            return
        with adding_like(node):
            copy = builder.trace(_cast_columns, gemm.call)
    for old, new in zip(gemm.transposed_copy, copy):
        old.replace_all_uses_with(new)
    gemm.erase()


def _cast_columns(call: LinearCall) -> Any:
    x = call.x.reshape(-1, call.x.shape[-1])
    return library.cast_columns(x, None, *call.chain.only("prologue"), key_of(call.recipe))
