"""A launcher's shortcut for what `nn.Linear` is asked. It has located the weight and the bias once."""

import functools

import torch

from .._calls.call import LinearCall
from .._formats.blocks import ROW_ALIGNMENT
from .._jit import driver
from . import counters, steps
from .addressing import contiguous_layout, locate_rows
from .launch import Launch
from .launcher import Launcher, reserve
from .operands import RECENT, locate, op_operands
from .steady import SteadyGemm, steady_gemm


class PlainLayer:
    """It holds addresses and no tensor, so it serves only while they lie there."""

    __slots__ = "device", "launcher", "n", "needs_no_copy", "operands", "out_dtype", "steady", "weights"

    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        self.launcher, self.device = launcher, launcher.device
        self.n, self.out_dtype = len(call.weight), call.out_dtype
        copies: list[torch.Tensor] = []
        self.weights = [locate(call.weight, call.weight_scale, copies)]
        self.operands = op_operands(launcher.operand_kinds, call.chain, copies)
        own = [tensor.data_ptr() for tensor in call.inputs() if tensor is not None]
        self.needs_no_copy = all(copy.data_ptr() in own for copy in copies)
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
        device, stream = self.device, driver.current_stream(self.device)
        launch, m, shape, strides = _plan(self.launcher, x.shape)
        held: list[torch.Tensor] = []
        room = launch.workspace_bytes and reserve(device, launch.workspace_bytes, held)
        out = driver.empty(device, shape, strides, self.out_dtype)
        matrices = (locate_rows(x, held), None), self.weights, [(out.data_ptr(), self.n)]
        at = steps.Gemm(m, *matrices, self.operands, room, room and counters.counters_for(device, stream))
        parameters = steps.pack(launch, at)
        driver.launch(launch.kernel.handle, launch.grid, stream, steps.one_struct(*parameters))
        if not held:
            self.steady = x.shape, shape, strides, steady_gemm(device, launch, m, parameters)
        return out


@functools.lru_cache(RECENT)
def _plan(launcher: Launcher, x_shape: torch.Size) -> tuple[Launch, int, tuple[int, ...], tuple[int, ...]]:
    """The launch, the token count, and the output's shape and strides."""
    m, shape, strides = contiguous_layout(x_shape, launcher.problem.n)
    return launcher.launch_for(m), m, shape, strides
