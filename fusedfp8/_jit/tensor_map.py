"""TMA's descriptions of matrices."""

import ctypes
import struct

from cuda.bindings import driver as cuda

from . import driver

MAP_BYTES, ALIGNMENT = 128, 64
NO_MAP = bytes(MAP_BYTES)

# By the bytes of an element, and by those of a box's row.
TYPES = {size: int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}")) for size in (1, 2, 4)}
SWIZZLES = {size: int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{size}B")) for size in (32, 64, 128)}
_NO_SWIZZLE = int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE)
_NO_INTERLEAVE = int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE)
_FETCH_256_BYTES = int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B)  # into L2, on a miss
_ZERO_FILL = int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)  # reads past an edge give zeros
_EVERY_ELEMENT = struct.pack("2I", 1, 1)
_pack_sizes, _pack_stride, _pack_box = (struct.Struct(each).pack for each in ("2Q", "Q", "2I"))
_Room = ctypes.c_char * (MAP_BYTES + ALIGNMENT)


def matrix_map(
    address: int, item_bytes: int, shape: tuple[int, int], row_stride: int, box: tuple[int, int], swizzled: bool
) -> bytes:
    """A context must be current."""
    room = _Room()
    start = ctypes.addressof(room)
    offset = -start % ALIGNMENT
    status = driver.function("cuTensorMapEncodeTiled")(
        ctypes.c_void_p(start + offset),
        TYPES[item_bytes],
        2,
        ctypes.c_void_p(address),
        _pack_sizes(shape[1], shape[0]),
        _pack_stride(row_stride * item_bytes),
        _pack_box(box[1], box[0]),
        _EVERY_ELEMENT,
        _NO_INTERLEAVE,
        SWIZZLES[box[1] * item_bytes] if swizzled else _NO_SWIZZLE,
        _FETCH_256_BYTES,
        _ZERO_FILL,
    )
    if status:
        driver.checked((status,))
    return room.raw[offset : offset + MAP_BYTES]
