"""From a chain's checked calls to its one launch, or to a launch for each where that is better."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._calls import settings
from .._calls.call import LinearCall
from .._calls.outputs import Outputs
from .._formats.blocks import round_up, scale_block_stride
from .._jit import driver
from .._planning.chain import ChainTiling, chain_plans
from .._planning.chain_cost import choose_chain
from .._planning.source import argument_type, chain_source
from . import counters, steps
from .addressing import reserve
from .launch import WORKSPACE_ALIGNMENT, Kernel, Launch
from .launcher import Launcher, locate_products
from .operands import Located, joint_biases, op_operands, scales_suit_tma

STRUCT_ALIGNMENT = 64  # its tensor maps'
IN_WORKSPACE: Located = (0, 0), None


class ChainLaunch(NamedTuple):
    steps: list[Launch]
    struct_sizes: list[int]
    workspace_offsets: list[int]  # of each step's tokens, and then of their end
    grid: driver.Grid

    @classmethod
    def of(cls, tiling: ChainTiling, device: int) -> "ChainLaunch":
        """The device must be current."""
        assert tiling.cluster > 1, "the kernel would hang: see `run_chain`"
        kernel, launches, sizes, offsets = tiling.kernel, [], [], [0]
        shared_bytes = kernel.layouts[0].shared_bytes
        handle = driver.load(chain_source(kernel), device, shared_bytes)
        for problem, config, layout, step, plan in zip(*kernel, tiling.steps, chain_plans(tiling)):
            launches.append(Launch(Kernel(problem, config, layout, handle), problem, kernel.tile_m, step, plan))
            sizes.append(round_up(ctypes.sizeof(argument_type(problem, config)), STRUCT_ALIGNMENT))
            offsets.append(offsets[-1] + round_up(launches[-1].workspace_bytes, WORKSPACE_ALIGNMENT))
        ctas, threads = (tiling.cluster, tiling.clusters), launches[0].kernel.threads
        return cls(launches, sizes, offsets, driver.Grid(ctas, threads, shared_bytes, True, True))


class ChainLauncher:
    """Like its steps' launchers, it changes no state of its own."""

    def __init__(self, launchers: Sequence[Launcher]) -> None:
        self.launchers, self.device, self.card = launchers, launchers[0].device, launchers[0].card
        self.problems = tuple(launcher.problem for launcher in launchers)
        # A chain cuts K, and needs the SMs that a limit keeps free.
        self.may_chain = not (settings.current.batch_invariant or self.card.is_limited)
        self.launch_for = functools.cache(self._launch_for)
        self.planned = functools.cache(lambda tiling: ChainLaunch.of(tiling, self.device))

    def _launch_for(self, m: int) -> ChainLaunch | None:
        tiling = choose_chain(self.problems, m, self.card) if self.may_chain else None
        return None if tiling is None else self.planned(tiling)

    def __call__(self, calls: Sequence[LinearCall], outputs: Sequence[Outputs]) -> None:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, calls, outputs)
        first, m, stream = calls[0], calls[0].rows, driver.current_stream(self.device)
        launch, held = self.launch_for(m), list[torch.Tensor]()
        if launch and not driver.is_green(stream):
            x = self.launchers[0].locate(first.x, first.x_scale, first.x, held)
            if x[1] is None or scales_suit_tma(x[1], m):
                return self._run(launch, calls, outputs, x, stream, held)
        for launcher, call, its_outputs in zip(self.launchers, calls, outputs):
            launcher(call, its_outputs)

    def _run(
        self,
        launch: ChainLaunch,
        calls: Sequence[LinearCall],
        outputs: Sequence[Outputs],
        x: Located,
        stream: int,
        held: list[torch.Tensor],
    ) -> None:
        m, zeroed, structs = calls[0].rows, counters.counters_for(self.device, stream), []
        workspace = launch.workspace_offsets[-1] and reserve(self.device, launch.workspace_offsets[-1], held)
        for index, (launcher, call, step) in enumerate(zip(self.launchers, calls, launch.steps)):
            operands = op_operands(launcher.operand_kinds, call.chain, m, held)
            if step.problem.joint_biases:
                operands += joint_biases(call.weights, held)
            weights, scale = launcher.locate_weights(call, held), outputs[index].scale
            products, detours = locate_products(call, outputs[index], held)
            room = step.workspace_bytes and workspace + launch.workspace_offsets[index]
            scales = 0 if scale is None else scale.data_ptr()
            handle, _, (struct,) = steps.gemm_step(
                step, m, x, weights, products, operands, room, zeroed, product_scales=scales
            )
            structs.append(struct[: launch.struct_sizes[index]])
            x = (products[0], (scales, 1, scale_block_stride(m))) if scales else IN_WORKSPACE
        driver.launch(handle, launch.grid, stream, [b"".join(structs)])
        for product, written in detours:  # the last step's. An earlier FP8 product is read only by the next step
            product.copy_(written)
