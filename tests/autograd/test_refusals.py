"""A derivative that the library cannot give is an error, never a zero or the derivative of the cast."""

import pytest
import torch
from torch.autograd import forward_ad

from fusedfp8 import FusedFP8Experts, FusedFP8Linear, FusedFP8MLP, linear

K = 128


class Routed(FusedFP8Experts):
    def forward(self, x):
        return super().forward(x, x.new_zeros(len(x), 1, dtype=torch.int32), x.new_ones(len(x), 1))


@pytest.fixture(params=[FusedFP8Linear, FusedFP8MLP, lambda *sizes: Routed(2, *sizes)], ids=["linear", "mlp", "moe"])
def layer(request, device):
    return request.param(K, K).to(device).freeze().requires_grad_(False)


@pytest.fixture
def x(device):
    return torch.randn(8, K, device=device)


def test_forward_mode_raises(layer, x):
    expected = layer(x)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    with forward_ad.dual_level(), torch.no_grad():
        assert torch.equal(layer(x), expected)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            layer(forward_ad.make_dual(x, x))


def test_forward_mode_raises_for_a_tensor_that_is_written_into(x):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        linear(forward_ad.make_dual(x, x), x.new_ones(K, K), accumulate_into=torch.zeros_like(x))


def test_a_graph_that_was_exported_without_gradients_runs_and_has_no_backward_pass(layer, x):
    out = torch.export.export(layer, (x,)).module()(x.clone().requires_grad_())
    assert torch.equal(out, layer(x))
    with pytest.raises(NotImplementedError, match="traced without gradients"):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_functional_gradients_raise(layer, x, compiled, fresh_compiler):
    gradient = torch.func.grad(lambda x: layer(x).sum())
    with pytest.raises(RuntimeError, match="functorch transforms"):
        (torch.compile(gradient, backend="aot_eager") if compiled else gradient)(x)


@pytest.mark.parametrize("build", [FusedFP8Linear, FusedFP8MLP])
def test_a_second_derivative_raises(build, x):
    loss = build(K, K).to(x)(x.requires_grad_()).sum()
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("bias", [False, True])
def test_a_frozen_weight_that_asks_for_a_gradient_is_named(x, bias):
    layer = FusedFP8Linear(K, K, bias).to(x).freeze().requires_grad_()
    out = layer(x)
    with pytest.raises(NotImplementedError, match="an FP8 weight with requires_grad"):
        out.sum().backward()
    assert layer.weight.grad is None
