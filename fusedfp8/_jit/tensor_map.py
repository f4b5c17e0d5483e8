"""TMA's descriptions of matrices. The driver wants them aligned to 64 bytes, which the binding's own objects are
not, so its two functions are called through ctypes."""

import ctypes
import functools
from typing import Any

import torch
from cuda.bindings import driver

from .driver import checked

ALIGNMENT = 64
TensorMap = ctypes.c_uint64 * 16


@functools.cache
def _function(name: str, *parameters: Any) -> Any:
    address = checked(driver.cuGetProcAddress(name.encode(), 12000, 0))
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(int(address))


class MatrixMap:
    """A tensor map inside a kernel's arguments. It is encoded once; later calls change only its address."""

    def __init__(
        self,
        target: ctypes.Array[ctypes.c_uint64],
        dtype: torch.dtype,
        shape: tuple[int, int],
        row_stride: int,
        box: tuple[int, int],
        *,
        swizzled: bool = True,
    ) -> None:
        kinds, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
        kind = {
            1: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT32,
        }[dtype.itemsize]
        swizzle = getattr(swizzles, "CU_TENSOR_MAP_SWIZZLE_" + (f"{box[1] * dtype.itemsize}B" if swizzled else "NONE"))
        pointer, number = ctypes.c_void_p, ctypes.c_uint32
        self.target = ctypes.addressof(target)
        self.address = 0
        self.replace = _function("cuTensorMapReplaceAddress", pointer, pointer)
        self.encode = lambda address: _function(
            "cuTensorMapEncodeTiled", pointer, number, number, *[pointer] * 5, *[number] * 4
        )(
            self.target,
            int(kind),
            2,
            address,
            (ctypes.c_uint64 * 2)(*reversed(shape)),
            (ctypes.c_uint64 * 1)(row_stride * dtype.itemsize),
            (ctypes.c_uint32 * 2)(*reversed(box)),
            (ctypes.c_uint32 * 2)(1, 1),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(swizzle),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # reads past an edge give zeros
        )

    def point_at(self, address: int) -> None:
        if address != self.address:
            checked((self.replace(self.target, address) if self.address else self.encode(address),))
            self.address = address
