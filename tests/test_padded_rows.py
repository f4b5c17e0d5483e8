"""A frozen weight whose width is not a multiple of 16 is contiguous, until `pad_rows` pads it once."""

import copy

import fake_driver
import pytest
import safetensors.torch
import torch
from oracle import assert_same_bits, pickled
from tiny_models import RAGGED, frozen, logits

from fusedfp8 import (
    FusedFP8Experts,
    FusedFP8Linear,
    FusedFP8MLP,
    Recipe,
    linear,
    load_pretrained,
    pad_rows,
    quantize_weight,
)
from fusedfp8._base.recipe import key_of
from fusedfp8._kernels.addressing import addressable, row_stride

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


def copies_made(run):
    """The heights of the matrices that are copied. The torch op would hide them from a dispatch mode."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        run()
    shapes = [each.input_shapes[0] for each in profile.events() if each.name == "aten::copy_"]
    return [shape[-2] for shape in shapes if len(shape) > 1]


def loaded(layer, **options):
    other = pad_rows(FusedFP8Linear(K, N, device=layer.bias.device)).freeze(layer._transparent)
    other.load_state_dict({key: each.contiguous() for key, each in layer.state_dict().items()}, **options)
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
    layer = ROUTES[route](pad_rows(FusedFP8Linear(K, N, device=on_kernels).freeze(transparent)))
    x = torch.randn(16, K, device=on_kernels)
    assert layer.weight.shape == (N, K) and N not in copies_made(lambda: layer(x))


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("token", "channel")])
def test_a_quantized_weight_is_not_copied(on_kernels, recipe):
    weight, x = quantize_weight(torch.randn(N, K, device=on_kernels), recipe), torch.randn(16, K, device=on_kernels)
    assert weight.data.is_contiguous() and N in copies_made(lambda: linear(x, weight))
    assert pad_rows(weight).shape == (N, K) and N not in copies_made(lambda: linear(x, weight))
    assert not weight.to("meta").data.is_contiguous()


@torch.no_grad()
def test_no_weight_of_an_mlp_or_of_experts_is_copied(on_kernels):
    x, ids = torch.randn(16, K, device=on_kernels), torch.zeros(16, 1, dtype=torch.int32, device=on_kernels)
    mlp, experts = FusedFP8MLP(K, 72, device=on_kernels).freeze(), FusedFP8Experts(3, K, 72, device=on_kernels).freeze()
    pad_rows(torch.nn.ModuleList([mlp, experts]))
    copies = copies_made(lambda: (mlp(x), experts(x, ids, ids.float())))
    assert not any(each.shape[-2] in copies for each in (mlp.gate_up, mlp.down, *experts.parameters()))


@pytest.mark.gpu
def test_the_fake_has_the_kernel_s_strides():
    arguments = torch.randn(N, K, device="cuda"), key_of(Recipe())
    torch.library.opcheck(torch.ops.fusedfp8.quantize_weight.default, arguments, test_utils="test_faketensor")


@both_forms
def test_without_pad_rows_a_weight_is_contiguous(on_kernels, transparent):
    layer = copy.deepcopy(FusedFP8Linear(K, N, device=on_kernels).freeze(transparent).to(on_kernels))
    assert layer.weight.view(-1).shape == (N * K,)
    assert safetensors.torch.load(safetensors.torch.save(layer.state_dict()))["weight"].shape == (N, K)


@both_forms
@torch.no_grad()
def test_padding_changes_no_bit_and_the_state_dict_is_the_layer_s_own_memory(device, transparent):
    layer, x = FusedFP8Linear(K, N, False, device).freeze(transparent), torch.randn(16, K, device=device)
    padded = pad_rows(copy.deepcopy(layer))
    assert_same_bits(padded(x), layer(x))
    for each in layer, padded:
        each.state_dict()["weight"].view(torch.uint8)[:3] = 0
        assert not each(x)[:, :3].any() and each(x)[:, 3].any()


@pytest.mark.parametrize(("kind", "sizes"), [("llama", RAGGED), ("gpt2", {"n_inner": K})])
def test_a_padded_model_is_saved(tmp_path, kind, sizes):
    model = frozen(kind, **sizes)
    expected = logits(model)
    pad_rows(model).save_pretrained(tmp_path)
    assert any(each.stride() in ((208, 1), (1, 208)) for each in model.state_dict().values())
    assert torch.equal(logits(load_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("width", [24, 20, 18, 17])
@pytest.mark.parametrize("start", [0, 1, 2, 8])
def test_the_copy_in_wide_words_keeps_every_byte(device, width, start):
    whole = torch.randint(256, (3, 5, start + width), dtype=torch.uint8, device=device)
    for view in whole[..., start:], whole[0, :, start:], whole[:, ::2, :width], whole[0].T:
        rows = addressable(view.view(torch.float8_e4m3fn))
        assert row_stride(rows) and torch.equal(rows.view(torch.uint8), view)


def test_pad_rows_refuses_anything_else():
    with pytest.raises(TypeError, match=r"weights must be an FP8Tensor or an nn\.Module, not Tensor"):
        pad_rows(torch.zeros(N, K))
