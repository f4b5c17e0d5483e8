"""From a checked call to its launch."""

import functools
import itertools
import math
from collections.abc import Callable

import torch

from .._base import settings
from .._base.blocks import BLOCK, FP8, ROW_ALIGNMENT, round_up, scale_block_stride
from .._base.call import LinearCall, Weight
from .._base.outputs import DeclaredOutputs, Outputs
from .._base.recipe import has_whole_rows
from .._jit import driver
from . import counters
from .addressing import empty_rows, locate_rows, locate_scales
from .arguments import ExpertRows, Integers, Matrix, StackedWeight, TrainingStep
from .choice import chooser
from .config import STRIP_ROWS, Config, splits_of
from .launch import Kernel, Launch
from .operands import (
    Rows,
    caster_maps,
    joint_biases,
    op_operands,
    operand_kinds,
    product_argument,
    staged_argument,
    tokens_argument,
    weight_argument,
)
from .parameters import NO_EXPERTS, NO_TRAINING, after_matrices, one_struct
from .problem import Grouping, Problem
from .tiling import tile

REMEMBERED_LAUNCHES = 1024
# A server compiles a problem's whole menu here, where others compile each kernel when a token count needs it.
before_first_call: list[Callable[[Problem], None]] = []


@functools.cache
def sm_count(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


class Planner:
    """The launches of one problem, under the settings of the moment it was made."""

    def __init__(self, problem: Problem, device: int, copies_transposed: bool = False) -> None:
        self.device, self.problem, self.copies_transposed = device, problem, copies_transposed
        self.tokens_along_k = problem.grouping is Grouping.K
        assert problem.may_copy_transposed or not copies_transposed
        for prepare in before_first_call:
            prepare(problem)

        limit, batch_invariant = settings.current
        card = sm_count(self.device)
        self.sms = min(card, limit or card)
        self.limited = self.sms < card
        self.choose = chooser(self.problem, self.sms, batch_invariant)
        self.kernel = functools.cache(lambda config: Kernel(self.problem, config, self.device))
        self.launch_for = functools.lru_cache(REMEMBERED_LAUNCHES)(self._launch_for)
        self.planned = functools.lru_cache(REMEMBERED_LAUNCHES)(self._plan)
        # The tiles and the strips of a dense GEMM are the same for all counts up to the end of a strip.
        self.rounds_counts = self.problem.grouping is Grouping.NONE and not has_whole_rows(self.problem.recipe)

    def _launch_for(self, tokens: int, expected: int = 0) -> Launch:
        """`expected` is how many of an expert GEMM's rows are likely to be real."""
        likely = expected if 0 < expected < tokens else tokens
        config, split = self.choose(likely)
        if self.rounds_counts:
            tokens = likely = round_up(tokens, min(STRIP_ROWS, config.tile_m))
        return self.planned(config, split, tokens, likely)

    def _plan(self, config: Config, split: int, tokens: int, likely: int) -> Launch:
        problem, m = self.problem.with_tokens(tokens)
        tiling = tile(
            problem, m if self.tokens_along_k else likely, config, min(split, splits_of(problem, config)[-1]), self.sms
        )
        assert tiling is not None
        return Launch(self.kernel(config), problem, m, tiling, self.limited, self.copies_transposed)


class Launcher(Planner):
    """Runs every call that has this one's signature, whatever its token count, strides and addresses.

    A call only adds finished values to caches, and builds its arguments afresh. So threads can share a launcher,
    and an interrupt at any line leaves the next call right.
    """

    def __init__(self, call: LinearCall) -> None:
        super().__init__(Problem.of(call).as_compiled, call.x.get_device(), call.training.copies_transposed)
        self.declared = DeclaredOutputs.of(call)
        self.operand_kinds = operand_kinds(call.chain)

    def __call__(self, call: LinearCall) -> Outputs:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, call)
        x, groups, problem = call.x, call.groups, self.problem
        row_shape = call.row_shape
        m = math.prod(row_shape)
        if m == 0:  # a gather of no rows
            return self.declared.allocate(call, row_shape)
        expected = groups.expected_rows * problem.experts if groups else 0
        launch = self.launch_for(x.shape[-1] if self.tokens_along_k else m, expected)
        stream = driver.current_stream(self.device)

        held: list[torch.Tensor] = []
        workspace = reserve(self.device, launch.workspace_bytes, held) if launch.workspace_bytes else 0

        x_rows = locate_rows(x.T if problem.x_transposed else x, held)
        parts = self._inputs(call, launch, m, x_rows, workspace, held)
        outputs = self.declared.allocate(call, row_shape)
        scale_address = 0 if outputs.scale is None else outputs.scale.data_ptr()
        detours = []
        for index, product in enumerate(outputs.products):
            has_values = call.targets or call.has_unwritten_rows
            rows = locate_rows(product, held) if has_values else _locate_new_rows(product, held)
            if rows[0] != product.data_ptr():
                detours.append((product, held[-1]))
            parts.append(product_argument(launch, m, index, rows, scale_address))
        operands = op_operands(self.operand_kinds, call.chain, held) if self.operand_kinds else []
        if problem.stageable_operand is not None and launch.kernel.layout.stages_operand:
            parts.append(staged_argument(launch, m, operands[problem.stageable_operand]))
        if launch.kernel.config.casters:
            stored = [data.mT if problem.weight_transposed else data for data, _, _ in call.weights]
            weights = [(locate_rows(each, held), len(each)) for each in stored if launch.kernel.caster_maps.weights]
            parts.insert(0, caster_maps(launch.kernel, m, x_rows, operands, weights))
        if problem.joint_biases:
            operands += joint_biases(call.weights, held)
        rest = after_matrices(
            launch.plan,
            counters.counters_for(self.device, stream) if workspace else 0,
            workspace and workspace + launch.slice_offset,
            b"".join(operands),
            _expert_rows(call, held) if groups else NO_EXPERTS,
            _training_step(call, m, x_rows, outputs, held) if any(call.training) else NO_TRAINING,
        )
        driver.launch(launch.kernel.handle, launch.grid, stream, one_struct(*parts, rest))
        for product, written in detours:
            product.copy_(written)
        return outputs

    def _inputs(
        self, call: LinearCall, launch: Launch, m: int, x_rows: Rows, workspace: int, held: list[torch.Tensor]
    ) -> list[bytes]:
        kernel, groups = launch.kernel, call.groups
        sources = 0
        if groups and groups.sources is not None:
            held.append(groups.sources.contiguous())
            sources = held[-1].data_ptr()
        x_scales = None if call.x_scale is None else self._scales(call.x_scale, call.x, held)
        parts = [tokens_argument(launch, m, x_rows, x_scales, sources, workspace + kernel.weight_workspace.size)]

        weight_workspace = workspace if kernel.weight_workspace.size else 0
        weights = [_with_stacked_scales(call, held)] if call.stacks_weights else call.weights
        for index, (data, scale, _) in enumerate(weights):
            rows = locate_rows(data.mT if self.problem.weight_transposed else data, held)
            scales = None if scale is None else self._scales(scale, data, held)
            parts.append(weight_argument(kernel, index, launch.problem.k, rows, scales, weight_workspace))
        return parts

    def _scales(self, scale: torch.Tensor, data: torch.Tensor, held: list[torch.Tensor]) -> tuple[int, int, int]:
        if self.tokens_along_k:  # those of a transposed copy are flat
            held.append(scale.contiguous())
            return held[-1].data_ptr(), 1, scale_block_stride(len(data))
        return locate_scales(scale, held)


