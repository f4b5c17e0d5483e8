"""A launcher for what `nn.Linear` is asked, with the weight and the bias worked into its arguments already."""

import torch

from .._base.call import LinearCall
from .._jit import driver
from .addressing import locate_rows, locate_scales
from .launcher import NO_EXPERTS, NO_TRAINING, NO_WORKSPACE, PADDING, Launcher, one_struct, reserve
from .operands import op_operands, product_argument, tokens_argument, weight_argument


class PlainLayer:
    """It holds addresses and no tensor, so it serves only calls whose weight and bias lie where this one's do."""

    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        self.launcher, self.device, self.out_dtype = launcher, launcher.device, call.out_dtype
        self.n, self.k = call.weight.shape
        copies: list[torch.Tensor] = []
        self.rows = locate_rows(call.weight, copies)
        self.scales = None if call.weight_scale is None else locate_scales(call.weight_scale, copies)
        bias = op_operands(launcher.operand_kinds, call.chain, copies)
        self.last_arguments = b"".join((NO_EXPERTS, NO_TRAINING, *bias, PADDING))
        own = [tensor.data_ptr() for tensor in call.inputs() if tensor is not None]
        self.needs_no_copy = all(copy.data_ptr() in own for copy in copies)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, x)
        m, n, k = x.numel() // self.k, self.n, self.k
        launch, stream = self.launcher.launch_for(m), driver.current_stream(self.device)
        kernel = launch.kernel
        held: list[torch.Tensor] = []
        workspace, pass_counters = reserve(launch, x, stream, held) if launch.workspace_bytes else NO_WORKSPACE
        weight_room = kernel.weight_workspace.size
        out = x.new_empty((*x.shape[:-1], n), dtype=self.out_dtype)
        parts = (
            tokens_argument(launch, m, locate_rows(x, held), None, 0, workspace + weight_room),
            weight_argument(kernel, 0, k, self.rows, self.scales, workspace if weight_room else 0),
            product_argument(launch, m, 0, (out.data_ptr(), n), 0),
            launch.plan,
            pass_counters,
            self.last_arguments,
        )
        driver.launch(kernel.handle, launch.grid, stream, one_struct(parts))
        return out
