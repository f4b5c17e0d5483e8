"""The structs of `arguments.cuh` and of `experts/`, which explain their fields."""

import ctypes
import enum
import functools
from ctypes import c_float, c_int, c_uint32, c_void_p
from typing import Any

import torch

from .._calls.chain_call import MAX_STEPS
from .._jit.tensor_map import MAP_BYTES

PASS_COUNTERS = {"tokens": 1216, "weights": 736}
SLICE_COUNTERS = 640


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "floats values scales"),
        *_fields(c_uint32, "float_stride value_stride scale_row_stride scale_block_stride"),
        ("rows", c_int),
        ("sources", c_void_p),
    )


class Input(ctypes.Structure):
    """It follows its two tensor maps."""

    _fields_ = (("matrix", Matrix), *_fields(c_int, "stage_bytes scales_by_tma"))


class Product(ctypes.Structure):
    """It follows its tensor map."""

    _fields_ = (("matrix", Matrix), ("padding", c_void_p))


class Integers(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("are_64_bit", c_int))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Integers":
        return cls(tensor.data_ptr(), tensor.dtype == torch.int64)


class Routing(ctypes.Structure):
    _fields_ = (("ids", Integers), *_fields(c_void_p, "offsets sources positions"), *_fields(c_int, "choices top_k"))


class Placement(ctypes.Structure):
    _fields_ = (("matrix", Matrix), ("positions", c_void_p), ("top_k", c_int))


class Combination(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "rows weights positions out"), ("top_k", c_int))


class SwigluGradient(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "sums d_inner positions weights d_sums weighted_inner d_weights values scales"),
        *_fields(c_int, "choices scale_block_stride"),
    )


class Divisor(ctypes.Structure):
    _fields_ = _fields(c_uint32, "value multiplier shift")


@functools.lru_cache(4096)
def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, 2**32 * (2**shift - value) // value + 1, shift)


class Raster(ctypes.Structure):
    _fields_ = (*_fields(Divisor, "group_rows last_group_rows"), *_fields(c_uint32, "last_group count"))


def raster(rows: int, columns: int, group_rows: int) -> Raster:
    last = (rows - 1) // group_rows
    return Raster(divisor(group_rows), divisor(rows - last * group_rows), last, rows * columns)


class PassPlan(ctypes.Structure):
    _fields_ = (
        ("units", Raster),
        *_fields(c_int, "counter_shift batch first_help later_help prefetch"),
    )


class CasterPlan(ctypes.Structure):
    _fields_ = (*_fields(c_uint32, "first tiles_before turns_of_others"), ("waves_per_token_group", c_float))


class StepPlan(ctypes.Structure):
    _fields_ = _fields(c_uint32, "teams writers window waiting_window")


class NextKernel(enum.IntEnum):
    AT_END = 0
    AT_START = 1
    AFTER_LOADS = 2


class Plan(ctypes.Structure):
    _fields_ = (
        ("tiles", Raster),
        *_fields(Divisor, "split slices k_parts"),
        *_fields(PassPlan, "token_pass weight_pass"),
        ("casters", CasterPlan),
        ("step", StepPlan),
        *_fields(c_int, "prefetch_blocks next_may_start weights_read_once k rows_per_expert"),
        ("alignment", c_void_p * 0),  # for the pointer that follows
    )


class Choices(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weights combined"), *_fields(c_int, "weight_type tokens top_k"))


class ExpertRows(ctypes.Structure):
    _fields_ = (("bounds", Integers), ("clears_unused_rows", c_int), ("choices", Choices))


class StackedWeight(ctypes.Structure):
    _fields_ = (("stored", c_void_p), ("stride", c_uint32), ("first_k_block", c_int))


class TrainingStep(ctypes.Structure):
    _fields_ = (
        ("transposed_copy", Matrix),
        *_fields(c_void_p, "bias_gradient kept_sums"),
        ("sums_columns", c_int),
        ("stacked", StackedWeight * 3),
    )


class OpOperand(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row_stride", c_uint32), ("number", c_float))


class Counters(ctypes.Structure):
    _fields_ = (
        ("arrivals_and_departures", c_uint32 * 32),
        *((name, c_uint32 * (32 + count)) for name, count in PASS_COUNTERS.items()),
        ("slice_arrivals", c_uint32 * SLICE_COUNTERS),
        ("hand_overs", c_uint32 * 32 * MAX_STEPS),
    )


@functools.cache
def gemm_arguments(caster_maps: int, weights: int, products: int, operands: int) -> type[ctypes.Structure]:
    """A launch joins these parts in this order."""
    tensor_map = ctypes.c_uint64 * (MAP_BYTES // 8)

    class MappedInput(ctypes.Structure):
        _anonymous_ = ("input",)
        _fields_ = (("map", tensor_map), ("scale_map", tensor_map), ("input", Input))

    class MappedProduct(ctypes.Structure):
        _anonymous_ = ("product",)
        _fields_ = (("map", tensor_map), ("product", Product))

    class Arguments(ctypes.Structure):
        _fields_ = (
            ("caster_maps", tensor_map * caster_maps),
            ("tokens", MappedInput),
            ("weights", MappedInput * weights),
            ("products", MappedProduct * products),
            ("plan", Plan),
            *_fields(c_void_p, "counters slice_sums"),
            ("expert_rows", ExpertRows),
            ("training", TrainingStep),
            ("operands", OpOperand * max(1, operands)),
        )

    return Arguments
