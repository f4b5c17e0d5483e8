"""The modules: standing in for torch's own, changing weights, and checkpoints."""

import copy

import oracle
import pytest
import torch
from oracle import FP8, assert_same_bits, pickled
from torch import nn
from torch.nn import functional

import fusedfp8
from fusedfp8 import FP8Tensor, FusedFP8Linear, FusedFP8MLP, epilogues, linear, prologues

M, N, K = 5, 320, 384
INTERMEDIATE = 256


def new_linear(device, kind=FusedFP8Linear):
    layer = kind(K, N, device=device, dtype=torch.bfloat16)
    layer.weight.data = oracle.weights(N, K, device)
    return layer


def new_mlp(device):
    mlp = FusedFP8MLP(K, INTERMEDIATE, eps=0.01, device=device, dtype=torch.bfloat16)
    nn.init.uniform_(mlp.norm_weight, 0.5, 4)
    return mlp


@pytest.fixture(params=[new_linear, new_mlp], ids=["linear", "mlp"])
def new(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["frozen", "float"])
def maybe_freeze(request):
    return lambda module: module.freeze() if request.param else module


@pytest.fixture
def x(device):
    return oracle.tokens(M, K, device)


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_state(module, expected):
    assert module.state_dict().keys() == expected.keys()
    for name, tensor in module.state_dict().items():
        assert_same_bits(tensor, expected[name])


@pytest.mark.parametrize("bias", [True, False])
def test_it_starts_as_nn_linear_does_and_loads_strictly_both_ways(bias):
    plain = nn.Linear(K, N, bias)
    torch.manual_seed(0)
    fused = FusedFP8Linear(K, N, bias)
    assert isinstance(fused, nn.Linear)
    assert_state(fused, plain.state_dict())
    for source, target in ((plain, fused), (fused, plain)):
        source.reset_parameters()
        target.load_state_dict(source.state_dict(), strict=True)
        assert_state(target, source.state_dict())


def test_a_converted_layer_gives_the_product_of_the_original(device, x, maybe_freeze):
    plain = new_linear(device, nn.Linear)
    before = snapshot(plain)
    oracle.assert_product(maybe_freeze(FusedFP8Linear.from_linear(plain))(x), x, plain.weight, plain.bias)
    assert_state(plain, before)


def test_from_linear_shares_parameters_and_mode(maybe_freeze):
    source = maybe_freeze(new_linear("cpu")).eval()
    fused = FusedFP8Linear.from_linear(source)
    assert fused.weight is source.weight and fused.bias is source.bias and not fused.training
    assert_state(fused, source.state_dict())


def test_freezing_keeps_only_fp8_and_its_scales(device):
    layer = new_linear(device)
    cast, bias = oracle.cast_weights(layer.weight.detach()), layer.bias
    assert layer.freeze().freeze() is layer
    assert_state(layer, {"weight": cast.data, "weight_scale_inv": cast.scale, "bias": bias})
    assert layer.state_dict()["weight"].untyped_storage().nbytes() == N * K
    assert layer.bias.requires_grad and not layer.weight.requires_grad


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_used_module_is_equal_and_independent(device, x, new, maybe_freeze, duplicate):
    module = maybe_freeze(new(device))
    expected, twin = module(x), duplicate(module)
    module.load_state_dict(new(device).state_dict())
    assert_same_bits(twin(x), expected)


@pytest.mark.parametrize("assign", [True, False])
def test_a_module_built_on_meta_loads_a_checkpoint(device, x, new, maybe_freeze, assign):
    source, module = maybe_freeze(new(device)), maybe_freeze(new("meta"))
    assert module(x.to("meta")).shape == source(x).shape
    (module if assign else module.to_empty(device=device)).load_state_dict(source.state_dict(), assign=assign)
    assert_same_bits(module(x), source(x))


def test_a_tied_weight_is_followed_until_freezing(device, x):
    embedding, head = nn.Embedding(N, K, device=device, dtype=torch.bfloat16), new_linear(device)
    head.weight = embedding.weight
    head(x)
    embedding.reset_parameters()
    oracle.assert_product(head(x), x, embedding.weight, head.bias)
    before = snapshot(embedding)
    head.freeze()
    assert_state(embedding, before)


def test_autocast_sets_a_linear_output_and_leaves_the_residual_stream(device, x):
    layer, mlp = new_linear(device).freeze(), new_mlp(device).freeze()
    with torch.autocast(device, torch.float16):
        out, stream = layer(x), mlp(x)
    assert out.dtype == torch.float16
    oracle.assert_product(out, x, FP8Tensor(layer.weight, layer.weight_scale_inv), layer.bias)
    assert_same_bits(stream, mlp(x))


def test_inference_mode_gives_the_same_bits(device, x, new, maybe_freeze):
    module = new(device)
    with torch.inference_mode():
        out = maybe_freeze(copy.deepcopy(module))(x.clone())
    assert_same_bits(out, maybe_freeze(module)(x))


def test_the_output_may_be_changed_in_place(device, x, new, maybe_freeze):
    module = maybe_freeze(new(device))
    expected = module(x).relu()
    assert_same_bits(module(x).relu_(), expected)


def fused_adamw_step(weight):
    weight.grad = torch.randn_like(weight)
    torch.optim.AdamW([weight], lr=0.01, fused=True).step()


def copy_into_data(weight):
    weight.data.copy_(weight.data.flip(0))


def merge_lora(weight):
    weight.data += torch.randn_like(weight[:, :4]) @ torch.randn_like(weight[:4]) / 64


