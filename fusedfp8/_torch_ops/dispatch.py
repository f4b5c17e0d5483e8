"""Sends a call to the kernels or to the reference."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch

from .._calls import settings
from .._calls.call import ColumnsCall, LinearCall
from .._calls.chain_call import following, one_by_one
from .._calls.checks import (
    check_linear,
    check_moe,
    check_quantize,
    check_quantize_weight,
    check_row_pass,
    check_writable,
    target_name,
)
from .._calls.moe_call import Kept, MoECall
from .._calls.outputs import Outputs
from .._calls.row_call import RowCall
from .._calls.signature import moe_signature, row_signature, signature_of
from .._formats.blocks import BLOCK
from .._formats.recipe import Recipe
from .._launch import columns, expert_gradient
from .._launch import quantize as kernel_cast
from .._launch.addressing import may_overlap, share_elements
from .._launch.chain import ChainLauncher
from .._launch.expert_layer import ExpertLayer
from .._launch.launcher import Launcher
from .._launch.row_pass import RowPass
from .._planning.chain import TILE_TOKENS
from .._reference import cast as reference_cast
from .._reference import decode as reference_decode
from .._reference import experts as reference_experts
from .._reference import linear as reference_linear

HOPPER = (9, 0)

# A launcher changes no state of its own, so threads share it, and an interrupt cannot leave it half set.
_launchers: dict[Hashable, Callable[[LinearCall], Outputs]] = {}
_chain_launchers: dict[tuple[Launcher, ...], ChainLauncher] = {}
_row_passes: dict[Hashable, RowPass] = {}
_expert_layers: dict[Hashable, ExpertLayer] = {}
_expert_gradients: dict[Hashable, expert_gradient.ExpertGradient] = {}


@functools.cache
def is_hopper(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if torch.version.cuda and torch.cuda.get_device_capability(device) == HOPPER:
        return True
    name = torch.cuda.get_device_name(device)
    warnings.warn(f"fusedfp8's kernels need a Hopper GPU; on {name} it runs its slow PyTorch reference", stacklevel=2)
    return False


def launcher_of(call: LinearCall) -> Callable[[LinearCall], Outputs]:
    """The call is checked, unless one with its signature has been."""
    signature = signature_of(call)
    launcher = _launchers.get(signature)
    if launcher is None:
        check_linear(call)
        if not (call.x.numel() and call.weight.numel() and is_hopper(call.x.device)):
            return reference_linear.linear
        launcher = _launchers[signature] = Launcher(call)
    return launcher


def linear(call: LinearCall) -> Outputs:
    return launcher_of(call)(call)


def chain(steps: Sequence[LinearCall]) -> list[Outputs]:
    if not 0 < steps[0].rows <= TILE_TOKENS[-1]:
        return one_by_one(steps, linear)
    launchers, calls, outputs = [], [], list[Outputs]()
    for step in steps:
        call = following(step, outputs)
        launcher = launcher_of(call)
        if not isinstance(launcher, Launcher):
            return one_by_one(steps, linear)
        launchers.append(launcher)
        calls.append(call)
        outputs.append(launcher.allocate(call, call.row_shape))
    key = tuple(launchers)
    (_chain_launchers.get(key) or _chain_launchers.setdefault(key, ChainLauncher(key)))(calls, outputs)
    return outputs


def row_pass(call: RowCall) -> list[torch.Tensor]:
    signature = row_signature(call)
    if signature not in _row_passes:
        check_row_pass(call)
        if not (call.x.numel() and is_hopper(call.x.device)):
            return reference_linear.row_pass(call)
        _row_passes[signature] = RowPass(call)
    return _row_passes[signature](call)


def linear_into(call: LinearCall) -> Outputs:
    """For a call with targets."""
    if call.training.gradient:
        # A compiled forward pass saves the gradient's buffer, which other passes add to. `.data` hides that change.
        return linear(call._replace(targets=[target.data for target in call.targets]))
    for target in call.targets:
        check_writable(target_name(call), target)
    if any(share_elements(*pair) for pair in itertools.combinations(call.targets, 2)):
        raise ValueError("out's tensors must not overlap each other")

    # A kernel writes some tiles while it still reads for others.
    inputs = [each for each in call.inputs() if each is not None]
    if any(may_overlap(each, target) for each in inputs for target in call.targets):
        check_linear(call)
        outputs = linear(call._replace(targets=[target.clone() for target in call.targets]))
        return outputs._replace(products=[target.copy_(each) for target, each in zip(call.targets, outputs.products)])
    outputs = linear(call)
    torch.autograd.graph.increment_version(call.targets)  # a backward pass that saved the old values must fail
    return outputs


def moe(call: MoECall) -> torch.Tensor:
    return _expert_layer(call, False)(call, None)


def moe_keeping(call: MoECall) -> tuple[torch.Tensor, Kept]:
    layer, kept = _expert_layer(call, True), call.empty_kept()
    return layer(call, kept), kept


def _expert_layer(call: MoECall, keeps_sums: bool) -> Callable[[MoECall, Kept | None], torch.Tensor]:
    signature = moe_signature(call), keeps_sums
    layer = _expert_layers.get(signature)
    if layer is None:
        check_moe(call)
        if not (call.ids.numel() and call.down.numel()):
            return functools.partial(reference_experts.moe, run=reference_linear.linear)
        if not is_hopper(call.x.device):
            return functools.partial(reference_experts.moe, run=linear)
        layer = _expert_layers[signature] = ExpertLayer(call, keeps_sums)
    return layer


def expert_weight_gradient(
    dy: torch.Tensor,
    dy_sources: torch.Tensor | None,
    x: torch.Tensor,
    x_sources: torch.Tensor | None,
    offsets: torch.Tensor,
    dtype: torch.dtype,
    recipe: Recipe,
) -> torch.Tensor:
    """Its tensors come from a call that passed."""
    if not (dy.numel() and x.numel() and is_hopper(dy.device)):
        return reference_experts.weight_gradient(dy, dy_sources, x, x_sources, offsets, dtype, recipe)
    problem, device = expert_gradient.problem_of(dy, x, len(offsets), dtype, recipe), dy.get_device()
    key = problem, device, settings.current
    if key not in _expert_gradients:
        _expert_gradients[key] = expert_gradient.ExpertGradient(problem, device)
    return _expert_gradients[key](dy, dy_sources, x, x_sources, offsets)


def quantize(x: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    check_quantize(x)
    on_kernel = x.numel() and is_hopper(x.device)
    return kernel_cast.quantize(x, recipe) if on_kernel else reference_cast.quantize(x, recipe)


def quantize_weight(weight: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    check_quantize_weight(weight)
    on_kernel = weight.numel() and is_hopper(weight.device)
    return kernel_cast.quantize_weight(weight, recipe) if on_kernel else reference_cast.quantize_weight(weight, recipe)


def decode_weight(data: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP4 as FP8 in 128x128 blocks. Its tensors come from a call that passed."""
    on_kernel = data.numel() and is_hopper(data.device)
    return kernel_cast.decode_weight(data, scale) if on_kernel else reference_decode.decode(data, scale, BLOCK)


def cast_columns(call: ColumnsCall) -> tuple[torch.Tensor, torch.Tensor]:
    """Its tensors come from a call that passed."""
    on_kernel = call.x.numel() and is_hopper(call.x.device)
    return columns.cast_columns(call) if on_kernel else reference_linear.cast_columns(call)


def weight_copies(weight: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, ...]:
    check_quantize_weight(weight)
    on_kernel = weight.numel() and is_hopper(weight.device)
    return kernel_cast.weight_copies(weight, recipe) if on_kernel else reference_cast.weight_copies(weight, recipe)


def checksums(weight: torch.Tensor) -> torch.Tensor:
    on_kernel = weight.numel() and is_hopper(weight.device)
    return kernel_cast.checksums(weight) if on_kernel else reference_cast.checksums(weight)
