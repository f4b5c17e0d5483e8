"""Other streams, threads, graphs and kernels, at the same time as ours or just before it."""

import contextlib
import ctypes
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import chains
import oracle
import pytest
import torch
from cuda.bindings import driver as cuda
from forcing import casting_apart, on_every_kernel, one_of_each_family
from workloads import WORKLOADS, differing

import fusedfp8
from fusedfp8 import linear
from fusedfp8._calls.call import Weight
from fusedfp8._calls.chain_call import flatten_returned, one_by_one
from fusedfp8._jit import driver
from fusedfp8._jit.render import Program
from fusedfp8._launch.steps import launch_once
from fusedfp8._torch_ops import dispatch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("never_apart")]  # most hazards are the shared pass's

SIZE, HOG_BYTES, PER_THREAD_STREAM = 1024, 200 << 10, 2

# Fills its SMs' shared memory until it is told to stop, and says whether it was. It gives up after some seconds.
HOG = """
extern "C" __global__ void hog(volatile int* flags) {
    atomicAdd((int*)flags + 1, 1);
    for (long long start = clock64(); !flags[0] && clock64() - start < 20000000000ll;) {}
    if (!flags[0]) flags[2] = 1;
}
"""


@pytest.fixture(params=WORKLOADS.values(), ids=WORKLOADS)
def build(request):
    return lambda m: request.param(m, "cuda")


@pytest.mark.parametrize("limit", [1, 2, 77])
def test_sm_limits(build, limit):
    fusedfp8.set_batch_invariant(True)
    runs = [build(m).run for m in (1, 70, 3000)]
    expected = [run() for run in runs]
    fusedfp8.set_sm_limit(limit)
    assert [int(differing(run(), each)) for run, each in zip(runs, expected)] == [0, 0, 0]


@pytest.mark.parametrize("limit", [1, 2, 77])
@pytest.mark.parametrize("frozen", [True, False])
def test_sm_limits_that_change_the_split(limit, frozen):
    fusedfp8.set_sm_limit(limit)
    w = oracle.weights(SIZE, SIZE, "cuda")
    for m in (1, 70, 3000):
        x = oracle.tokens(m, SIZE, "cuda")
        oracle.assert_product(linear(x, oracle.cast_weights(w) if frozen else w), x, w)


def test_it_finishes_while_another_stream_holds_sms(build):
    runs = [build(m).run for m in (1, 200, 8192)]
    expected = [run() for run in runs]
    flags, stop = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.ones(1, dtype=torch.int32, device="cuda")
    pointer = ctypes.c_void_p(flags.data_ptr())
    hog = Program("hog", HOG)
    driver.load(hog, 0, HOG_BYTES)
    other, ours = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(ours):
        # Allocating, or loading a kernel, can wait for the whole card.
        results = [run() for run in runs]
        del results
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            launch_once(hog, 0, [pointer], 20, 1, HOG_BYTES)
        while flags.tolist()[1] < 20:
            pass
        results = [run() for run in runs]
        flags[:1].copy_(stop)
    torch.cuda.synchronize()
    assert flags[2] == 0, "the GEMMs waited for the other stream"
    assert sum(map(differing, results, expected)) == 0


def test_two_threads_on_two_streams(build):
    run = build(700).run
    expected = run()
    torch.cuda.synchronize()

    def on_a_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(sum(differing(run(), expected) for _ in range(200)))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on_a_stream, range(2))) == [0, 0]


def test_three_threads_on_their_per_thread_default_streams(build):
    run = build(700).run
    expected = run()
    torch.cuda.synchronize()
    together = threading.Barrier(3)

    def on_the_same_handle(_):
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD_STREAM)),
            torch.cuda.use_mem_pool(pools.pop()),  # torch's allocator takes the three for one stream
            torch.autograd.set_multithreading_enabled(False),
        ):
            together.wait()
            torch.cuda._sleep(50_000_000)  # so that the launches queue up, and then overlap
            return int(sum(differing(run(), expected) for _ in range(50)))

    pools = list(kept := [torch.cuda.MemPool() for _ in range(3)])
    with ThreadPoolExecutor(len(kept)) as pool:
        assert list(pool.map(on_the_same_handle, range(3))) == [0, 0, 0]


