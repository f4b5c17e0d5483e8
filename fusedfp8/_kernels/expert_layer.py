"""From a checked `moe` call to its launches, with one allocation for all that lies between them."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from .._base.blocks import FP8, ROW_ALIGNMENT, round_up, scale_block_stride
from .._base.call import LinearCall
from .._base.moe_call import MoECall, Routing
from .._base.outputs import Outputs, empty_outputs
from .._jit import driver
from . import arguments, counters, routing
from .addressing import locate_rows, locate_scales
from .arguments import ExpertRows, Integers
from .launch import WORKSPACE_ALIGNMENT, Launch
from .launcher import NO_TRAINING, PADDING, REMEMBERED_LAUNCHES, SCRATCH, Launcher, one_struct
from .operands import REMEMBERED, Rows, Scales, op_operands, product_argument, tokens_argument, weight_argument
from .source import combine_source, sort_source

Located = tuple[Rows, Scales | None]
Step = tuple[int, driver.Grid, Any]  # a kernel, its grid and its parameters


class Scratch(NamedTuple):
    """Where each part starts. The first GEMM's workspace is free again by the time the second writes its rows."""

    offsets: int
    sources: int
    positions: int
    inner: int
    inner_scales: int
    rows: int
    second_workspace: int

    @property
    def first_workspace(self) -> int:
        return self.rows


class LayerPlan(NamedTuple):
    first: Launch
    second: Launch
    scratch: Scratch
    scratch_bytes: int


class Addresses(NamedTuple):
    """All that a call's arguments depend on, beside its size."""

    x: Rows
    gate_up: Located
    down: Located
    ids: int
    weights: int
    operands: bytes
    scratch: int
    out: int
    counters: int


class ExpertLayer:
    """Runs every call that has this one's signature. Like a launcher, it only adds finished values to caches."""

    def __init__(self, call: MoECall) -> None:
        self.device, self.ids_are_64_bit = call.x.get_device(), call.ids.dtype == torch.int64
        self.experts, self.hidden, self.intermediate = call.down.shape
        self.sort, self.combine = (
            sort_source(self.experts),
            combine_source(call.out_dtype, call.weights.dtype, self.hidden),
        )
        self.first, self.second = _launchers_of(call)
        inner_dtype = self.first.problem.out_dtype
        self.inner_stride = round_up(self.intermediate, ROW_ALIGNMENT) if inner_dtype == FP8 else self.intermediate
        self.plan_for = functools.lru_cache(REMEMBERED_LAUNCHES)(self._plan)
        # Torch's allocator hands the same addresses out in every step of a model.
        self.steps_for = functools.lru_cache(REMEMBERED)(self._steps)

    def __call__(self, call: MoECall) -> torch.Tensor:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, call)
        x, ids, weights = call.x, call.ids.contiguous(), call.weights.contiguous()
        choices, stream = ids.numel(), driver.current_stream(self.device)
        plan = self.plan_for(choices)
        scratch, out = x.new_empty(plan.scratch_bytes, dtype=torch.uint8), x.new_empty(x.shape, dtype=call.out_dtype)
        held: list[torch.Tensor] = []
        kinds = self.first.operand_kinds
        addresses = Addresses(
            locate_rows(x, held),
            _locate(call.gate_up, call.gate_up_scale, held),
            _locate(call.down, call.down_scale, held),
            ids.data_ptr(),
            weights.data_ptr(),
            b"".join(op_operands(kinds, call.activation, held)) if kinds else b"",
            scratch.data_ptr(),
            out.data_ptr(),
            counters.counters_for(self.device, stream),
        )
        for kernel, grid, parameters in self.steps_for(choices, ids.shape[-1], addresses):
            driver.launch(kernel, grid, stream, parameters)
        return out

    def _plan(self, choices: int) -> LayerPlan:
        first, second = self.first.launch_for(choices), self.second.launch_for(choices)
        sizes = (
            4 * self.experts,
            4 * choices,
            4 * choices,
            choices * self.inner_stride * first.problem.out_dtype.itemsize,
            4 * second.problem.k_scales * scale_block_stride(choices),
            choices * self.hidden * second.problem.out_dtype.itemsize,
        )
        scratch = Scratch(0, *itertools.accumulate(round_up(size, WORKSPACE_ALIGNMENT) for size in sizes))
        end = max(scratch.first_workspace + first.workspace_bytes, scratch.second_workspace + second.workspace_bytes)
        return LayerPlan(first, second, scratch, end)

    def _steps(self, choices: int, top_k: int, at: Addresses) -> list[Step]:
        first, second, starts, _ = self.plan_for(choices)
        scratch = Scratch(*(at.scratch + start for start in starts))
        ids = Integers(at.ids, self.ids_are_64_bit)
        sort = arguments.Routing(ids, scratch.offsets, scratch.sources, scratch.positions, choices, top_k)
        combination = arguments.Combination(scratch.rows, at.weights, scratch.positions, at.out, top_k)
        shared = b"".join((SCRATCH.pack(at.counters, 0), ExpertRows(Integers(scratch.offsets)), NO_TRAINING))

        def gemm(
            launch: Launch, x: Located, sources: int, weight: Located, product: bytes, workspace: int, operands: bytes
        ) -> Step:
            weight_room = launch.kernel.weight_workspace.size
            parts = (
                tokens_argument(launch, choices, *x, sources, workspace + weight_room),
                weight_argument(launch.kernel, 0, launch.problem.k, *weight, workspace if weight_room else 0),
                *(product, launch.plan, shared, operands, PADDING),
            )
            return launch.kernel.handle, launch.grid, one_struct(parts)

        inner_rows = scratch.inner, self.inner_stride
        has_scales = first.problem.out_dtype == FP8
        inner = inner_rows, (scratch.inner_scales, 1, scale_block_stride(choices)) if has_scales else None
        into_inner = product_argument(first, choices, 0, inner_rows, scratch.inner_scales if has_scales else 0)
        into_rows = product_argument(second, choices, 0, (scratch.rows, self.hidden), 0)
        combine_grid = routing.combine_grid(choices // top_k, self.hidden)
        return [
            (driver.load(self.sort, self.device, 0), routing.sort_grid(choices), one_struct([sort])),
            gemm(first, (at.x, None), scratch.sources, at.gate_up, into_inner, scratch.first_workspace, at.operands),
            gemm(second, inner, 0, at.down, into_rows, scratch.second_workspace, b""),
            (driver.load(self.combine, self.device, 0), combine_grid, one_struct([combination])),
        ]


def _launchers_of(call: MoECall) -> list[Launcher]:
    launchers = []

    def note(gemm: LinearCall) -> Outputs:
        launchers.append(Launcher(gemm))
        return empty_outputs(gemm)

    no_rows = call.ids.new_empty(0)
    call.expert_rows(Routing(no_rows, no_rows, no_rows), note)
    return launchers


def _locate(data: torch.Tensor, scale: torch.Tensor | None, held: list[torch.Tensor]) -> Located:
    if scale is None:
        return locate_rows(data, held), None
    scales = (scale.data_ptr(), scale.shape[-1], 1) if scale.is_contiguous() else locate_scales(scale, held)
    return locate_rows(data, held), scales
