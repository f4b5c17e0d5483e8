"""The public functions."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch

from .._autograd import differentiable
from .._autograd.cast_weights import with_cast_weights
from .._autograd.row_pass import differentiable_row_pass
from .._calls.call import INFERENCE, Backprop, Groups, LinearCall, Weight
from .._calls.checks import check_gradient_buffer, target_name
from .._calls.row_call import RowCall
from .._formats.blocks import FP8
from .._formats.fp4_tensor import FP4Tensor
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import DEFAULT, Recipe, check_recipe, key_of
from .._formats.regions import current_region
from .._ops.chain import BIAS_ALONE, NO_OPS, Chain, chain_of_steps, flatten
from .._ops.contract import INTERLEAVED, BoundOp
from .._ops.keys import find_op
from .._torch_ops import library
from ..epilogues import bias as add_bias
from . import shortcut

Ops = BoundOp | Sequence[BoundOp]
Operand = torch.Tensor | FP8Tensor
AnyWeight = Operand | FP4Tensor


def quantize(x: torch.Tensor, recipe: Recipe | None = None) -> FP8Tensor:
    """Cast activations `[..., K]` to FP8, by default with a scale for each 1x128 block. No gradient flows through."""
    require_tensor("x", x)
    recipe = recipe_for(recipe)
    data, scale = library.quantize(x.detach(), key_of(recipe))
    return FP8Tensor(data, scale, recipe)


def quantize_weight(w: torch.Tensor, recipe: Recipe | None = None) -> FP8Tensor:
    """Cast a weight `[N, K]`, or a stack `[E, N, K]`, to FP8, by default with a scale for each 128x128 block."""
    require_tensor("w", w)
    recipe = recipe_for(recipe)
    data, scale = library.quantize_weight(w.detach(), key_of(recipe))
    return FP8Tensor(data, scale, recipe)


def linear(
    x: torch.Tensor | FP8Tensor,
    weight: AnyWeight | Sequence[AnyWeight],
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    *,
    prologue: Ops = (),
    epilogue: Ops = (),
    recipe: Recipe | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate_into: torch.Tensor | None = None,
    weight_grad_into: torch.Tensor | None = None,
    out: torch.Tensor | Sequence[torch.Tensor] | None = None,
    recompute: bool = False,
) -> Any:
    """`epilogue(prologue(x) @ weight.T + bias)` in FP8, in one launch unless two are faster. It is differentiable.

    Args:
        x: `[..., K]` in BF16, FP16 or FP32, which the kernel casts; or an `FP8Tensor` from `quantize`.
        weight: `[N, K]` in a float dtype, which the kernel casts; an `FP8Tensor` from `quantize_weight`; or an
            `FP4Tensor`. A list of up to four, of one K and one dtype, shares the cast and the launch, and gives a
            tuple. With a gated epilogue the list is `[gate, up]`, and gives one tensor.
        bias: `[N]`; for a list of weights, a list with a bias or None for each.
        prologue: ops on `x`, applied in FP32 before its cast.
        epilogue: ops on the product, applied in FP32 after the bias.
        recipe: by default that of an `FP8Tensor` among the operands, the weight first; or else `Recipe()`.
        out_dtype: by default autocast's, else `x`'s, and BF16 for an `FP8Tensor`. `torch.float8_e4m3fn` gives an
            `FP8Tensor` that the next `linear` takes.
        accumulate_into: an FP32 tensor of the output's shape. The result is added to it, and it is returned.
        weight_grad_into: an FP32 tensor of the weight's shape. The backward pass adds the weight's gradient to it,
            and not to `weight.grad`.
        out: a float tensor of the output's shape to write into and return; or a list, with one for each output.
        recompute: the backward pass multiplies again for what the epilogue's derivative needs, rather than keep it.
    """
    if not isinstance(weight, (list, tuple)):
        ops = prologue, ops_after(weight, "epilogue", epilogue)
        arguments = *weight_parts("weight", weight), cast(Any, bias), *ops, out_dtype, accumulate_into, None
        return linear_of_parts(x, *arguments, recipe_for(recipe, weight, x), weight_grad_into, "x", out, recompute)
    targets = accumulate_into, weight_grad_into, out
    return _linear(x, weight, bias, prologue, epilogue, recipe, out_dtype, *targets, recompute=recompute)


def linear_in_model(
    x: Operand,
    weight: AnyWeight | Sequence[AnyWeight],
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    *,
    prologue: Ops = (),
    epilogue: Ops = (),
    recipe: Recipe | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`linear` for a fused model: the prologue and the cast get a launch of their own when that is faster."""
    return _linear(x, weight, bias, prologue, epilogue, recipe, out_dtype, may_cast_apart=True)