@pytest.mark.parametrize("change", [fused_adamw_step, copy_into_data, merge_lora])
def test_a_changed_weight_is_never_stale(device, x, new, change):
    module, fresh = new(device), new(device)
    before = module(x)
    for weight in module.parameters():
        if weight.ndim == 2:
            change(weight)
    fresh.load_state_dict(module.state_dict())
    assert_same_bits(module(x), fresh(x))
    assert not torch.equal(module(x), before)


def test_a_frozen_module_loads_fp8_or_floats_in_place(device, new, maybe_freeze):
    module, source = new(device).freeze(), new("cpu")
    addresses = [tensor.data_ptr() for tensor in module.state_dict().values()]
    module.load_state_dict(maybe_freeze(source).state_dict())
    assert_state(module, source.freeze().state_dict())
    assert [tensor.data_ptr() for tensor in module.state_dict().values()] == addresses


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_follows_each_reload(new):
    x, module, a, b = oracle.tokens(M, K, "cuda"), *(new("cuda").freeze() for _ in range(3))
    module.load_state_dict(a.state_dict())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = module(x)
    for source in (a, b, a):
        module.load_state_dict(source.state_dict())
        graph.replay()
        assert_same_bits(out, source(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("assign", [True, False])
def test_a_ragged_checkpoint_loads_exactly_whatever_its_scales_are_stored_in(device, dtype, assign):
    layer = FusedFP8Linear(7168, 576, bias=False, device="meta").freeze().to_empty(device=device)
    values, scale = torch.randn(576, 7168, device=device).to(FP8), (torch.rand(5, 56) + 0.01).to(dtype)
    layer.load_state_dict({"weight": values, "weight_scale_inv": scale.to(device)}, assign=assign)
    assert_state(layer, {"weight": values, "weight_scale_inv": scale.float()})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight_scale_inv": torch.ones(3, 2)}, r"0\.weight_scale_inv must be \[2, 3\], not \[3, 2\]"),
        ({"0.weight_scale_inv": torch.ones(2, 3, dtype=torch.int32)}, r"0\.weight: scale must be FP32"),
        ({"0.weight": torch.ones(K, 256).to(FP8)}, r"0\.weight: .*shape must be \[256, 384\]"),
        ({"0.weight": torch.ones(256, K).to(torch.float8_e5m2)}, r"0\.weight: data must be torch.float8_e4m3fn"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_bad_checkpoint_is_named_and_changes_nothing(changes, message, strict):
    model, source = (nn.Sequential(FusedFP8Linear(K, 256).freeze()) for _ in range(2))
    before, state = snapshot(model), source.state_dict() | changes
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, strict=strict)
    assert_state(model, before)


def test_a_float_module_refuses_fp8_values(new):
    module = new("cpu")
    before = snapshot(module)
    with pytest.raises(RuntimeError, match=r"call freeze\(\)"):
        module.load_state_dict(new("cpu").freeze().state_dict(), strict=False)
    assert_state(module, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_dtype_cast_moves_fp8_values_and_scales_but_does_not_convert_them(device, new, dtype):
    model = nn.Sequential(new("cpu").freeze())
    expected = {name: t.to(dtype) if t.dtype == torch.bfloat16 else t for name, t in snapshot(model).items()}
    assert_state(model.to(device, dtype), expected)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}


def test_a_layer_takes_fp8_tokens(device, x):
    layer = new_linear(device)
    weight = layer.weight
    oracle.assert_product(layer.freeze()(fusedfp8.quantize(x)), x, weight, layer.bias)


def test_the_frozen_mlp_keeps_fp8_weights_and_a_float_norm(device):
    mlp = new_mlp(device)
    expected = {"norm_weight": mlp.norm_weight}
    for name, shape in (("gate_up", (2 * INTERMEDIATE, K)), ("down", (K, INTERMEDIATE))):
        cast = oracle.cast_weights(getattr(mlp, name).detach())
        assert cast.shape == shape
        expected |= {name: cast.data, f"{name}_scale_inv": cast.scale}
    assert_state(mlp.freeze(), expected)


@pytest.mark.parametrize("m", [M, 600])
@torch.no_grad()
def test_the_mlp_is_its_composition_and_near_the_float_mlp(device, maybe_freeze, m):
    x, mlp = oracle.tokens(m, K, device), new_mlp(device)
    gamma, gate_up, down = mlp.norm_weight, mlp.gate_up, mlp.down
    out = maybe_freeze(mlp)(x)

    first, second = (oracle.cast_weights(w) if mlp.frozen else w for w in (gate_up, down))
    inner = linear(x, first, prologue=prologues.rms_norm(gamma, 0.01), epilogue=epilogues.swiglu(), out_dtype=FP8)
    assert_same_bits(out, linear(inner, second, epilogue=epilogues.residual(x)))

    gate, up = (functional.rms_norm(x.double(), (K,), gamma.double(), 0.01) @ gate_up.double().T).chunk(2, 1)
    branch = (functional.silu(gate) * up) @ down.double().T
    # Against the branch alone, which the residual would hide. Gate, up and down may each be off by 6%, independently.
    assert ((out.double() - x - branch).norm(dim=1) / branch.norm(dim=1)).max() < 0.06 * 3**0.5


@pytest.mark.parametrize("leading", [(), (1, M), (2, 0)])
def test_the_mlp_takes_any_leading_dimensions(device, leading):
    mlp, x = new_mlp(device).freeze(), torch.randn(*leading, K, device=device).bfloat16()
    assert_same_bits(mlp(x), mlp(x.view(-1, K)).view(x.shape))
