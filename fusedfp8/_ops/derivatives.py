"""A chain's derivative as one more op, which a gradient GEMM can run. It comes from autograd, on the ops' meaning."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._lowering.formula import CannotLower, Formula, variable, variables_of
from .._lowering.tracing import outside_all_modes, trace
from .chain import Step
from .contract import TRACED_SHAPES, WITH_COLUMNS, Kind, check_unchanged
from .formula_ops import doubling_prologue, op_of_formulas, operand_name
from .keys import find_op


class Piece(NamedTuple):
    """What one variable of a derivative stands for."""

    source: int  # 0 for the chain's input, and from 1 on for its operands
    kind: Kind
    half: int | None  # of the columns, ahead of a gate

    def of(self, values: Sequence[Tensor | float], rows: int) -> Tensor | float:
        value = values[self.source]
        if not isinstance(value, Tensor):
            return value
        if self.kind is Kind.PerElement:
            value = value.reshape(rows, value.shape[-1])
        if self.kind is Kind.PerRow:
            value = value.reshape(rows)
        return value if self.half is None else value.chunk(2, -1)[self.half]


class Derivative(NamedTuple):
    formulas: list[Formula]  # of the input's gradient, or of its halves'. Their `x` is the result's gradient
    pieces: list[Piece]  # that they read

    @property
    def reads_input(self) -> bool:
        return any(piece.source == 0 for piece in self.pieces)

    @property
    def is_identity(self) -> bool:
        return self.formulas == [variable("x")]

    def as_step(self, stage: str, chain_input: Tensor, steps: Sequence[Step]) -> Step:
        """`chain_input` is a matrix. Only a prologue can give two halves."""
        values = [chain_input, *(operand for _, operands in steps for operand in operands)]
        op = doubling_prologue(*self.formulas) if len(self.formulas) == 2 else op_of_formulas(stage, *self.formulas)
        return Step(op, tuple(piece.of(values, chain_input.shape[0]) for piece in self.pieces))


def derivative_of(steps: Sequence[Step]) -> Derivative | None:
    """None if it cannot be lowered, or if an op sums along a row or is interleaved."""
    return _derivative_of(tuple(op.key for op, _ in steps))


@functools.cache
def _derivative_of(keys: tuple[str, ...]) -> Derivative | None:
    return outside_all_modes(_derive, keys)


def _derive(keys: tuple[str, ...]) -> Derivative | None:
    ops = [find_op(key) for key in keys]
    for op in ops:
        check_unchanged(op)
    if any(op.term or op.sums or op.interleaved for op in ops):
        return None
    gate = next((position for position, op in enumerate(ops) if op.gated), -1)
    kinds = [(-1, Kind.PerElement), *((at, each.kind) for at, op in enumerate(ops) for each in op.parameters)]
    pieces = [
        Piece(source, kind, half)
        for source, (at, kind) in enumerate(kinds)
        for half in ((0, 1) if gate >= 0 and at < gate and kind in WITH_COLUMNS else (None,))
    ]

    def gradients(dy: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        def value(index: int, half: int) -> Tensor:
            return next(t for t, piece in zip(tensors, pieces) if piece.source == index and piece.half in (None, half))

        leaves = [value(0, half).requires_grad_() for half in range(1 if gate < 0 else 2)]
        indices = itertools.count(1)
        with torch.enable_grad():
            halves = [leaf.clone() for leaf in leaves]
            for op in ops:
                own = [next(indices) for _ in op.parameters]
                inputs = [halves] if op.gated else [[each] for each in halves]
                halves = [op.meaning(*each, *(value(index, half) for index in own)) for half, each in enumerate(inputs)]
        return torch.autograd.grad(halves, leaves, dy, materialize_grads=True)

    names = {operand_name(piece.kind, position): piece for position, piece in enumerate(pieces)}
    shapes = {"x": TRACED_SHAPES[Kind.PerElement]} | {name: TRACED_SHAPES[piece.kind] for name, piece in names.items()}
    try:
        formulas = trace(gradients, shapes)
    except (CannotLower, RuntimeError, TypeError):  # the last two, if autograd cannot follow a meaning
        return None
    read = {name for formula in formulas for name in variables_of(formula)}
    return Derivative(formulas, [piece for name, piece in names.items() if name in read])