def _linear(
    x: Operand,
    weight: AnyWeight | Sequence[AnyWeight],
    bias: Any,
    prologue: Ops,
    epilogue: Ops,
    recipe: Recipe | None,
    out_dtype: torch.dtype | None,
    into: torch.Tensor | None = None,
    weight_grad_into: torch.Tensor | None = None,
    out: Any = None,
    may_cast_apart: bool = False,
    recompute: bool = False,
) -> Any:
    if not isinstance(weight, (list, tuple)):
        weights, epilogue = [Weight(*weight_parts("weight", weight))], ops_after(weight, "epilogue", epilogue)
        call = make_call(x, weights, chain_of(bias, prologue, epilogue), out_dtype, recipe_for(recipe, weight, x))
        call = with_targets(call, out_dtype, out, into)
        return run(call._replace(may_cast_apart=True) if may_cast_apart else call, x, weight_grad_into, recompute)[0]

    weights, lone_bias = _listed_weights(weight, bias, recipe), None
    if len(weights) == 1:
        weights, lone_bias = [weights[0]._replace(bias=None)], weights[0].bias
    elif weight_grad_into is not None:
        raise ValueError("weight_grad_into goes with a single weight, not with a list")
    call = make_call(x, weights, chain_of(lone_bias, prologue, epilogue), out_dtype, recipe_for(recipe, *weight, x))
    call = with_targets(call, out_dtype, out, into)._replace(may_cast_apart=may_cast_apart)
    results = run(call, x, weight_grad_into, recompute)
    return results[0] if any([entry.op.gated for entry in as_list("epilogue", epilogue)]) else tuple(results)


def _listed_weights(weights: Sequence[AnyWeight], biases: object, recipe: Recipe | None) -> list[Weight]:
    if not weights:
        raise ValueError("weight must list at least one weight")
    if biases is None:
        biases = [None] * len(weights)
    if not isinstance(biases, (list, tuple)) or len(biases) != len(weights):
        raise TypeError(f"bias must be None, or a list with a bias or None for each of the {len(weights)} weights")
    listed = []
    for index, (weight, bias) in enumerate(zip(weights, biases)):
        if bias is not None:
            require_tensor(f"bias[{index}]", bias)
        listed.append(Weight(*weight_parts(f"weight[{index}]", weight), bias))
        if isinstance(weight, FP4Tensor) and weight.interleaved:
            raise ValueError(f"weight[{index}] is interleaved, so it must be passed by itself, and not in a list")
        if (listed[-1].scale is None) != (listed[0].scale is None):
            raise TypeError(f"weight[{index}] must be like weight[0]: all are FP8Tensors or FP4Tensors, or none is")
        if (
            recipe is None
            and isinstance(weight, FP8Tensor)
            and key_of(weight.recipe) != key_of(recipe_for(None, *weights))
        ):
            raise ValueError(f"weight[{index}] must have weight[0]'s recipe, not {weight.recipe}")
    return listed


