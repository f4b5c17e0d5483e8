"""Lists of ops, flattened into what a torch op can take: a string, tensors and numbers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from .contract import ROW_PASS, BoundOp, Kind, Op
from .keys import find_op

MAX_OPERANDS = 16


class Step(NamedTuple):
    op: Op
    operands: tuple[float | torch.Tensor, ...]


class Chain(NamedTuple):
    """`text` lists each op as `key:forms`: a `t` for each operand in `tensors`, and an `n` for each in `numbers`."""

    text: str
    tensors: list[torch.Tensor]
    numbers: list[float]

    def steps(self, stage: str | None = None) -> list[Step]:
        if not self.text:
            return []
        sources: dict[str, Iterator[float | torch.Tensor]] = {"t": iter(self.tensors), "n": iter(self.numbers)}
        entries = (entry.split(":") for entry in self.text.split())
        steps = [Step(find_op(key), tuple(next(sources[form]) for form in forms)) for key, forms in entries]
        return [step for step in steps if stage in (None, step.op.stage)]

    def only(self, stage: str) -> "Chain":
        """Prologues come first."""
        text, tensors, numbers = _prologues_of(self.text)
        if not text:
            return NO_OPS if stage == "prologue" else self
        if stage == "prologue":
            return Chain(text, self.tensors[:tensors], self.numbers[:numbers])
        return Chain(self.text[len(text) :], self.tensors[tensors:], self.numbers[numbers:])

    @property
    def needs_row_pass(self) -> bool:
        """Whether an op reads sums along its row. Every call asks, so their keys tell."""
        return f" {ROW_PASS}" in self.text

    @property
    def tensor_count(self) -> int:
        """As its text says."""
        return _forms(self.text).count("t")

    @property
    def prologue_tensors(self) -> int:
        return _prologues_of(self.text)[1]

    def with_tensors(self, change: Callable[[Kind, torch.Tensor], torch.Tensor]) -> "Chain":
        operands = (each for op, values in self.steps() for each in zip(op.parameters, values))
        tensors = [change(parameter.kind, value) for parameter, value in operands if not isinstance(value, int | float)]
        return Chain(self.text, tensors, self.numbers)


NO_OPS = Chain("", [], [])
BIAS_ALONE = " epilogue.bias:t"


@functools.cache
def _forms(text: str) -> str:
    return "".join(entry.rpartition(":")[2] for entry in text.split())


@functools.cache
def _prologues_of(text: str) -> tuple[str, int, int]:
    """Their text, and how many tensors and numbers they have."""
    prologues = "".join(" " + entry for entry in text.split() if find_op(entry.split(":")[0]).stage == "prologue")
    return prologues, _forms(prologues).count("t"), _forms(prologues).count("n")


def flatten(prologue: Sequence[BoundOp], epilogue: Sequence[BoundOp]) -> Chain:
    text, tensors, numbers = "", [], []
    for stage, entries in (("prologue", prologue), ("epilogue", epilogue)):
        for entry in entries:
            if not isinstance(entry, BoundOp):
                raise TypeError(f"{stage} must list ops that were called with their operands, as in [silu()]")
            if entry.op.stage != stage:
                raise TypeError(f"{stage} got the {entry.op.stage} {entry.op.name}; use one from fusedfp8.{stage}s")
            text += " " + entry.op.key + ":"
            for operand in entry.operands:
                if isinstance(operand, torch.Tensor):
                    text += "t"
                    tensors.append(operand)
                else:
                    text += "n"
                    numbers.append(float(operand))
    return Chain(text, tensors, numbers)


def chain_of_steps(steps: Sequence[Step]) -> Chain:
    ops = [BoundOp(op, list(operands)) for op, operands in steps]
    return flatten(*([each for each in ops if each.op.stage == stage] for stage in ("prologue", "epilogue")))


def is_gated(steps: Sequence[Step]) -> bool:
    return any(step.op.gated for step in steps)
