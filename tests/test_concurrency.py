"""Other streams, threads, graphs and kernels, at the same time as ours or just before it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from forcing import on_every_kernel, one_of_each_family

import fusedfp8
from fusedfp8 import linear
from fusedfp8._jit.driver import Launcher
from fusedfp8._jit.render import Source

pytestmark = pytest.mark.gpu

SIZE = 1024

# Fills its SMs' shared memory until it is told to stop, and says whether it was. It gives up after some seconds.
HOG = """
extern "C" __global__ void hog(volatile int* flags) {
    atomicAdd((int*)flags + 1, 1);
    for (long long start = clock64(); !flags[0] && clock64() - start < 20000000000ll;) {}
    if (!flags[0]) flags[2] = 1;
}
"""


@pytest.fixture(params=["frozen", "float"])
def w(request):
    w = oracle.weights(SIZE, SIZE, "cuda")
    return oracle.cast_weights(w) if request.param == "frozen" else w


@pytest.mark.parametrize("limit", [1, 2, 77])
def test_sm_limits(w, limit):
    fusedfp8.set_sm_limit(limit)
    for m in (1, 70, 3000):
        x = oracle.tokens(m, SIZE, "cuda")
        oracle.assert_product(linear(x, w), x, w)


def test_it_finishes_while_another_stream_holds_sms(w):
    inputs = [oracle.tokens(m, SIZE, "cuda") for m in (1, 200, 8192)]
    expected = [linear(x, w) for x in inputs]
    flags, stop = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.ones(1, dtype=torch.int32, device="cuda")
    pointer = ctypes.c_void_p(flags.data_ptr())
    hog = Launcher(Source("hog", HOG), 0, [pointer], grid=(20, 1), threads=1, shared_bytes=200 << 10)
    other, ours = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(ours):
        # Allocating, or loading a kernel, can wait for the whole card.
        results = [linear(x, w) for x in inputs]
        del results
        torch.cuda.synchronize()
        hog(other.cuda_stream)
        while flags.tolist()[1] < 20:
            pass
        results = [linear(x, w) for x in inputs]
        flags[:1].copy_(stop)
    torch.cuda.synchronize()
    assert flags[2] == 0, "the GEMMs waited for the other stream"
    for result, each in zip(results, expected):
        oracle.assert_same_bits(result, each)


def test_two_threads_on_two_streams(w):
    inputs = [oracle.tokens(700, SIZE, "cuda") for _ in range(2)]
    expected = [linear(x, w) for x in inputs]
    torch.cuda.synchronize()

    def differing(x, each):
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(sum((linear(x, w) != each).sum() for _ in range(200)))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(differing, inputs, expected)) == [0, 0]


def test_a_first_launch_on_a_thread_with_no_context(w):
    x = oracle.tokens(5, SIZE, "cuda")
    with ThreadPoolExecutor(1) as pool:
        oracle.assert_product(pool.submit(linear, x, w).result(), x, w)


def test_two_graphs_from_one_stream_replay_at_once(w):
    inputs, graphs, results = [oracle.tokens(700, SIZE, "cuda") for _ in range(2)], [], []
    expected = [linear(x, w) for x in inputs]
    for x in inputs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append([linear(x, w) for _ in range(20)])
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for outputs, each in zip(results, expected):
            oracle.assert_same_bits(torch.stack(outputs), each.expand(20, -1, -1))


@pytest.mark.parametrize("m", [9, SIZE])
def test_nothing_is_read_before_the_previous_kernel_has_written_it(m):
    # Our own kernels let their successor start early. Here they write its tokens, its weight and its scales.
    x, square = oracle.tokens(m, SIZE, "cuda"), oracle.tokens(SIZE, SIZE, "cuda")
    w = oracle.cast_weights(oracle.weights(SIZE, SIZE, "cuda"))

    def chain(pause):
        weight = linear(square, w)
        pause()
        frozen = fusedfp8.quantize_weight(weight)
        pause()
        first = linear(x, frozen)
        pause()
        return linear(first, frozen)

    def run():
        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # eager launches are too far apart to overlap
            result = chain(lambda: None)
        differing = 0
        for _ in range(3):
            square.neg_()
            graph.replay()
            square.neg_()
            graph.replay()
            differing += (result != expected).sum()
        return differing

    for config, split, differing in on_every_kernel(run, one_of_each_family):
        assert differing == 0, f"{config.name}, split {split}"
