"""Over 100,000 launches across every kernel family, beside another stream's memory traffic."""

import itertools

import chains
import pytest
import torch
from forcing import on_every_kernel, one_of_each_family
from workloads import WORKLOADS, differing

pytestmark = pytest.mark.gpu

CALLS, REPLAYS, LEAST_LAUNCHES = 8, 50, 100_000


def test_no_bit_differs_while_two_inputs_alternate():
    traffic, other, launches = torch.zeros(2, 1 << 26, device="cuda"), torch.cuda.Stream(), 0
    ours, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    graphs = []
    for name, build in WORKLOADS.items():
        pair = [build(601, "cuda") for _ in range(2)]
        torch.cuda.synchronize()

        def soak(pair=pair):
            expected = [torch.stack(each * (CALLS // 2)) for each in zip(*(each.run() for each in pair))]
            count, graph = torch.zeros((), dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
            graph.capture_begin(pool)  # eager launches are too far apart to overlap
            results = [pair[call % 2].run() for call in range(CALLS)]
            for outputs, each in zip(zip(*results), expected):
                count += (torch.stack(outputs) != each).sum()
            graph.capture_end()
            graphs[:] = [graph]  # a pool lives only while a graph uses it
            for replay in range(REPLAYS):
                if replay % 2 == 0:
                    with torch.cuda.stream(other):
                        traffic[0].copy_(traffic[1])
                graph.replay()
            torch.cuda.synchronize()
            return int(count)

        with torch.cuda.stream(ours):
            for config, split, count in on_every_kernel(soak, one_of_each_family, pair[0].gradient):
                assert count == 0, f"{name}: {config.name}, split {split}"
                launches += CALLS * REPLAYS
    print(f"{launches} launches of the kernels under test")
    assert launches >= LEAST_LAUNCHES


def test_no_bit_of_a_chain_differs_while_two_inputs_alternate():
    traffic, other, ours = torch.zeros(2, 1 << 26, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    names = "block", "ragged block", "block of several waves", "mlp"
    for name, m, cluster in itertools.product(names, (3, 32), (2, 8)):
        pair = [chains.CHAINS[name](m, "cuda") for _ in range(2)]
        torch.cuda.synchronize()
        with torch.cuda.stream(ours), chains.forced(cluster):
            expected = [chains.run(steps) for steps in pair]
            count, graph = torch.zeros((), dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
            graph.capture_begin()
            results = [chains.run(pair[call % 2]) for call in range(CALLS)]
            count += sum(differing(result, expected[call % 2]) for call, result in enumerate(results))
            graph.capture_end()
            for replay in range(2 * REPLAYS):
                if replay % 2 == 0:
                    with torch.cuda.stream(other):
                        traffic[0].copy_(traffic[1])
                graph.replay()
            assert int(count) == 0, f"{name}, {m} tokens, clusters of {cluster}"