@pytest.mark.parametrize("way", ["its stream", "its default stream"])
def test_a_launch_under_a_green_context_stays_inside_it(way):
    checked, sms = driver.checked, 16
    x, w = oracle.tokens(700, SIZE, "cuda"), oracle.cast_weights(oracle.weights(SIZE, SIZE, "cuda"))
    inputs = x, x[:5]
    expected, seen = [linear(each, w) for each in inputs], torch.zeros(256, dtype=torch.int32, device="cuda")

    @fusedfp8.epilogue(cuda='unsigned sm; asm("mov.u32 %0, %smid;" : "=r"(sm)); return sm;')
    def sm_id(x):
        return x

    def sms_used():
        ids = linear(x, w, epilogue=sm_id(), out_dtype=torch.float32).long().flatten()
        return int(seen.zero_().index_fill_(0, ids, 1).sum())

    assert sms_used() > sms
    steps = chains.block(5, "cuda")
    apart = flatten_returned(steps, one_by_one(steps, dispatch.linear))
    card = checked(cuda.cuDeviceGetDevResource(0, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    part = checked(cuda.cuDevSmResourceSplitByCount(1, card, 0, sms))
    flags = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = checked(cuda.cuGreenCtxCreate(checked(cuda.cuDevResourceGenerateDesc(part, 1)), 0, flags))
    with contextlib.ExitStack() as inside:
        if way == "its stream":
            stream = checked(cuda.cuGreenCtxStreamCreate(green, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
            inside.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(int(stream))))
        else:
            checked(cuda.cuCtxPushCurrent(checked(cuda.cuCtxFromGreenCtx(green))))
            inside.callback(cuda.cuCtxPopCurrent)
        assert 1 < sms_used() <= sms
        assert differing([linear(each, w) for each in inputs], expected) == 0
        with chains.forced(4):  # whose grid would not fit
            assert differing(chains.run(steps), apart) == 0


def test_a_first_launch_on_a_thread_with_no_context(build):
    run = build(5).run
    with ThreadPoolExecutor(1) as pool:
        assert differing(pool.submit(run).result(), run()) == 0


def assert_graphs_replay_at_once(runs, expected, rounds):
    graphs, results = [], []
    for run in runs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append([run() for _ in range(20)])
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(rounds):
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert sum(differing(one, each) for outputs, each in zip(results, expected) for one in outputs) == 0


def test_two_graphs_from_one_stream_replay_at_once(build):
    runs = [build(700).run for _ in range(2)]
    assert_graphs_replay_at_once(runs, [run() for run in runs], rounds=10)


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
        count = 0
        for _ in range(3):
            square.neg_()
            graph.replay()
            square.neg_()
            graph.replay()
            count += (result != expected).sum()
        return count

    for config, split, count in on_every_kernel(run, one_of_each_family):
        assert count == 0, f"{config.name}, split {split}"


# ---- Chains, which wait for their whole grid


@pytest.fixture
def two_chains():
    """With their results. Each takes most of the card."""
    pair = [chains.CHAINS["block of several waves"](7, "cuda") for _ in range(2)]
    with chains.forced(4):
        expected = [chains.run(steps) for steps in pair]
        torch.cuda.synchronize()
        yield pair, expected


def test_two_threads_run_chains_on_two_streams(two_chains):
    def on_a_stream(steps, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # so that the launches queue up
            return int(sum(differing(chains.run(steps), expected) for _ in range(100)))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on_a_stream, *two_chains)) == [0, 0]


def test_two_graphs_of_chains_replay_at_once(two_chains):
    pair, expected = two_chains
    assert_graphs_replay_at_once([lambda steps=steps: chains.run(steps) for steps in pair], expected, rounds=20)


@pytest.mark.parametrize("limit", [None, 100])
def test_a_chain_beside_a_stream_that_holds_sms(two_chains, limit):
    """It waits until the SMs are free, unless a limit tells that they are taken."""
    steps, hog = two_chains[0][0], Program("hog", HOG)
    fusedfp8.set_sm_limit(limit)
    flags, stop = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.ones(1, dtype=torch.int32, device="cuda")
    driver.load(hog, 0, HOG_BYTES)
    holder, ours, watcher = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(ours):
        expected = chains.run(steps)
        chains.run(steps)  # so that the next one allocates nothing
    torch.cuda.synchronize()
    with torch.cuda.stream(holder):
        launch_once(hog, 0, [ctypes.c_void_p(flags.data_ptr())], 30, 1, HOG_BYTES)
    with torch.cuda.stream(watcher):
        while flags.tolist()[1] < 30:
            pass
    with torch.cuda.stream(ours):
        result = chains.run(steps)
    time.sleep(0.05)
    with torch.cuda.stream(ours if limit else watcher):
        flags[:1].copy_(stop)
    torch.cuda.synchronize()
    assert flags[2] == 0 and differing(result, expected) == 0


def test_a_chain_reads_nothing_before_the_previous_kernel_has_written_it():
    steps, square = chains.mlp(9, "cuda", SIZE, SIZE // 2), oracle.tokens(SIZE, SIZE, "cuda")
    w = oracle.cast_weights(oracle.weights(SIZE, SIZE, "cuda"))

    def run(pause):
        frozen = fusedfp8.quantize_weight(linear(square, w))
        pause()
        x = steps.x
        for _ in range(3):  # a chain lets the next one start early too
            (x,) = chains.run([steps[0]._replace(x=x, weights=[Weight(frozen.data, frozen.scale)]), steps[1]])
            pause()
        return x

    with chains.forced(2):
        expected, graph = run(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = run(lambda: None)
    for _ in range(6):
        square.neg_()
        graph.replay()
    assert torch.equal(result, expected)


def test_layers_that_cast_apart_read_each_other_s_products():
    fusedfp8.set_batch_invariant(True)
    x, w = (
        oracle.tokens(200, SIZE, "cuda"),
        fusedfp8.quantize_weight(torch.randn(SIZE, SIZE, device="cuda") / SIZE**0.5),
    )

    def run():
        return functools.reduce(linear, [w] * 16, x)

    expected = run()
    with casting_apart(True):
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # eager launches are too far apart to overlap
            out = run()
    for _ in range(100):
        graph.replay()
        oracle.assert_same_bits(out, expected)
