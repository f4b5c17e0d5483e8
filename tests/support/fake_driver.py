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
from fusedfp8._launch import chain, counters, launch, operands, plain_layer, planner, steady
from fusedfp8._planning.arguments import Matrix
from fusedfp8._planning.card import MENU_CARD
from fusedfp8._planning.source import argument_type, chain_source
from fusedfp8._torch_ops import dispatch

MOST_SHARED_BYTES = 227 * 1024
IDS = cuda.CUlaunchAttributeID
ITEM_BYTES = {kind: size for size, kind in tensor_map.TYPES.items()}
SWIZZLE_BYTES = {kind: size for size, kind in tensor_map.SWIZZLES.items()}


class Launch(NamedTuple):
    name: str
    ctas: int
    arguments: Any  # of a GEMM, or the matrix of a row pass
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


def _attributes(config):
    """By their ids. The binding shows none for a config that it did not make. Each takes 72 bytes."""
    first = ctypes.c_void_p.from_address(config.getPtr() + 40).value
    attributes = [cuda.CUlaunchAttribute(_ptr=first + 72 * index) for index in range(config.numAttrs)]
    return {each.id: each.value for each in attributes}


class FakeDriver:
    def __init__(self):
        self.launches = []
        self.chains = []  # of those that are chains, each step's arguments
        self.storages = weakref.WeakSet()  # whose addresses were taken, for as long as they live
        self.argument_types = {}  # of the GEMMs' programs
        self.step_types = {}  # likewise of each step of the chains'
        self.stream = 0
        self.is_green = False
        self.stream_id = lambda stream: stream
        self.chunks = 0

    def owns(self, address, length=1):
        return any(0 <= address - each.data_ptr() <= each.nbytes() - length for each in self.storages)

    def launch(self, config, program, parameters, extra):
        packed = ctypes.create_string_buffer(config)
        config = cuda.CUlaunchConfig(_ptr=ctypes.addressof(packed))
        across, down = config.gridDimX, config.gridDimY
        assert 0 < across < 2**31 and 0 < down < 2**16 and config.sharedMemBytes <= MOST_SHARED_BYTES
        attributes = _attributes(config)
        overlap = attributes[IDS.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION]
        assert overlap.programmaticStreamSerializationAllowed
        if cluster := attributes.get(IDS.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION):
            assert (cluster.clusterDim.x, cluster.clusterDim.y, cluster.clusterDim.z) == (across, 1, 1)
        arguments, steps, address = None, [], ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))[0]
        if program in self.argument_types:
            assert across <= 8, "a grid's rows are its clusters"
            kind = self.argument_types[program]
            arguments = kind.from_buffer_copy(kind.from_address(address))
            self.check(arguments)
        elif "row_pass" in program.name:
            arguments = Matrix.from_buffer_copy(Matrix.from_address(address))
            assert all(self.owns(each) for each in (arguments.floats, arguments.values, arguments.scales))
        for kind in self.step_types.get(program, ()):
            steps.append(kind.from_buffer_copy(kind.from_address(address)))
            self.check(steps[-1])
            address += -(-ctypes.sizeof(kind) // 64) * 64
        if steps:
            self.chains.append(steps)
            assert attributes[IDS.CU_LAUNCH_ATTRIBUTE_COOPERATIVE].cooperative
            assert down <= MENU_CARD.clusters[across - 1], "the grid of a chain must be resident"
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

    def noted_chain_source(kernel):
        fake.step_types[chain_source(kernel)] = [*map(argument_type, kernel.problems, kernel.configs)]
        return chain_source(kernel)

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
            is_green=lambda _: fake.is_green,
            current_stream=lambda _: fake.stream,
        ),
        mock.patch.multiple(counters, _zeroed_counters=fake.zeroed_counters, _taken={}, _unused={-1: []}),
        mock.patch.object(launch, "gemm_source", noted_source),
        mock.patch.object(chain, "chain_source", noted_chain_source),
        mock.patch.object(planner, "card_of", lambda _: MENU_CARD),
        mock.patch.object(torch.Tensor, "data_ptr", noted_data_ptr),
        mock.patch.object(dispatch, "is_hopper", lambda _: True),
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True)),
        no_launchers(),
    ):
        try:
            yield fake
        finally:
            forget_arguments()
