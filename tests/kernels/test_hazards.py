"""Hazards that apply to every kind of call. Those that could hang are in `isolated/`."""

import gc

import oracle
import pytest
import torch
from processes import ROOT, run_python
from workloads import WORKLOADS, differing

import fusedfp8


@pytest.fixture(params=WORKLOADS.values(), ids=WORKLOADS)
def build(request):
    return request.param


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["concurrency", "soak"])
def test_in_a_process_of_its_own(name):
    output = run_python(
        "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", ROOT / f"tests/kernels/isolated/{name}.py", seconds=590
    )
    print(output[-500:])
    assert " passed" in output


@pytest.mark.parametrize("m", [25, 600])
def test_a_nan_and_an_inf_stay_in_their_rows(device, build, m):
    x, run, _ = build(m, device)
    clean = run()[0]
    x[1, 200], x[2, -1] = float("nan"), float("inf")
    oracle.poison_free_memory(device)
    out = run()[0]
    assert not out[1:3].isfinite().any()
    out[1:3] = clean[1:3]
    oracle.assert_same_bits(out, clean)


@pytest.mark.parametrize("magnitude", [0, 2.0**-33, 2.0**-83, 2.0**100])
@pytest.mark.parametrize("name", ["frozen", "float", "whole_rows", "wide_blocks", "grouped", "masked"])
def test_the_magnitude_of_x_changes_only_the_exponents(device, name, magnitude):
    x, run, _ = WORKLOADS[name](70, device)
    at_one = run()[0]
    x.mul_(magnitude)
    assert torch.equal(run()[0], at_one * magnitude)


def test_batch_invariant_bits_do_not_depend_on_the_sm_count(device, build):
    fusedfp8.set_batch_invariant(True)
    run = build(33, device).run
    expected = run()
    fusedfp8.set_sm_limit(3)
    assert differing(run(), expected) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("m", [25, 600])
def test_a_captured_call_follows_its_input_with_no_host_sync(build, m):
    x, run, _ = build(m, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a sync would raise
        captured = run()
    for _ in range(2):
        x.copy_(x.flip(0))
        graph.replay()
        assert differing(captured, run()) == 0


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_call_runs_on_its_tensors_device_and_not_the_current_one(build):
    run = build(600, "cuda:1").run
    with torch.cuda.device(1):
        expected = run()
    with torch.cuda.device(0):
        assert differing(run(), expected) == 0 and torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_scratch_grows_no_faster_than_the_tokens_and_nothing_stays(build):
    def peak(m):
        run = build(m, "cuda").run
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with torch.autograd.set_multithreading_enabled(False):  # autograd's thread lets go of its tensors late
            run()
        after = torch.cuda.memory_stats()
        assert after["requested_bytes.all.current"] == before
        return after["requested_bytes.all.peak"] - before

    assert peak(40960) <= 10.5 * peak(4096)
