"""The host's half of a launch, on a driver that runs nothing. No GPU is needed."""

import gc

import fake_driver
import forcing
import oracle
import pytest
import torch
from workloads import WORKLOADS

import fusedfp8
from fusedfp8 import epilogues, linear, quantize, quantize_weight

LAUNCHES = {
    "fp8_tokens": 2,
    "input_gradient": 3,
    "weight_gradient": 3,
    "gated_training": 4,
    "weight_gradient_alone": 2,
    "moe": 5,
    "fp4_moe": 5,
    "moe_training": 12,
}
K = 256


@pytest.fixture
def fake():
    with fake_driver.installed() as installed:
        yield installed


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_legal_kernel_gets_a_launch_that_the_driver_takes(fake, name, monkeypatch):
    monkeypatch.setattr(forcing, "compile_all", list)
    for m in (1, 135):
        _, run, gradient = WORKLOADS[name](m, "cpu")
        for config, _, _ in forcing.on_every_kernel(run, gradient=gradient):
            assert any(config.name in launch.name for launch in fake.launches[-LAUNCHES.get(name, 1) :])


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_call_makes_its_launches_within_the_sm_limit_and_keeps_no_memory(fake, name, request):
    fusedfp8.set_sm_limit(5)
    run = WORKLOADS[name](600, "cpu").run
    gc.disable()  # memory in a cycle would stay until some later collection
    request.addfinalizer(gc.enable)
    run()
    inputs = set(fake.storages)
    fake.launches.clear()
    run()
    assert len(fake.launches) == LAUNCHES.get(name, 1)
    assert all(launch.ctas <= 5 for launch in fake.launches if launch.arguments)
    assert set(fake.storages) == inputs


@pytest.mark.parametrize("view", oracle.VIEWS.values(), ids=oracle.VIEWS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (7, 5, 10), (7, 392, 640), (600, 131, 523)])
def test_views_and_ragged_sizes_get_launches_that_the_driver_takes(fake, view, m, n, k):
    x, w = (view(torch.empty(rows, k, dtype=torch.bfloat16)).requires_grad_() for rows in (m, n))
    linear(x, w).backward(view(x.new_empty(m, n)))
    linear(*(fusedfp8.FP8Tensor(view(each.data), view(each.scale)) for each in (quantize(x), quantize_weight(w))))
    assert len(fake.launches) == 3 + 3


def test_a_kernel_never_reads_what_it_writes(fake):
    total, w = torch.zeros(K, K), quantize_weight(torch.ones(K, K))
    linear(total, total, total[0], epilogue=epilogues.residual(total), accumulate_into=total)
    fusedfp8.masked_linear(total[None], torch.ones(1, K, K), torch.tensor([K]), out=total[None])
    for _, _, arguments, _ in fake.launches[-2:]:
        read = (
            arguments.tokens.matrix.floats,
            arguments.weights[0].matrix.floats,
            *(each.data for each in arguments.operands[:2]),
        )
        assert arguments.products[0].matrix.floats not in read

    linear(total[:100], w, accumulate_into=total[100:200])
    assert fake.launches[-1].arguments.products[0].matrix.floats == total[100].data_ptr(), (
        "neighbours in a buffer need no copy"
    )
    linear(total[:100], w, accumulate_into=total[99:199])
    assert fake.launches[-1].arguments.products[0].matrix.floats != total[99].data_ptr()


def test_autograd_learns_of_a_kernels_write(fake):
    scale, total = torch.ones((), requires_grad=True), torch.zeros(4, K)
    loss = (scale * total).sum()
    linear(torch.ones(4, K), torch.ones(K, K), accumulate_into=total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
