"""Sends CPU tensors down the kernels' path, to a driver that checks each launch and runs nothing."""

import contextlib
import ctypes
import struct
import weakref
from typing import Any, NamedTuple
from unittest import mock

import torch
from cuda.bindings import driver as cuda
from forcing import no_launchers

from fusedfp8._jit import driver, tensor_map
from fusedfp8._launch import counters, launch, operands, plain_layer, planner, steady
from fusedfp8._planning.source import argument_type
from fusedfp8._torch_ops import dispatch

SMS, MOST_SHARED_BYTES = 132, 227 * 1024
ITEM_BYTES = {kind: size for size, kind in tensor_map.TYPES.items()}
SWIZZLE_BYTES = {kind: size for size, kind in tensor_map.SWIZZLES.items()}


class Launch(NamedTuple):
    name: str
    ctas: int
    arguments: Any  # of a GEMM
    stream: int


def _encode_map(target, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    """The rules are those of `cuTensorMapEncodeTiled`. This driver's map is an address and a length."""
    target, address = target.value, address.value
    item, (width, rows), (stride,) = ITEM_BYTES[kind], struct.unpack("2Q", sizes), struct.unpack("Q", strides)
    box = struct.unpack("2I", box)
    assert target % 64 == 0 and address % 16 == 0 and 0 < width <= 2**32 and 0 < rows <= 2**32
    assert stride % 16 == 0 and width * item <= stride < 2**40
    assert all(0 < side <= 256 for side in box)
    assert box[0] * item % 16 == 0 and box[0] * item <= SWIZZLE_BYTES.get(swizzle, 256 * item)
    (ctypes.c_uint64 * 2).from_address(target)[:] = address, (rows - 1) * stride + width * item
    return 0


class FakeDriver:
    def __init__(self):
        self.launches = []
        self.storages = weakref.WeakSet()  # whose addresses were taken, for as long as they live
        self.argument_types = {}  # of the GEMMs' programs
        self.stream = 0
        self.stream_id = lambda stream: stream
        self.chunks = 0

    def owns(self, address, length=1):
        return any(0 <= address - each.data_ptr() <= each.nbytes() - length for each in self.storages)

    def launch(self, config, program, parameters, extra):
        config = cuda.CUlaunchConfig(_ptr=config.value)
        across, down = config.gridDimX, config.gridDimY
        assert 0 < across < 2**31 and 0 < down < 2**16 and config.sharedMemBytes <= MOST_SHARED_BYTES
        arguments = None
        if program in self.argument_types:
            assert across <= 8, "a grid's rows are its clusters"
            address = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))[0]
            kind = self.argument_types[program]
            arguments = kind.from_buffer_copy(kind.from_address(address))
            self.check(arguments)
        self.launches.append(Launch(program.name, across * down, arguments, int(config.hStream)))
        return 0

    def check(self, arguments):
        inputs = arguments.tokens, *arguments.weights
        maps = *(each.map for each in (*inputs, *arguments.products)), *(each.scale_map for each in inputs)
        for each in (*maps, *arguments.caster_maps):
            assert not each[0] or self.owns(*each[:2]), "a map leaves its allocation"
        matrices = *(each.matrix for each in (*inputs, *arguments.products)), arguments.training.transposed_copy
        addresses = [getattr(each, part) for each in matrices for part in ("floats", "values", "scales", "sources")]
        addresses += arguments.training.bias_gradient, arguments.expert_rows.bounds.data
        addresses += (each.data for each in arguments.operands)
        assert all(self.owns(address) for address in addresses if address), "an address has no live tensor"

    def get_stream_id(self, stream, number):
        number.value = self.stream_id(stream)
        return 0

    def zeroed_counters(self):
        self.chunks += 1
        return range(self.chunks << 20, (self.chunks << 20) + 4)


def forget_arguments():
    for cached in (
        operands.tokens_argument,
        operands._workspace_tokens,
        operands.weights_argument,
        operands._block_map,
        operands.product_argument,
        plain_layer._plan,
        steady._shared_parts,
    ):
        cached.cache_clear()


@contextlib.contextmanager
def installed():
    fake, data_ptr, gemm_source = FakeDriver(), torch.Tensor.data_ptr, launch.gemm_source

    def noted_data_ptr(tensor):
        fake.storages.add(tensor.untyped_storage())
        return data_ptr(tensor)

    def noted_source(problem, config):
        program = gemm_source(problem, config)
        fake.argument_types[program] = argument_type(problem, config)
        return program

    functions = {
        "cuTensorMapEncodeTiled": _encode_map,
        "cuLaunchKernelEx": fake.launch,
        "cuStreamIsCapturing": lambda *_: 0,
        "cuStreamGetId": fake.get_stream_id,
    }
    with (
        mock.patch.multiple(
            driver,
            function=functions.get,
            load=lambda program, *_: program,
            empty=lambda _, shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
            is_current=lambda _: True,
            current_stream=lambda _: fake.stream,
        ),
        mock.patch.multiple(counters, _zeroed_counters=fake.zeroed_counters, _taken={}, _unused={-1: []}),
        mock.patch.object(launch, "gemm_source", noted_source),
        mock.patch.object(planner, "sm_count", lambda _: SMS),
        mock.patch.object(torch.Tensor, "data_ptr", noted_data_ptr),
        mock.patch.object(dispatch, "is_hopper", lambda _: True),
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True)),
        no_launchers(),
    ):
        try:
            yield fake
        finally:
            forget_arguments()
