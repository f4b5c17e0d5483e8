"""From a checked `moe` call to its launches, with one allocation for all that lies between them."""

import functools

import torch

from .._calls.moe_call import Kept, MoECall
from .._jit import driver
from .._ops.contract import Kind
from .._planning.problem import Problem
from . import counters, steps
from .expert_steps import (
    FEW_TOKENS,
    LEAST_PLACED_ROWS,
    MOST_CHOICES_OF_FEW,
    Addresses,
    FewTokens,
    Layer,
    Placed,
    Sorted,
    Way,
)
from .operands import REMEMBERED, locate, op_operand, op_operands, operand_kinds
from .planner import REMEMBERED_LAUNCHES


class ExpertLayer:
    """Runs every call that has this one's signature. Like a launcher, it only adds finished values to caches."""

    def __init__(self, call: MoECall, keeps_sums: bool) -> None:
        self.device, self.layer = call.x.get_device(), Layer.of(call, keeps_sums)
        self.operand_kinds = operand_kinds(call.activation)
        self.way = functools.cache(self._way)
        self.plan_for = functools.lru_cache(REMEMBERED_LAUNCHES)(self._plan)
        # Torch's allocator hands the same addresses out in every step of a model.
        self.steps_for = functools.lru_cache(REMEMBERED)(self._steps)

    def __call__(self, call: MoECall, kept: Kept | None) -> torch.Tensor:
        if not driver.is_current(self.device):
            return driver.on_device(self.device, self, call, kept)
        x, ids, weights = call.x, call.ids.contiguous(), call.weights.contiguous()
        top_k, stream = ids.shape[-1], driver.current_stream(self.device)
        tokens = ids.numel() // top_k
        way, scratch_bytes = self.plan_for(tokens, top_k)
        scratch, out = x.new_empty(scratch_bytes, dtype=torch.uint8), x.new_empty(x.shape, dtype=call.out_dtype)
        held: list[torch.Tensor] = []
        addresses = Addresses(
            locate(x, call.x_scale, held),
            locate(call.gate_up, call.gate_up_scale, held),
            locate(call.down, call.down_scale, held),
            ids.data_ptr(),
            weights.data_ptr(),
            b"".join(op_operands(self.operand_kinds, call.activation, 0, held)) if self.operand_kinds else b"",
            b"" if call.down_bias is None else bytes(op_operand(Kind.PerColumn, call.down_bias, held)),
            () if kept is None else tuple([tensor.data_ptr() for tensor in kept]),
            scratch.data_ptr(),
            out.data_ptr(),
            counters.counters_for(self.device, stream),
        )
        steps.run(self.steps_for(way, tokens, top_k, addresses), stream)
        return out

    def _way(self, kind: type[Way], problems: tuple[Problem, ...]) -> Way:
        return kind(self.layer, problems, self.device)

    def _plan(self, tokens: int, top_k: int) -> tuple[Way, int]:
        layer = self.layer
        if tokens <= FEW_TOKENS and top_k <= MOST_CHOICES_OF_FEW and (problems := layer.for_few_tokens()):
            way = self.way(FewTokens, problems)
        elif tokens * top_k >= LEAST_PLACED_ROWS * layer.first.experts and (problems := layer.for_placed_tokens()):
            way = self.way(Placed, problems)
        else:
            way = self.way(Sorted, layer[:2])
        return way, way.starts(tokens, top_k)[-1]

    @staticmethod
    def _steps(way: Way, tokens: int, top_k: int, addresses: Addresses) -> list[steps.Step]:
        return way.steps(tokens, top_k, addresses)