def linear_of_parts(
    tokens: Operand,
    weight: torch.Tensor,
    weight_scale: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    prologue: Ops = (),
    epilogue: Ops = (),
    out_dtype: torch.dtype | None = None,
    into: torch.Tensor | None = None,
    groups: Groups | None = None,
    recipe: Recipe = DEFAULT,
    weight_grad_into: torch.Tensor | None = None,
    name: str = "x",
    out: Any = None,
    recompute: bool = False,
) -> Operand:
    """`linear` for the modules, which hold a weight and its scale apart and should not pay to wrap them each time."""
    has_options = out_dtype is not None or into is not None or out is not None or weight_grad_into is not None
    if prologue == () and epilogue == () and groups is None and not has_options:
        result = shortcut.linear(tokens, weight, weight_scale, bias, recipe)
        if result is not None:
            return result
    chain = chain_of(bias, prologue, epilogue)
    call = make_call(tokens, [Weight(weight, weight_scale)], chain, out_dtype, recipe, groups, name)
    if out is not None or into is not None:
        call = with_targets(call, out_dtype, out, into)
    return run(call, tokens, weight_grad_into, recompute)[0]


def chain_of(bias: torch.Tensor | None, prologue: Ops, epilogue: Ops) -> Chain:
    if bias is not None and not isinstance(bias, torch.Tensor):
        raise TypeError(f"bias must be a tensor, not {type(bias).__name__}")
    if prologue == () and epilogue == ():
        return NO_OPS if bias is None else Chain(BIAS_ALONE, [bias], [])
    first = [] if bias is None else [BoundOp(add_bias, [bias])]
    return flatten(as_list("prologue", prologue), [*first, *as_list("epilogue", epilogue)])


def make_call(
    tokens: Operand,
    weights: Sequence[Weight],
    chain: Chain,
    out_dtype: torch.dtype | None,
    recipe: Recipe,
    groups: Groups | None = None,
    name: str = "x",
) -> LinearCall:
    x, x_scale = parts(name, tokens)
    if out_dtype is None:
        out_dtype = default_out_dtype(x)
    elif not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, not {type(out_dtype).__name__}")
    return LinearCall(x, x_scale, weights, chain, out_dtype, recipe, (), False, groups, INFERENCE, False)


def with_targets(call: LinearCall, out_dtype: torch.dtype | None, out: Any, into: torch.Tensor | None) -> LinearCall:
    """`out_dtype` is the one that the caller gave."""
    if into is not None:
        require_tensor("accumulate_into", into)
        if out is not None:
            raise ValueError("out and accumulate_into cannot both be given")
        if out_dtype not in (None, torch.float32):
            raise TypeError(f"out_dtype must be FP32 or None with accumulate_into, not {out_dtype}")
        return call._replace(out_dtype=into.dtype, targets=[into], accumulates=True)
    if out is None:
        return call
    targets = list(out) if isinstance(out, (list, tuple)) and len(out) > 0 else [out]
    for target in targets:
        require_tensor("out", target)
    if len(targets) > len(call.weights):
        raise ValueError(f"out must have a tensor for each output, not {len(targets)}")
    if out_dtype not in (None, targets[0].dtype):
        raise TypeError(f"out_dtype must be out's, {targets[0].dtype}, or None, not {out_dtype}")
    return call._replace(out_dtype=targets[0].dtype, targets=targets)


def run(call: LinearCall, tokens: Operand, weight_grad_into: torch.Tensor | None, recompute: bool) -> Sequence[Operand]:
    """The call's products, by whichever way its tensors need."""
    if weight_grad_into is not None:
        check_gradient_buffer(weight_grad_into, call.weight)
    if hasattr(call.weights[0].data, "device_mesh") or hasattr(call.x, "device_mesh"):
        return [_on_shards(call, weight_grad_into)]

    anchor = None if call.x_scale is None else cast(FP8Tensor, tokens)._anchor_for_use()
    if call.chain.needs_row_pass:
        call, anchor = _after_row_pass(call)
    masters: Sequence[torch.Tensor] = ()
    transposed_master = None
    if call.weights[0].scale is None:
        call, masters, transposed_master = with_cast_weights(call)
    if not (torch.is_grad_enabled() and needs_gradient([*call.inputs(), anchor, *call.targets, *masters])):
        outputs, out_anchor = library.linear(call), None
    elif call.targets:
        raise RuntimeError(f"{target_name(call)} has no gradient: detach the inputs, or use torch.no_grad()")
    else:
        backprop = Backprop(anchor, weight_grad_into, recompute, masters, transposed_master)
        outputs, out_anchor = differentiable.linear(call, backprop)
    if outputs.scale is None:
        return outputs.products
    out = FP8Tensor(outputs.products[0], outputs.scale, call.recipe)
    out._anchor = out_anchor
    if out_anchor is None and (region := current_region()) is not None and region.has_backward:
        out._region = region
    return [out]


