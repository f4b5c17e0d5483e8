"""Keeps a model's checkpointed blocks in Dynamo's graph, where they can fuse. Uncompiled calls stay as they were."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._modules.fuse import fused_layers

CHECKPOINT = "_gradient_checkpointing_func"


def keep_traceable(model: nn.Module) -> None:
    """Of the modules that hold fused layers, and of no others. It may run any number of times."""
    for module in model.modules():
        if checkpoint := vars(module).get(CHECKPOINT):
            stock = checkpoint.args[0] if _is_partial_of(_checkpoint, checkpoint) else checkpoint
            setattr(module, CHECKPOINT, functools.partial(_checkpoint, stock) if fused_layers(module) else stock)
        if vars(module).get("_require_grads_hooks") and fused_layers(module):
            _wrap_embedding_hooks(module)


def _is_partial_of(function: Callable[..., Any], candidate: object) -> bool:
    return isinstance(candidate, functools.partial) and candidate.func is function


def _checkpoint(stock: Callable[..., Any], forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Dynamo compiles nothing of a block that changes Python state, as attention and the output recorders do.

    Here such a change happens once, as without checkpointing, and not again in the backward pass. Dynamo's flag for
    that would reach every model.
    """
    if torch.compiler.is_dynamo_compiling():
        # Not imported above: were this private name to go, the other patches would be dropped with this module.
        with_side_effects = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        forward = functools.partial(with_side_effects, forward)
    return stock(forward, *arguments, **options)


def _wrap_embedding_hooks(model: Any) -> None:
    for handle in model._require_grads_hooks:
        hooks = handle.hooks_dict_ref() or {}
        if (stock := hooks.get(handle.id)) and not _is_partial_of(_require_gradient, stock):
            anchor = torch.empty(0, device=model.device, requires_grad=True)
            hooks[handle.id] = functools.partial(_require_gradient, stock, anchor)


def _require_gradient(stock: Callable[..., Any], anchor: Tensor, module: nn.Module, inputs: Any, out: Tensor) -> Any:
    """The stock hook calls `requires_grad_()`, which breaks the graph if the embeddings are frozen.

    After that break, Dynamo cannot trace an output recorder, such as an MoE's auxiliary loss needs, nor its block.
    """
    if not torch.compiler.is_dynamo_compiling():
        return stock(module, inputs, out)
    return out if out.requires_grad or not torch.is_grad_enabled() else _NeedingGradient.apply(out, anchor)


class _NeedingGradient(torch.autograd.Function):
    """A copy that needs a gradient because the `anchor` does. The gradient ends here."""

    @staticmethod
    def forward(ctx: Any, embedded: Tensor, anchor: Tensor) -> Tensor:
        return embedded.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None
