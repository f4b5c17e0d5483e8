"""A launcher for what `nn.Linear` is asked, with the weight and the bias worked into its arguments already."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._base.call import LinearCall
from .._base.contract import Kind
from .._jit import driver
from .addressing import locate_rows, locate_scales
from .arguments import OpOperand
from .launch import Launch
from .launcher import NO_EXPERTS, NO_TRAINING, NO_WORKSPACE, PADDING, Launcher, one_struct, reserve
from .operands import (
    REMEMBERED,
    Rows,
    Scales,
    op_operand,
    op_operands,
    product_argument,
    tokens_argument,
    weight_argument,
)

Workspace = tuple[int, bytes]  # as `reserve` gives it


class FixedOperands:
    """A GEMM's weights and biases. It holds addresses and no tensor, so it serves only while they lie there."""

    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        copies: list[torch.Tensor] = []
        self.weights = [
            (locate_rows(data, copies), None if scale is None else locate_scales(scale, copies))
            for data, scale, _ in call.weights
        ]
        biases = op_operands(launcher.operand_kinds, call.chain, copies)
        if launcher.problem.joint_biases:
            biases += [OpOperand() if b is None else op_operand(Kind.PerColumn, b, copies) for _, _, b in call.weights]
        self.last_arguments = b"".join((NO_EXPERTS, NO_TRAINING, *biases, PADDING))
        own = [tensor.data_ptr() for tensor in call.inputs() if tensor is not None]
        self.needs_no_copy = all(copy.data_ptr() in own for copy in copies)

    def parameters(
        self, launch: Launch, m: int, x: Rows, x_scales: Scales | None, out: Rows, out_scales: int, room: Workspace
    ) -> Any:
        (workspace, scratch), kernel = room, launch.kernel
        weight_room = kernel.weight_workspace.size
        tokens = tokens_argument(launch, m, x, x_scales, 0, workspace + weight_room)
        weights = [
            weight_argument(kernel, index, launch.problem.k, *weight, workspace if weight_room else 0)
            for index, weight in enumerate(self.weights)
        ]
        product = product_argument(launch, m, 0, out, out_scales)
        return one_struct((tokens, *weights, product, launch.plan, scratch, self.last_arguments))


class PlainLayer:
    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        self.launch_for, self.device = launcher.launch_for, launcher.device
        self.operands = FixedOperands(launcher, call)
        self.n, self.out_dtype, self.out_device = len(call.weight), call.out_dtype, call.x.device

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        device = self.device
        if not driver.is_current(device):
            return driver.on_device(device, self, x)
        *row_shape, k = x.shape
        m = x.numel() // k
        launch, stream = self.launch_for(m), driver.current_stream(device)
        held: list[torch.Tensor] = []
        room = reserve(launch, x, stream, held) if launch.workspace_bytes else NO_WORKSPACE
        out = torch.empty((*row_shape, self.n), dtype=self.out_dtype, device=self.out_device)
        _prepared(self, launch, m, locate_rows(x, held), out.data_ptr(), room, stream)()
        return out


@functools.lru_cache(REMEMBERED)
def _prepared(
    layer: PlainLayer, launch: Launch, m: int, x: Rows, out: int, room: Workspace, stream: int
) -> Callable[[], None]:
    parameters = layer.operands.parameters(launch, m, x, None, (out, layer.n), 0, room)
    return driver.prepare(launch.kernel.handle, launch.grid, stream, parameters)
