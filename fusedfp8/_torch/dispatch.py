"""Sends a call to the kernels or to the reference, and remembers the decision."""

import functools
import threading
import warnings
from collections.abc import Hashable, Sequence

import torch

from .._base import settings
from .._base.call import LinearCall, MoECall, Result, Runner
from .._base.recipe import DEFAULT, Recipe
from .._kernels import linear as kernel_linear
from .._kernels import quantize as kernel_cast
from .._kernels import routing as kernel_routing
from .._kernels.addressing import may_overlap
from .._reference import cast as reference_cast
from .._reference import linear as reference_linear
from .._reference import routing as reference_routing
from .checks import check_linear, check_moe, check_quantize, check_quantize_weight

HOPPER = (9, 0)
MAX_REMEMBERED = 4096


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.runners: dict[Hashable, Runner] = {}


_per_thread = _PerThread()


@functools.cache
def is_hopper(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if torch.version.cuda and torch.cuda.get_device_capability(device) == HOPPER:
        return True
    name = torch.cuda.get_device_name(device)
    warnings.warn(f"fusedfp8's kernels need a Hopper GPU; on {name} it runs its slow PyTorch reference", stacklevel=2)
    return False


def linear(call: LinearCall, tensors: Sequence[torch.Tensor | None] = ()) -> Result:
    """`tensors` are the call's, if the caller has listed them already."""
    # Calls with one key pass the same checks and need the same launch, so a warm call repeats neither.
    layouts = [
        t is None or (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in tensors or call.tensors()
    ]
    groups = call.groups and (call.groups.masked, call.groups.expected_rows, call.groups.tail_is_read)
    recipe = call.recipe is DEFAULT or call.recipe  # a dataclass is slow to hash
    key = (settings.current, call.chain.text, call.out_dtype, groups, recipe, call.training, *layouts)
    runners = _per_thread.runners
    runner = runners.get(key)
    if runner is None:
        check_linear(call)
        has_products = call.x.numel() > 0 and call.weight.numel() > 0
        runner = kernel_linear.prepare(call) if has_products and is_hopper(call.x.device) else reference_linear.linear
        if len(runners) >= MAX_REMEMBERED:
            del runners[next(iter(runners))]
        runners[key] = runner
    return runner(call)


def linear_into(call: LinearCall) -> Result:
    """For a call with a target."""
    target = call.target
    assert target is not None
    if call.training.gradient:
        # A compiled forward pass saves the gradient's buffer, which other passes add to. `.data` hides that change.
        return linear(call.with_target(target.data))
    # A kernel writes some tiles while it still reads for others. One of these tensors is the target itself.
    if sum(each is not None and may_overlap(each, target) for each in call.tensors()) > 1:
        check_linear(call)
        out, *rest = linear(call.with_target(target.clone()))
        return [target.copy_(out), *rest]
    result = linear(call)
    torch.autograd.graph.increment_version(target)  # a backward pass that saved the old values must fail
    return result


def moe(call: MoECall) -> torch.Tensor:
    check_moe(call)
    if not (call.x.numel() and call.ids.numel()):
        return call.x.new_zeros(call.x.shape, dtype=call.out_dtype)
    routing = kernel_routing if is_hopper(call.x.device) else reference_routing
    sorted_choices = routing.sort_by_expert(call.ids, len(call.gate_up))
    rows = call.expert_rows(sorted_choices, linear)
    return routing.combine(rows, sorted_choices.positions, call.weights)  # type: ignore[no-any-return]


def quantize(x: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    check_quantize(x)
    on_kernel = x.numel() and is_hopper(x.device)
    return kernel_cast.quantize(x, recipe) if on_kernel else reference_cast.quantize(x, recipe)


def quantize_weight(weight: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    check_quantize_weight(weight)
    on_kernel = weight.numel() and is_hopper(weight.device)
    return kernel_cast.quantize_weight(weight, recipe) if on_kernel else reference_cast.quantize_weight(weight, recipe)


def quantize_columns(x: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    on_kernel = x.numel() and is_hopper(x.device)
    return kernel_cast.quantize_columns(x, recipe) if on_kernel else reference_cast.quantize_columns(x, recipe)
