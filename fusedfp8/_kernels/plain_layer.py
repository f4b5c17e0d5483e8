"""A launcher for what `nn.Linear` is asked, with the weight and the bias worked into its arguments already."""

import functools

import torch

from .._base.blocks import ROW_ALIGNMENT
from .._base.call import LinearCall
from .._jit import driver
from . import counters
from .addressing import contiguous_layout, locate_rows, locate_scales
from .launch import Kernel, Launch
from .launcher import Launcher, reserve
from .operands import (
    RECENT,
    Rows,
    Scales,
    joint_biases,
    op_operands,
    product_argument,
    tokens_argument,
    weight_argument,
)
from .parameters import after_matrices, one_struct
from .steady import SteadyGemm, steady_gemm


class FixedOperands:
    """A GEMM's weights and biases. It holds addresses and no tensor, so it serves only while they lie there."""

    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        copies: list[torch.Tensor] = []
        self.device = launcher.device
        self.weights = [
            (locate_rows(data, copies), None if scale is None else locate_scales(scale, copies))
            for data, scale, _ in call.weights
        ]
        biases = op_operands(launcher.operand_kinds, call.chain, copies)
        if launcher.problem.joint_biases:
            biases += joint_biases(call.weights, copies)
        self.biases = b"".join(biases)
        self.weight_arguments: dict[Kernel, bytes] = {}  # for those that need no workspace for the weights
        own = [tensor.data_ptr() for tensor in call.inputs() if tensor is not None]
        self.needs_no_copy = all(copy.data_ptr() in own for copy in copies)

    def run(
        self, launch: Launch, m: int, x: Rows, x_scales: Scales | None, out: Rows, out_scales: int, room: int
    ) -> None:
        """`room` is the address of the launch's workspace."""
        kernel, stream = launch.kernel, driver.current_stream(self.device)
        zeroed = slice_sums = token_room = 0
        if launch.workspace_bytes:
            zeroed, slice_sums = counters.counters_for(self.device, stream), room + launch.slice_offset
            token_room = room + kernel.weight_workspace.size
        tokens = tokens_argument(launch, m, x, x_scales, 0, token_room)
        weights = self.weight_arguments.get(kernel) or self._weight_arguments(kernel, room)
        product = product_argument(launch, m, 0, out, out_scales)
        rest = after_matrices(launch.plan, zeroed, slice_sums, self.biases)
        driver.launch(kernel.handle, launch.grid, stream, one_struct(tokens, weights, product, rest))

    def steady(self, launch: Launch, m: int, k: int, n: int) -> SteadyGemm:
        """For a launch that needs no workspace."""
        weights = self.weight_arguments.get(launch.kernel) or self._weight_arguments(launch.kernel, 0)
        return steady_gemm(self.device, launch, m, k, n, weights, after_matrices(launch.plan, 0, 0, self.biases))

    def _weight_arguments(self, kernel: Kernel, room: int) -> bytes:
        room = room if kernel.weight_workspace.size else 0
        each = (weight_argument(kernel, i, kernel.problem.k, *weight, room) for i, weight in enumerate(self.weights))
        return b"".join(each) if room else self.weight_arguments.setdefault(kernel, b"".join(each))


class PlainLayer:
    __slots__ = "device", "launcher", "n", "operands", "out_dtype", "steady"

    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        self.launcher, self.device = launcher, launcher.device
        self.operands = FixedOperands(launcher, call)
        self.n, self.out_dtype = len(call.weight), call.out_dtype
        # For the last shape of x that allowed one: that shape, the output's shape and strides, and the GEMM.
        self.steady: tuple[torch.Size, tuple[int, ...], tuple[int, ...], SteadyGemm] | None = None

    def run(self, x: torch.Tensor) -> torch.Tensor:
        device, steady, address = self.device, self.steady, x.data_ptr()
        if not driver.is_current(device):
            return driver.on_device(device, self.run, x)
        if steady is None or steady[0] != x.shape or address % ROW_ALIGNMENT or not x.is_contiguous():
            return self._run_any(x)
        out = driver.empty(device, steady[1], steady[2], self.out_dtype)
        steady[3](address, out.data_ptr())
        return out

    def _run_any(self, x: torch.Tensor) -> torch.Tensor:
        device, k = self.device, self.launcher.problem.k
        launch, m, shape, strides = _plan(self.launcher, x.shape)
        held: list[torch.Tensor] = []
        room = reserve(device, launch.workspace_bytes, held) if launch.workspace_bytes else 0
        out = driver.empty(device, shape, strides, self.out_dtype)
        self.operands.run(launch, m, locate_rows(x, held), None, (out.data_ptr(), self.n), 0, room)
        if not (room or held):
            self.steady = x.shape, shape, strides, self.operands.steady(launch, m, k, self.n)
        return out


@functools.lru_cache(RECENT)
def _plan(launcher: Launcher, x_shape: torch.Size) -> tuple[Launch, int, tuple[int, ...], tuple[int, ...]]:
    """The launch, the token count, and the output's shape and strides."""
    m, shape, strides = contiguous_layout(x_shape, launcher.problem.n)
    return launcher.launch_for(m), m, shape, strides
