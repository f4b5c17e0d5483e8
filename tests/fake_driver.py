"""Sends CPU tensors down the kernels' path, to a driver that checks each launch and runs nothing."""

import contextlib
import ctypes
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from cuda.bindings import driver

from fusedfp8._jit import driver as our_driver
from fusedfp8._jit import tensor_map
from fusedfp8._kernels import counters
from fusedfp8._kernels import linear as kernel_linear
from fusedfp8._kernels.arguments import Arguments
from fusedfp8._torch import dispatch

SMS, MOST_SHARED_BYTES = 132, 227 * 1024
MAPS = ("token_map", "token_scale_map", "weight_map", "weight_scale_map", "output_map")
ITEM_BYTES = {int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * n}")): n for n in (1, 2, 4)}
SWIZZLE_BYTES = {int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{n}B")): n for n in (32, 64, 128)}


class Launch(NamedTuple):
    name: str
    ctas: int
    arguments: Arguments | None  # of a GEMM


def _encode_map(target, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    """The rules are those of `cuTensorMapEncodeTiled`. This driver's map is an address and a length."""
    item, (width, rows), (stride,) = ITEM_BYTES[kind], sizes, strides
    assert target % 64 == 0 and 0 < width <= 2**32 and 0 < rows <= 2**32
    assert stride % 16 == 0 and width * item <= stride < 2**40
    assert all(0 < side <= 256 for side in box)
    assert box[0] * item % 16 == 0 and box[0] * item <= SWIZZLE_BYTES.get(swizzle, 256 * item)
    tensor_map.TensorMap.from_address(target)[1] = (rows - 1) * stride + width * item
    return _replace_address(target, address)


def _replace_address(target, address):
    assert address % 16 == 0
    tensor_map.TensorMap.from_address(target)[0] = address
    return 0


class FakeDriver:
    def __init__(self):
        self.launches = []
        self.storages = weakref.WeakSet()  # whose addresses were taken, for as long as they live

    def owns(self, address, length=1):
        return any(0 <= address - each.data_ptr() <= each.nbytes() - length for each in self.storages)

    def launch(self, config, source, parameters, extra):
        across, down = config.gridDimX, config.gridDimY
        assert 0 < across < 2**31 and 0 < down < 2**16 and config.sharedMemBytes <= MOST_SHARED_BYTES
        arguments = None
        if config.sharedMemBytes:
            assert across <= 8, "a grid's rows are its clusters"
            arguments = Arguments.from_buffer_copy(
                Arguments.from_address(ctypes.c_void_p.from_address(parameters).value)
            )
            for name in MAPS:
                address, length = getattr(arguments, name)[:2]
                assert not address or self.owns(address, length), f"{name} leaves its allocation"
            matrices = arguments.tokens, arguments.weights, arguments.output, arguments.token_columns
            addresses = [getattr(each, part) for each in matrices for part in ("floats", "values", "scales", "sources")]
            addresses += arguments.bias_gradient, arguments.bounds.data, *(each.data for each in arguments.operands)
            assert all(self.owns(address) for address in addresses if address), "an address has no live tensor"
        self.launches.append(Launch(source.name, across * down, arguments))
        return (0,)


@contextlib.contextmanager
def installed():
    fake, data_ptr = FakeDriver(), torch.Tensor.data_ptr

    def noted_data_ptr(tensor):
        fake.storages.add(tensor.untyped_storage())
        return data_ptr(tensor)

    map_functions = {"cuTensorMapEncodeTiled": _encode_map, "cuTensorMapReplaceAddress": _replace_address}
    contexts = "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"
    with (
        mock.patch.multiple(driver, cuLaunchKernelEx=fake.launch, **dict.fromkeys(contexts, lambda *_: (0, None))),
        mock.patch.object(our_driver, "load", lambda source, *_: source),
        mock.patch.object(tensor_map, "_function", lambda name, *_: map_functions[name]),
        mock.patch.object(counters, "slot_address", lambda *_: counters.SLOT_BYTES),
        mock.patch.object(kernel_linear, "sm_count", lambda _: SMS),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True),
        mock.patch.object(torch.Tensor, "data_ptr", noted_data_ptr),
        mock.patch.object(dispatch, "is_hopper", lambda _: True),
        mock.patch.object(dispatch._per_thread, "runners", {}),
    ):
        yield fake
