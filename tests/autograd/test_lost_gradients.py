"""A gradient arrives where it was asked for, or something raises."""

import copy

import pytest
import torch
from oracle import FP8, assert_same_bits
from torch.utils.checkpoint import checkpoint

import fusedfp8
from fusedfp8 import FusedFP8Experts, FusedFP8MLP, linear


@pytest.fixture
def leaves():
    return [torch.randn(shape, requires_grad=True) for shape in ((8, 128), (128, 128), (128, 128))]


def reentrant(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=True)


def through_experts(x, weight):
    ids, scores = torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1)
    return fusedfp8.moe(x, torch.randn(1, 256, 128), weight[None], ids, scores)


USES = {
    "linear": linear,
    "dequantize": lambda x, weight: x.dequantize() @ weight,
    "moved": lambda x, weight: linear(x.to("cpu"), weight),
    "moe": through_experts,
    "another region": lambda x, weight: reentrant(lambda x: linear(x, weight), x),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_fp8_tensor_cannot_leave_a_reentrant_checkpoint_or_enter_one_alone(leaves, use):
    x, first, second = leaves
    left = reentrant(lambda x: linear(x, first, out_dtype=FP8), x)
    with pytest.raises(RuntimeError, match=r"leaves a reentrant checkpoint.*use_reentrant=False"):
        use(left, second)
    with pytest.raises(RuntimeError, match="enters a reentrant checkpoint"):
        reentrant(lambda inner: use(inner, second), linear(x, first, out_dtype=FP8))


@pytest.mark.parametrize(
    "run",
    [
        lambda x, first, second: reentrant(linear, linear(x, first, out_dtype=FP8), second),
        lambda x, first, second: reentrant(lambda x: linear(linear(x, first, out_dtype=FP8), second), x),
        lambda x, first, second: linear(checkpoint(linear, x, first, out_dtype=FP8, use_reentrant=False), second),
    ],
    ids=["enters beside a tensor", "stays inside", "not reentrant"],
)
def test_otherwise_it_gets_its_gradient(leaves, run):
    x, first, second = leaves
    expected = torch.autograd.grad(linear(linear(x, first, out_dtype=FP8), second).sum(), leaves)
    run(*leaves).sum().backward()
    for leaf, gradient in zip(leaves, expected):
        assert_same_bits(leaf.grad, gradient)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_crosses_freely(leaves, mode):
    x, first, second = leaves
    with mode():
        left = reentrant(lambda x: linear(x, first, out_dtype=FP8), x)
        assert_same_bits(reentrant(linear, left, second), linear(linear(x, first, out_dtype=FP8), second))


@pytest.mark.parametrize("names", [("gate_up", "down"), ("down",)])
@pytest.mark.parametrize("compiled", [False, True])
def test_an_mlp_adds_to_its_buffers(names, compiled, fresh_compiler):
    plain, x = FusedFP8MLP(128, 256), torch.randn(20, 128)
    mlp = copy.deepcopy(plain)
    mlp.weight_grad_into = {name: torch.ones_like(getattr(mlp, name)) for name in names}
    for run in (plain, torch.compile(mlp, fullgraph=True, backend="aot_eager") if compiled else mlp):
        run(x).sum().backward()
    for name, parameter in mlp.named_parameters():
        expected = getattr(plain, name).grad
        if name in names:
            assert parameter.grad is None
            assert_same_bits(mlp.weight_grad_into[name], 1 + expected)
        else:
            assert_same_bits(parameter.grad, expected)


def test_buffers_that_would_be_ignored_are_refused():
    mlp, buffer = FusedFP8MLP(128, 256), torch.zeros(128, 256)
    for mlp.weight_grad_into in (buffer, {"norm_weight": buffer}):
        with pytest.raises(TypeError, match="weight_grad_into must be a dict"):
            mlp(torch.randn(2, 128))
    with pytest.raises(TypeError, match=r"weight_grad_into is for .* not for FusedFP8Experts"):
        FusedFP8Experts(2, 128, 128).weight_grad_into = buffer
