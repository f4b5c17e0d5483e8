"""Runs our graph pass in vLLM's pass manager, after vLLM's own fusions and before it lowers its IR ops."""

import functools
import inspect
import operator
import sys
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.logger import init_logger

from ..._fusion import nodes
from ..._fusion.graph_pass import fuse
from ..._fusion.marker import MARKER, PASS_VERSION
from ..._fusion.summary import summarized
from ..._torch_ops import library
from ..serving.kernels import compile_call_ahead

KEY = "post_grad_custom_post_pass"
NORM, ADD_AND_NORM = ir.ops.rms_norm.torch_op, ir.ops.fused_add_rms_norm.torch_op
logger = init_logger("vllm.fusedfp8")


def add_fusion_pass(compilation_config: Any) -> None:
    settings = compilation_config.inductor_compile_config
    if not isinstance(settings.get(KEY), FusionPass):
        settings[KEY] = FusionPass(settings.get(KEY))


class FusionPass(InductorPass):
    """An all-reduce is an op that the pass cannot take, so nothing is fused across one."""

    def __init__(self, users_pass: Any) -> None:
        self.users_pass = users_pass  # vLLM has room for one

    def uuid(self) -> str:
        users = "" if self.users_pass is None else str(self.users_pass.uuid())
        return str(self.hash_source(inspect.getsource(sys.modules[__name__]), PASS_VERSION, users))

    def __call__(self, graph: fx.Graph) -> None:
        if self.users_pass is not None:
            self.users_pass(graph)
        if gemms := graph.find_nodes(op="call_function", target=library.gemm):
            with nodes.value(gemms[0])[0].fake_mode, torch.no_grad():  # type: ignore[attr-defined]
                self._fuse(graph, gemms)

    def _fuse(self, graph: fx.Graph, gemms: list[fx.Node]) -> None:
        for norm in [node for node in graph.nodes if node.target in (NORM, ADD_AND_NORM)]:
            _spell_out(norm)
        builder = nodes.Builder(graph)
        for product in [user for gemm in gemms for user in gemm.users]:
            with graph.inserting_after(product):
                marker = builder.call(MARKER, product, PASS_VERSION)
            product.replace_all_uses_with(marker, functools.partial(operator.is_not, marker))
        fuse(graph, adds_row_passes=False)  # `model_kernels` could not list theirs from a config
        for node in graph.nodes:
            if node.target in (*library.GEMMS, library.gemm_chain):
                compile_call_ahead(node.target, fx.map_arg(node.args, nodes.value))
            gemms_in_it = summarized(node, nodes.value)
            shapes = ["x".join(map(str, call.weight.shape)) for _, call in gemms_in_it]
            for shape, (summary, _) in zip(shapes, gemms_in_it):
                if summary.fused:
                    logger.info_once(f"fusedfp8 fuses with a {shape} weight: {', '.join(summary.fused)}")
            if len(shapes) > 1:
                logger.info_once(f"fusedfp8 chains the weights {', '.join(shapes)} for a few tokens")


def _spell_out(norm: fx.Node) -> None:
    """Writes a norm that only our layers read in ATen ops, which the pass knows. vLLM keeps the others."""
    if norm.target is NORM:
        tensors, results = norm.args[:2], {0: norm}
    else:
        tensors, results = norm.args[:3], {user.args[1]: user for user in norm.users}  # type: ignore[misc]
    epsilon, *variance_size = norm.args[len(tensors) :]
    readers = nodes.readers(results[0]) if 0 in results else []
    if not readers or any(each.target is not library.gemm for each in readers) or any(variance_size):
        return
    if not isinstance(epsilon, float) or not all(map(nodes.is_tensor, tensors)):
        return
    inputs: Any = tensors
    traced = make_fx(lambda *values: _add_and_norm(values, epsilon))(*(nodes.value(each).detach() for each in inputs))
    with norm.graph.inserting_before(norm):
        outputs: Any = norm.graph.graph_copy(traced.graph, dict(zip(traced.graph.find_nodes(op="placeholder"), inputs)))
    for index, result in results.items():
        result.replace_all_uses_with(outputs[index])
    nodes.erase_unread(results.values())


def _add_and_norm(tensors: tuple[torch.Tensor, ...], epsilon: float) -> list[torch.Tensor]:
    """The norm reads the rounded sum, as in transformers. So one GEMM can write the sum, and the next read it."""
    *terms, weight = tensors
    total = functools.reduce(operator.add, terms)
    cast = torch.ops.prims.convert_element_type.default
    x = cast(total, torch.float32)
    normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)
    return [cast(normed * cast(weight, torch.float32), total.dtype), total]
