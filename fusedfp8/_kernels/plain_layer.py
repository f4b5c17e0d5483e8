"""A launcher for what `nn.Linear` is asked, with the weight and the bias worked into its arguments already."""

import functools
from typing import Any

import torch

from .._base.call import LinearCall
from .._jit import driver
from .addressing import locate_rows, locate_scales
from .launch import Launch
from .launcher import NO_EXPERTS, NO_TRAINING, NO_WORKSPACE, PADDING, Launcher, one_struct, reserve
from .operands import REMEMBERED, Rows, op_operands, product_argument, tokens_argument, weight_argument


class PlainLayer:
    """It holds addresses and no tensor, so it serves only calls whose weight and bias lie where this one's do."""

    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        self.launcher, self.device = launcher, launcher.device
        self.out_dtype, self.out_device = call.out_dtype, call.x.device
        self.n, self.k = call.weight.shape
        copies: list[torch.Tensor] = []
        self.rows = locate_rows(call.weight, copies)
        self.scales = None if call.weight_scale is None else locate_scales(call.weight_scale, copies)
        bias = op_operands(launcher.operand_kinds, call.chain, copies)
        self.last_arguments = b"".join((NO_EXPERTS, NO_TRAINING, *bias, PADDING))
        own = [tensor.data_ptr() for tensor in call.inputs() if tensor is not None]
        self.needs_no_copy = all(copy.data_ptr() in own for copy in copies)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        device = self.device
        if not driver.is_current(device):
            return driver.on_device(device, self, x)
        *row_shape, k = x.shape
        m = x.numel() // k
        launch, stream = self.launcher.launch_for(m), driver.current_stream(device)
        held: list[torch.Tensor] = []
        scratch = reserve(launch, x, stream, held) if launch.workspace_bytes else NO_WORKSPACE
        out = torch.empty((*row_shape, self.n), dtype=self.out_dtype, device=self.out_device)
        parameters = _parameters(self, launch, m, locate_rows(x, held), out.data_ptr(), *scratch)
        driver.launch(launch.kernel.handle, launch.grid, stream, parameters)
        return out


@functools.lru_cache(REMEMBERED)
def _parameters(layer: PlainLayer, launch: Launch, m: int, x: Rows, out: int, workspace: int, counters: bytes) -> Any:
    weight_room = launch.kernel.weight_workspace.size
    return one_struct(
        (
            tokens_argument(launch, m, x, None, 0, workspace + weight_room),
            weight_argument(launch.kernel, 0, layer.k, layer.rows, layer.scales, workspace if weight_room else 0),
            product_argument(launch, m, 0, (out, layer.n), 0),
            launch.plan,
            counters,
            layer.last_arguments,
        )
    )
