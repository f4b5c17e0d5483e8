"""The structs of `arguments.cuh` and `routing.cuh`, which explain their fields."""

import ctypes
from ctypes import c_float, c_int, c_uint32, c_void_p

import torch

from .._base.chain import MAX_OPERANDS
from .._jit.tensor_map import ALIGNMENT, TensorMap


class Matrix(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("floats", "values", "scales")),
        *((name, c_uint32) for name in ("float_stride", "value_stride", "scale_row_stride", "scale_block_stride")),
        ("rows", c_int),
        ("sources", c_void_p),
    )


class Integers(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("are_64_bit", c_int))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Integers":
        return cls(tensor.data_ptr(), tensor.dtype == torch.int64)


class Routing(ctypes.Structure):
    _fields_ = (
        ("ids", Integers),
        *((name, c_void_p) for name in ("offsets", "sources", "positions")),
        *((name, c_int) for name in ("choices", "top_k")),
    )


class Combination(ctypes.Structure):
    _fields_ = (*((name, c_void_p) for name in ("rows", "weights", "positions", "out")), ("top_k", c_int))


class Divisor(ctypes.Structure):
    _fields_ = tuple((name, c_uint32) for name in ("value", "multiplier", "shift"))

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, 2**32 * (2**shift - value) // value + 1, shift)


class Bands(ctypes.Structure):
    _fields_ = (("height", Divisor), ("last_height", Divisor), ("last", c_uint32), ("count", c_uint32))

    @classmethod
    def of(cls, rows: int, columns: int, height: int) -> "Bands":
        last = (rows - 1) // height
        return cls(Divisor.of(height), Divisor.of(rows - last * height), last, rows * columns)


class PassPlan(ctypes.Structure):
    _fields_ = (
        ("counters", c_void_p),
        ("units", Bands),
        *((name, c_int) for name in ("counter_shift", "batch", "first_help", "later_help", "prefetch")),
    )


class OpOperand(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row_stride", c_uint32), ("number", c_float))


class _Fields(ctypes.Structure):
    _fields_ = (
        *(
            (name, TensorMap)
            for name in ("token_map", "token_scale_map", "weight_map", "weight_scale_map", "output_map")
        ),
        *((name, Matrix) for name in ("tokens", "weights", "output", "token_columns")),
        ("bias_gradient", c_void_p),
        *((name, c_int) for name in ("sums_columns", "k")),
        *((name, PassPlan) for name in ("token_pass", "weight_pass")),
        ("departures", c_void_p),
        ("tiles", Bands),
        ("split", Divisor),
        *((name, c_int) for name in ("prefetch_blocks", "next_may_start")),
        *((name, c_int) for name in ("token_bytes", "token_scales_by_tma", "weights_read_once")),
        ("bounds", Integers),
        *((name, c_int) for name in ("rows_per_expert", "clears_unused_rows")),
        ("operands", OpOperand * MAX_OPERANDS),
    )


class Arguments(_Fields):
    _fields_ = (("padding", ctypes.c_char * (-ctypes.sizeof(_Fields) % ALIGNMENT)),)

    @classmethod
    def aligned(cls) -> "Arguments":
        memory = (ctypes.c_char * (ctypes.sizeof(cls) + ALIGNMENT))()
        return cls.from_buffer(memory, -ctypes.addressof(memory) % ALIGNMENT)