def _after_row_pass(call: LinearCall) -> tuple[LinearCall, torch.Tensor | None]:
    """The GEMM on the FP8 that a row pass makes of x, and that FP8's anchor."""
    if call.x_scale is not None:
        raise ValueError("prologue runs before the cast, so x must be a float tensor, not an FP8Tensor")
    if call.groups is not None:
        raise ValueError("prologue cannot read sums along a row, as layer_norm does, in a call with experts")
    before, after = chain_of_steps(call.chain.steps("prologue")), chain_of_steps(call.chain.steps("epilogue"))
    rows, anchor = RowCall(call.x, before, call.recipe), None
    if needs_gradient([call.x, *rows.prologue.tensors]):
        values, scale, anchor = differentiable_row_pass(rows)
    else:
        values, scale = library.row_pass(rows)
    return call._replace(x=values, x_scale=scale, chain=after), anchor


def _on_shards(call: LinearCall, weight_grad_into: torch.Tensor | None) -> torch.Tensor:
    from . import sharded  # DTensor takes a while to import

    if not call.is_plain or call.targets or call.groups is not None or weight_grad_into is not None:
        raise ValueError("with DTensors, only x, weight, bias, recipe and a float out_dtype are supported")

    def run(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
        return cast(torch.Tensor, linear_of_parts(x, w, scale, bias, out_dtype=call.out_dtype, recipe=call.recipe))

    bias = call.chain.tensors[0] if call.chain.tensors else None
    return sharded.linear(run, call.x, call.weight, call.weight_scale, bias, call.recipe)


def recipe_for(recipe: Recipe | None, *operands: object) -> Recipe:
    check_recipe(recipe)
    if recipe is not None:
        return recipe
    for operand in operands:
        if isinstance(operand, FP8Tensor):
            return operand.recipe
    return DEFAULT


def needs_gradient(tensors: Iterable[torch.Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def default_out_dtype(x: torch.Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.bfloat16 if x.dtype == FP8 else x.dtype


def parts(name: str, value: object) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(value, torch.Tensor):
        return value, None
    if isinstance(value, FP8Tensor):
        return value.data, value.scale
    raise TypeError(f"{name} must be a tensor or an FP8Tensor, not {type(value).__name__}")


def weight_parts(name: str, weight: object) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(weight, FP4Tensor):
        return weight.data, weight.scale
    if not isinstance(weight, (torch.Tensor, FP8Tensor)):
        raise TypeError(f"{name} must be a tensor, an FP8Tensor or an FP4Tensor, not {type(weight).__name__}")
    return parts(name, weight)


def ops_after(weight: object, name: str, epilogue: Ops) -> Ops:
    """After an interleaved weight, a gated op gives way to its twin."""
    if not (isinstance(weight, FP4Tensor) and weight.interleaved):
        return epilogue
    ops = []
    for entry in as_list(name, epilogue):
        is_gate = isinstance(entry, BoundOp) and entry.op.gated and entry.op.stage == "epilogue"
        ops.append(BoundOp(find_op(entry.op.key + INTERLEAVED), entry.operands) if is_gate else entry)
    return ops


def as_list(name: str, ops: Ops) -> Sequence[BoundOp]:
    if isinstance(ops, (list, tuple)):
        return ops
    if isinstance(ops, BoundOp):
        return [ops]
    raise TypeError(f"{name} must be a list of ops, as in [silu()], not {type(ops).__name__}")


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
