"""A launcher's shortcut for what `nn.Linear` is asked. It has located the weight and the bias once."""

import functools
import math

import torch

from .._calls.call import LinearCall
from .._formats.blocks import ROW_ALIGNMENT
from .._jit import driver
from . import counters
from .addressing import contiguous_layout, locate_rows, reserve
from .launch import Launch
from .launcher import Launcher
from .operands import RECENT, Rows, locate, op_operands
from .steady import SteadyGemm, steady_gemm
from .steps import gemm_step, run


class PlainLayer:
    """It holds addresses and no tensor, so it serves only while they lie there."""

    __slots__ = "device", "k", "launcher", "n", "needs_no_copy", "operands", "out_dtype", "steady", "weights"

    def __init__(self, launcher: Launcher, call: LinearCall) -> None:
        self.launcher, self.device = launcher, launcher.device
        self.n, self.k, self.out_dtype = len(call.weight), call.k, call.out_dtype
        copies: list[torch.Tensor] = []
        self.weights = (locate(call.weight, call.weight_scale, copies),)
        self.operands = [bytes(each) for each in op_operands(launcher.operand_kinds, call.chain, call.rows, copies)]
        own = [tensor.data_ptr() for tensor in call.inputs() if tensor is not None]
        self.needs_no_copy = all(copy.data_ptr() in own for copy in copies)
        # For the last shape of x that allowed one: that shape, the output's shape and strides, and the GEMM.
        self.steady: tuple[torch.Size, tuple[int, ...], tuple[int, ...], SteadyGemm] | None = None

    def run(self, x: torch.Tensor) -> torch.Tensor:
        device, steady, address, shape = self.device, self.steady, x.data_ptr(), x.shape
        if not driver.is_current(device):
            return driver.on_device(device, self.run, x)
        if address % ROW_ALIGNMENT or self.k % ROW_ALIGNMENT or not x.is_contiguous():
            held: list[torch.Tensor] = []
            return self._run_any(shape, locate_rows(x, held))
        if steady is None or steady[0] != shape:
            return self._run_any(shape, (address, self.k))
        out = driver.empty(device, steady[1], steady[2], self.out_dtype)
        steady[3](address, out.data_ptr())
        return out

    def _run_any(self, x_shape: torch.Size, x: Rows) -> torch.Tensor:
        device, stream, room = self.device, driver.current_stream(self.device), 0
        launch, m, shape, strides = _plan(self.launcher, x_shape)
        held: list[torch.Tensor] = []
        if launch.workspace_bytes:
            room = reserve(device, launch.workspace_bytes, held)
        elif x[1] == self.k:
            self.steady = x_shape, shape, strides, steady_gemm(device, launch, m, self.weights, self.operands)
        zeroed = counters.counters_for(device, stream) if launch.needs_counters else 0
        out = driver.empty(device, shape, strides, self.out_dtype)
        gemm = gemm_step(launch, m, (x, None), self.weights, ((out.data_ptr(), self.n),), self.operands, room, zeroed)
        run((self.launcher.row_pass.ahead_of(launch, room, m, x), gemm) if launch.follows_cast else (gemm,), stream)
        return out


@functools.lru_cache(RECENT)
def _plan(launcher: Launcher, x_shape: torch.Size) -> tuple[Launch, int, tuple[int, ...], tuple[int, ...]]:
    """The GEMM's launch, the token count, and the output's shape and strides."""
    m = math.prod(x_shape[:-1])
    return launcher.launch_for(m), m, *contiguous_layout(x_shape[:-1], launcher.problem.n)
