"""Runs a model as torch.compile would fuse it, but interprets the graphs, which takes a fraction of the time."""

import contextvars
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._higher_order_ops import auto_functionalize
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes import post_grad
from torch.utils._python_dispatch import _disable_current_modes

from .._calls.call import LinearCall
from .graph_pass import fuse
from .marker import MARKER
from .recomputed import is_only_for_its_copy, keep_only_the_copy
from .summary import Summary, summarized
from .training_pass import fuse_step

# It is told of each GEMM that the pass has seen, as it runs, with its call. It is told of a chain's all at once.
Listener = Callable[[list[tuple[Summary, LinearCall]]], None]
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)
# Ops that write come wrapped, which hides them from the caller's modes. Inductor's unwrapping skips meta tensors.
_UNWRAPPED: dict[Any, Callable[..., Any]] = {
    auto_functionalize.auto_functionalized: auto_functionalize.auto_functionalized_dense,
    auto_functionalize.auto_functionalized_v2: auto_functionalize.auto_functionalized_v2_dense,
}


class _Interpreter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if (listener := _listener.get()) and (gemms := summarized(node, self.env.__getitem__)):
            listener(gemms)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _UNWRAPPED.get(target, target)(*args, **kwargs)


def _fuse_only(module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """What Inductor does to a graph ahead of the pass, and the pass."""
    inner = [each.graph for each in module.modules() if each is not module and isinstance(each, fx.GraphModule)]
    if any(graph.find_nodes(op="call_function", target=MARKER) for graph in inner):
        raise NotImplementedError(
            "explain_fusion and precompile cannot follow fused layers into torch.cond, torch.while_loop or a nested "
            "compile region: give them the module inside"
        )
    post_grad.view_to_reshape(module)
    module.graph.eliminate_dead_code()
    if options.get("is_inference") and config.reorder_for_locality:
        post_grad.reorder_for_locality(module.graph)
    post_grad.remove_noop_ops(module.graph)
    post_grad.remove_assert_ops(module.graph)
    with _disable_current_modes():  # a backward graph gets here while the caller's modes watch for real calls
        fuse(module.graph)
        for node in [*filter(is_only_for_its_copy, module.graph.nodes)]:
            keep_only_the_copy(node)
    return make_boxed_func(lambda *args: _Interpreter(module).run(*args))


def fusing_backend(module: fx.GraphModule, example_inputs: list[torch.Tensor]) -> Any:
    on_meta = any(isinstance(each, torch.Tensor) and each.is_meta for each in example_inputs)
    with (
        # A cached graph would be Inductor's own, with no summaries.
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        # Constant folding replaces results on the meta device by empty tensors, and drops all that made them.
        config.patch(joint_graph_constant_folding=config.joint_graph_constant_folding and not on_meta),
        # Nor do Inductor's patterns match there, and one of those starts the pass for training.
        config.patch({"joint_custom_post_pass": fuse_step} if on_meta else {}),
    ):
        return compile_fx(module, example_inputs, inner_compile=_fuse_only)  # type: ignore[arg-type]


def _call(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def run_fused(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    listener: Listener | None = None,
    dynamic: bool = False,
) -> Any:
    # Dynamo limits the graphs for each code object. With one of its own, this run uses up none of the user's.
    call = types.FunctionType(_call.__code__.replace(), globals())
    token = _listener.set(listener)
    try:
        return torch.compile(call, backend=fusing_backend, dynamic=dynamic)(model, args, kwargs)
    finally:
        _listener.reset(token)
