"""A frozen weight whose width is not a multiple of 16 is padded once, and keeps its shape."""

import copy

import fake_driver
import pytest
import safetensors.torch
import torch
from oracle import pickled

from fusedfp8 import FusedFP8Experts, FusedFP8Linear, FusedFP8MLP, Recipe, linear, quantize_weight
from fusedfp8._base.recipe import key_of

N, K = 256, 200
both_forms = pytest.mark.parametrize("transparent", [False, True])


@pytest.fixture
def on_kernels(device):
    """On the CPU, launches are checked and compute nothing."""
    if device == "cuda":
        yield device
    else:
        with fake_driver.installed():
            yield device


def copies_of_values(run):
    """The shapes that are copied. The torch op would hide them from a dispatch mode."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        run()
    return [each.input_shapes[0] for each in profile.events() if each.name == "aten::copy_"]


def loaded(layer, **options):
    other = FusedFP8Linear(K, N, device=layer.bias.device).freeze(layer._transparent)
    other.load_state_dict(layer.state_dict(), **options)
    return other


def assigned(layer):
    layer.weight.data = torch.randn_like(layer.weight) if layer._transparent else layer.weight.data
    return layer


ROUTES = {
    "freeze": lambda layer: layer,
    "deepcopy": copy.deepcopy,
    "pickle": pickled,
    "move": lambda layer: layer._apply(lambda each: each.clone(memory_format=torch.contiguous_format)),
    "load": loaded,
    "assign": lambda layer: loaded(layer, assign=True),
    "data": assigned,
}


@both_forms
@pytest.mark.parametrize("route", ROUTES)
@torch.no_grad()
def test_a_layer_s_weight_is_not_copied(on_kernels, route, transparent):
    layer = ROUTES[route](FusedFP8Linear(K, N, device=on_kernels).freeze(transparent))
    x = torch.randn(16, K, device=on_kernels)
    assert layer.weight.shape == (N, K) and [N, K] not in copies_of_values(lambda: layer(x))


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("token", "channel")])
def test_a_quantized_weight_is_not_copied(on_kernels, recipe):
    weight, x = quantize_weight(torch.randn(N, K, device=on_kernels), recipe), torch.randn(16, K, device=on_kernels)
    assert weight.shape == (N, K) and [N, K] not in copies_of_values(lambda: linear(x, weight))
    weight.data = weight.data.contiguous()
    assert [N, K] in copies_of_values(lambda: linear(x, weight))


@torch.no_grad()
def test_no_weight_of_an_mlp_or_of_experts_is_copied(on_kernels):
    x, ids = torch.randn(16, K, device=on_kernels), torch.zeros(16, 1, dtype=torch.int32, device=on_kernels)
    mlp, experts = FusedFP8MLP(K, 72, device=on_kernels).freeze(), FusedFP8Experts(3, K, 72, device=on_kernels).freeze()
    copies = copies_of_values(lambda: (mlp(x), experts(x, ids, ids.float())))
    assert not any(list(each.shape) in copies for each in (mlp.gate_up, mlp.down, *experts.parameters()))


@pytest.mark.gpu
def test_the_fake_has_the_kernel_s_strides():
    arguments = torch.randn(N, K, device="cuda"), key_of(Recipe())
    torch.library.opcheck(torch.ops.fusedfp8.quantize_weight.default, arguments, test_utils="test_faketensor")


@both_forms
def test_the_state_dict_is_contiguous_and_a_write_to_it_is_not_lost_unnoticed(on_kernels, transparent):
    layer, x = FusedFP8Linear(K, N, device=on_kernels).freeze(transparent), torch.randn(16, K, device=on_kernels)
    with torch.inference_mode():
        state = layer.state_dict()
    assert safetensors.torch.load(safetensors.torch.save(state))["weight"].shape == (N, K)
    layer(x)
    state["weight"].view(torch.uint8)[:3] = 0
    with pytest.raises(RuntimeError, match="pass it to load_state_dict"):
        layer(x)
    layer.load_state_dict(state)
    layer(x)
    assert not layer.state_dict()["weight"].view(torch.uint8)[:3].any()
