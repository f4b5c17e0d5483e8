"""From a checked call to its steps."""

import itertools
import math

import torch

from .._calls import settings
from .._calls.call import LinearCall, Weight
from .._calls.outputs import DeclaredOutputs, Outputs
from .._calls.row_call import RowCall
from .._formats.blocks import BLOCK, FP8, ROW_ALIGNMENT, empty_rows, scale_block_stride
from .._jit import driver
from .._planning.arguments import ExpertRows, Integers, StackedWeight
from .._planning.cast_apart import may_cast_apart
from .._planning.problem import Problem
from . import counters, steps
from .addressing import contiguous_layout, locate_rows, locate_scales, reserve
from .operands import Located, Rows, joint_biases, op_operands, operand_kinds, pack_training
from .planner import Planner
from .row_pass import RowPass
from .steps import NO_EXPERTS, NO_TRAINING, Step

NO_MATRIX = (0, 0, 0, 0, 0, 0, 0, 0, 0)


class Launcher(Planner):
    """Runs every call that has this one's signature, whatever its token count, strides and addresses.

    A call only adds finished values to caches, and builds its arguments afresh. So threads can share a launcher,
    and an interrupt at any line leaves the next call right.
    """

    def __init__(self, call: LinearCall) -> None:
        problem = Problem.of(call).as_compiled
        in_fused_model = call.may_cast_apart and not settings.current.batch_invariant
        has_two_ways = may_cast_apart(problem, in_fused_model) and not any(call.training)
        super().__init__(problem, call.x.get_device(), call.training.copies_transposed, has_two_ways)
        self.declared = DeclaredOutputs.of(call)
        self.operand_kinds = operand_kinds(call.chain)
        if self.after_cast:
            self.row_pass = RowPass(RowCall(call.x, call.chain.only("prologue"), call.recipe))

    def __call__(self, call: LinearCall, outputs: Outputs | None = None) -> Outputs:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, call, outputs)
        row_shape, groups = call.row_shape, call.groups
        m, outputs = math.prod(row_shape), outputs or self.allocate(call, row_shape)
        if m == 0:  # a gather of no rows
            return outputs
        stream = driver.current_stream(self.device)
        held: list[torch.Tensor] = []  # what the steps read and write, beside the call's own tensors
        x = self.locate(call.x.T if self.problem.x_transposed else call.x, call.x_scale, call.x, held)
        operands = op_operands(self.operand_kinds, call.chain, m, held) if self.operand_kinds else []
        if self.problem.joint_biases:
            operands += joint_biases(call.weights, held)

        expected = groups.expected_rows * self.problem.experts if groups else 0
        launch = self.launch_for(call.x.shape[-1] if self.tokens_along_k else m, expected)
        products, detours = locate_products(call, outputs, held)
        workspace = launch.workspace_bytes and reserve(self.device, launch.workspace_bytes, held)
        before: list[Step] = []
        if launch.follows_cast:
            of_prologue = len(self.row_pass.operand_kinds)
            before = [self.row_pass.ahead_of(launch, workspace, m, x[0], operands[:of_prologue])]
            operands = operands[of_prologue:]
        gemm = steps.gemm_step(
            launch,
            m,
            x,
            self.locate_weights(call, held),
            products,
            operands,
            workspace,
            counters.counters_for(self.device, stream) if launch.needs_counters else 0,
            product_scales=0 if outputs.scale is None else outputs.scale.data_ptr(),
            sources=_address(groups.sources, held) if groups and groups.sources is not None else 0,
            expert_rows=_expert_rows(call, held) if groups else NO_EXPERTS,
            training=_training_step(call, m, x[0], outputs, held) if any(call.training) else NO_TRAINING,
            stored_weights=self._stored_weights(call, held) if launch.kernel.caster_maps.weights else (),
        )
        steps.run([*before, gemm], stream)
        for product, written in detours:
            product.copy_(written)
        return outputs

    def allocate(self, call: LinearCall, row_shape: tuple[int, ...]) -> Outputs:
        """As `DeclaredOutputs.allocate`, with the driver's quicker tensors for the products."""
        products = list(call.targets)
        for width in () if products else self.declared.widths:
            products.append(driver.empty(self.device, *contiguous_layout(row_shape, width), call.out_dtype))
        return self.declared.around(products, call, row_shape)

    def locate_weights(self, call: LinearCall, held: list[torch.Tensor]) -> tuple[Located, ...]:
        weights = [_with_stacked_scales(call, held)] if call.stacks_weights else call.weights
        located: tuple[Located, ...] = ()
        for data, scale, _ in weights:
            located += (self.locate(data.mT if self.problem.weight_transposed else data, scale, data, held),)
        return located

    def _stored_weights(self, call: LinearCall, held: list[torch.Tensor]) -> list[tuple[Rows, int]]:
        stored = [data.mT if self.problem.weight_transposed else data for data, _, _ in call.weights]
        return [(locate_rows(each, held), len(each)) for each in stored]

    def locate(
        self, stored: torch.Tensor, scale: torch.Tensor | None, data: torch.Tensor, held: list[torch.Tensor]
    ) -> Located:
        rows = locate_rows(stored, held)
        if scale is None:
            return rows, None
        if self.tokens_along_k:  # those of a transposed copy are flat
            return rows, (_address(scale, held), 1, scale_block_stride(data.shape[0]))
        return rows, locate_scales(scale, held)


def _address(tensor: torch.Tensor, held: list[torch.Tensor]) -> int:
    held.append(tensor.contiguous())
    return held[-1].data_ptr()


def locate_products(
    call: LinearCall, outputs: Outputs, held: list[torch.Tensor]
) -> tuple[list[Rows], list[tuple[torch.Tensor, torch.Tensor]]]:
    """With those that the kernel cannot write in place, each beside the tensor that it writes instead."""
    products, detours, has_values = [], [], call.targets or call.has_unwritten_rows
    for product in outputs.products:
        products.append(locate_rows(product, held) if has_values else _locate_new_rows(product, held))
        if products[-1][0] != product.data_ptr():
            detours.append((product, held[-1]))
    return products, detours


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


def _training_step(call: LinearCall, m: int, x_rows: Rows, outputs: Outputs, held: list[torch.Tensor]) -> bytes:
    copy, values, scale = NO_MATRIX, outputs.transposed_values, outputs.transposed_scale
    if values is not None and scale is not None:
        width, padded_tokens = values.shape
        addresses = x_rows[0], values.data_ptr(), scale.data_ptr()
        copy = (*addresses, x_rows[1], padded_tokens, 0, scale_block_stride(width), m, 0)
    bias_gradient = 0 if outputs.bias_gradient is None else outputs.bias_gradient.data_ptr()
    kept_sums = 0 if outputs.kept_sums is None else outputs.kept_sums.data_ptr()
    step = pack_training(*copy, bias_gradient, kept_sums, call.training.bias_dtype is not None)
    if call.stacks_weights and call.transposes_weights:
        first_k_block = 0
        for before, weight in itertools.pairwise(call.weights):
            first_k_block += before.data.shape[-1] // BLOCK
            step += bytes(StackedWeight(*locate_rows(weight.data.mT, held), first_k_block))
    return step.ljust(len(NO_TRAINING), b"\0")