def reserve(device: int, size: int, held: list[torch.Tensor]) -> int:
    """The address of a workspace of this many bytes.

    `held` is freed when the call returns. The allocator reuses its memory only for later work on this stream.
    """
    held.append(driver.empty(device, (size,), (1,), torch.uint8))
    return held[-1].data_ptr()


def _locate_new_rows(product: torch.Tensor, held: list[torch.Tensor]) -> Rows:
    """As `locate_rows`, for a tensor that is contiguous and holds nothing worth copying."""
    width = product.shape[-1]
    if width % ROW_ALIGNMENT == 0 or product.dtype != FP8:
        return product.data_ptr(), width
    return locate_rows(empty_rows(product, product.shape, FP8), held)


def _expert_rows(call: LinearCall, held: list[torch.Tensor]) -> ExpertRows:
    groups = call.groups
    assert groups is not None
    held.append(groups.bounds.contiguous())
    return ExpertRows(Integers.of(held[-1]), groups.tail_is_read and not groups.masked and not call.targets)


def _with_stacked_scales(call: LinearCall, held: list[torch.Tensor]) -> Weight:
    """The first of the weights. The kernel finds the others' values where they lie, but not their scales.

    It does so while it transposes them, so transposed copies are joined here.
    """
    scales = [scale for _, scale, _ in call.weights if scale is not None]
    if not scales:
        return call.weights[0]
    held.append(torch.cat(scales, -1))
    if call.transposes_weights:
        return Weight(call.weight, held[-1])
    held.append(torch.cat([data.view(torch.uint8) for data, _, _ in call.weights], -1).view(FP8))
    return Weight(held[-1], held[-2])


def _training_step(call: LinearCall, m: int, x_rows: Rows, outputs: Outputs, held: list[torch.Tensor]) -> TrainingStep:
    copy, values, scale = Matrix(), outputs.transposed_values, outputs.transposed_scale
    if values is not None and scale is not None:
        width, padded_tokens = values.shape
        addresses = x_rows[0], values.data_ptr(), scale.data_ptr()
        copy = Matrix(*addresses, x_rows[1], padded_tokens, 0, scale_block_stride(width), m)
    others = (0 if each is None else each.data_ptr() for each in (outputs.bias_gradient, outputs.kept_sums))
    step = TrainingStep(copy, *others, call.training.bias_dtype is not None)
    first_k_block = 0
    stacked = call.weights if call.stacks_weights and call.transposes_weights else ()
    for index, (before, weight) in enumerate(itertools.pairwise(stacked)):
        first_k_block += before.data.shape[-1] // BLOCK
        step.stacked[index] = StackedWeight(*locate_rows(weight.data.mT, held), first_k_block)
    return step
