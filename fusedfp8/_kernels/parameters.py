"""Joins the parts of a kernel's struct, in the order that `gemm_arguments` declares."""

import ctypes
import struct
from typing import Any

from .arguments import ExpertRows, Plan, TrainingStep

NO_EXPERTS, NO_TRAINING = bytes(ExpertRows()), bytes(TrainingStep())
PADDING = bytes(128)  # the kernel's struct is rounded up to its tensor maps' alignment, and holds at least one operand
_pack_addresses = struct.Struct("2P").pack


def after_matrices(
    plan: Plan | bytes,
    counters: int,
    slice_sums: int = 0,
    operands: bytes = b"",
    expert_rows: ExpertRows | bytes = NO_EXPERTS,
    training: TrainingStep | bytes = NO_TRAINING,
) -> bytes:
    """What follows the tokens, the weights and the products."""
    return b"".join((plan, _pack_addresses(counters, slice_sums), expert_rows, training, operands, PADDING))


def one_struct(*parts: Any) -> Any:
    """A kernel's parameters, when it has only one."""
    return ctypes.byref(ctypes.c_char_p(b"".join(parts)))
