"""The recipes other than the default, in every kind of call."""

import copy
import functools

import oracle
import pytest
import torch
from forcing import gpu_activity, on_every_kernel, one_of_each_family
from oracle import FP8, assert_same_bits

import fusedfp8
from fusedfp8 import FP8Tensor, Recipe, epilogues, linear, prologues, quantize, quantize_weight

RECIPES = {
    "pow2": Recipe(power_of_two=True),
    "256": Recipe(block_k=256),
    "token": Recipe("token", "channel"),
    "token,256,pow2": Recipe("token", "channel", 256, True),
}
N, K = 392, 640  # an odd number of blocks


@pytest.fixture(params=RECIPES.values(), ids=RECIPES)
def recipe(request):
    return request.param


def by_definition(x, rows, recipe):
    """Block by block, sharing no code with the reference."""
    width = x.shape[1] if recipe.activations == "token" else recipe.block_k
    rows = 1 if recipe.activations == "token" else rows
    blocks = [[block.float() for block in band.split(width, 1)] for band in x.cpu().split(rows)]
    scale = torch.tensor([[block.abs().max().clamp(min=2.0**-100) for block in band] for band in blocks]) * (1 / 448)
    if recipe.power_of_two:
        fraction, exponent = scale.frexp()
        scale = scale.where(fraction == 0.5, 2.0 ** exponent.double()).float()
    bands = [torch.cat([block * (1 / each) for block, each in zip(band, row)], 1) for band, row in zip(blocks, scale)]
    return FP8Tensor(torch.cat(bands).clamp(-448, 448).to(FP8), scale, recipe)


@pytest.mark.parametrize(("dtype", "k"), [(torch.bfloat16, 4480), (torch.float16, 192), (torch.float32, 523)])
def test_the_casts_follow_the_definition_bit_for_bit(device, recipe, dtype, k):
    x = oracle.gradients(131, k, device, dtype)
    x[0], x[1], x[2] = 0, 0, 0
    x[1, 0], x[2, 0] = 448, 448 * (1 + torch.finfo(dtype).eps)  # a scale on a power of two, and just past it
    assert_same_bits(quantize(x, recipe), by_definition(x, 1, recipe))
    assert_same_bits(quantize_weight(x, recipe), by_definition(x, 128, recipe))
    assert_same_bits(quantize_weight(torch.stack([x, 3 * x]), recipe).scale[1], by_definition(3 * x, 128, recipe).scale)


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2048, 192), (4096, 1376), (5, 10)])
@pytest.mark.parametrize("frozen", [True, False])
def test_ragged_shapes(device, recipe, n, k, frozen):
    w, bias = oracle.weights(n, k, device), torch.randn(n, device=device)
    cast = oracle.cast_weights(w, recipe)
    for m in (1, 103, 1100) if device == "cuda" else (3,):
        x = oracle.tokens(m, k, device)
        oracle.assert_product(linear(x, cast, bias) if frozen else linear(x, w, bias, recipe=recipe), x, cast, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["frozen", "float", "fp8 tokens"])
@pytest.mark.parametrize("name", ["256", "token", "token,256,pow2"])
def test_every_kernel(name, source):
    recipe, w = RECIPES[name], oracle.weights(1096, 2088, "cuda")
    cast = oracle.cast_weights(w, recipe)

    def run(x):
        oracle.poison_free_memory()
        return linear(x, w if source == "float" else cast, recipe=recipe)

    for m, sm_limit in ((3, None), (777, 8)):
        fusedfp8.set_sm_limit(sm_limit)
        x, by_split = oracle.tokens(m, 2088, "cuda"), {}
        given = oracle.cast_tokens(x, recipe) if source == "fp8 tokens" else x
        for config, split, out in on_every_kernel(functools.partial(run, given), one_of_each_family):
            with oracle.naming(f"{config.name}, split {split}"):
                oracle.assert_product(out, x, cast)
                assert_same_bits(out, by_split.setdefault(split, out))


@pytest.mark.parametrize("m", [4, 600])
def test_zero_nan_and_inf_stay_in_their_rows(device, recipe, m):
    x, w = oracle.tokens(m, K, device), quantize_weight(oracle.weights(N, K, device), recipe)
    clean = linear(x, w)
    x[0], x[1, 200], x[2, 639] = 0, float("nan"), float("inf")
    out = linear(x, w)
    assert not out[0].any() and not out[1:3].isfinite().any()
    assert_same_bits(out[3:], clean[3:])


@pytest.mark.parametrize("magnitude", [1, 1e-25, 1e30])
def test_each_row_is_near_the_unquantized_product(device, recipe, magnitude):
    x, w = (torch.randn(150, K, device=device) * magnitude).bfloat16(), torch.randn(N, K, device=device).bfloat16()
    expected = x.double() @ w.double().T
    assert ((linear(x, w, recipe=recipe) - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("m", [5, 600])
@pytest.mark.parametrize("intermediate", [256, 200])
def test_a_norm_and_a_gate(device, recipe, m, intermediate):
    x, gamma = oracle.tokens(m, K, device), torch.rand(K, device=device) + 0.5
    w = quantize_weight(oracle.weights(2 * intermediate, K, device), recipe)
    options = {"prologue": prologues.rms_norm(gamma, 0.01), "out_dtype": torch.float32}
    factor = (x.double().square().mean(1, keepdim=True) + 0.01).rsqrt()
    expected, slack = oracle.product(x.float() * gamma, w)
    fusedfp8.set_batch_invariant(True)
    plain = linear(x, w, **options)
    oracle.assert_within(plain, expected * factor, slack * factor)
    gate, up = plain.chunk(2, 1)
    gated = linear(x, w, epilogue=epilogues.swiglu(), **options)
    torch.testing.assert_close(gated, torch.nn.functional.silu(gate) * up, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("counts", [[1, 0, 3, 2], [130, 0, 257, 33]])
def test_experts(device, recipe, frozen, counts):
    w, x = oracle.stack(4, N, K, device), oracle.tokens(4 * 257, K, device).view(4, 257, K)
    given, sizes = quantize_weight(w, recipe) if frozen else w, torch.tensor(counts, device=device)
    masked = fusedfp8.masked_linear(x, given, sizes, recipe=recipe, out=x.new_full((4, 257, N), 5))
    rows = torch.cat([each[:count] for each, count in zip(x, counts)])
    grouped = fusedfp8.grouped_linear(rows, given, sizes.cumsum(0), recipe=recipe).split(counts)
    for expert, count in enumerate(counts):
        assert (masked[expert, count:] == 5).all()
        for out in (masked[expert, :count], grouped[expert]):
            oracle.assert_product(out, x[expert, :count], oracle.cast_weights(w[expert], recipe))


@pytest.mark.parametrize("tokens", [3, 300])
@torch.no_grad()
def test_the_modules_are_near_their_float_selves_and_keep_their_launches(device, recipe, tokens):
    # A rare row rests on one SwiGLU value and exceeds the bound by rounding alone. FP32 draws on the CPU are the
    # same for every device and torch version, which BF16 draws are not.
    drawn = fusedfp8.FusedFP8MLP(K, 384, recipe=recipe), fusedfp8.FusedFP8Experts(4, K, 384, recipe=recipe)
    mlp, experts, x = (each.to(device, torch.bfloat16) for each in (*drawn, torch.randn(tokens, K)))
    ids = torch.randint(4, (tokens, 1)).to(device)
    small, ones = x / 64, torch.ones(tokens, 1, device=device)

    def swiglu(x, gate_up, down):
        gate, up = (x.double() @ gate_up.double().T).chunk(2, -1)
        return (torch.nn.functional.silu(gate) * up) @ down.double().T

    by_expert = torch.stack([swiglu(x, *each) for each in zip(experts.gate_up_proj, experts.down_proj)])
    normed = torch.nn.functional.rms_norm(small.double(), (K,), eps=1e-6)
    for module, inputs, expected, launches in (
        (mlp, (small,), small + swiglu(normed, mlp.gate_up, mlp.down), 2),
        (
            experts,
            (x, ids, ones),
            by_expert[ids[:, 0], range(tokens)],
            2 if tokens == 3 and recipe == RECIPES["pow2"] else 5,
        ),
    ):
        out = module.freeze()(*inputs)
        assert ((out - expected).norm(dim=1) < 0.06 * 3**0.5 * expected.norm(dim=1)).all()
        assert device == "cpu" or len(gpu_activity(functools.partial(module, *inputs))) == launches


@torch.no_grad()
def test_a_layer_keeps_its_recipe_through_freezing_copies_and_compilation(device, recipe, fresh_compiler):
    layer = fusedfp8.FusedFP8Linear(K, N, device=device, recipe=recipe)
    x, cast = oracle.tokens(9, K, device), oracle.cast_weights(layer.weight, recipe)
    oracle.assert_product(layer(x), x, cast, layer.bias)
    out = layer.freeze()(x)
    assert_same_bits(layer.weight_scale_inv, cast.scale)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for twin in (copy.deepcopy(layer), oracle.pickled(layer), type(layer).from_linear(layer), compiled):
        assert_same_bits(twin(x), out)


def test_an_fp8_output_has_power_of_two_scales_too(device):
    x, w = oracle.tokens(9, K, device), quantize_weight(oracle.weights(N, K, device), RECIPES["pow2"])
    fusedfp8.set_batch_invariant(True)
    out = linear(x, w, out_dtype=FP8)
    assert out.recipe == w.recipe
    assert_same_bits(out, by_definition(linear(x, w), 1, w.recipe))


@pytest.mark.parametrize("name", ["256", "token"])
def test_what_a_recipe_cannot_do_is_refused_by_name(name):
    recipe, x, w = RECIPES[name], torch.ones(3, K), torch.ones(N, K)
    with pytest.raises(ValueError, match=r"out_dtype can be FP8 only .* Recipe\("):
        linear(x, w, recipe=recipe, out_dtype=FP8)
    with pytest.raises(ValueError, match="weight's scale must be"):
        linear(x, quantize_weight(w), recipe=recipe)
    with pytest.raises(ValueError, match="x's scale must be"):
        linear(quantize(x), quantize_weight(w, recipe))
    out = linear(x, w.requires_grad_(), recipe=recipe)
    with pytest.raises(NotImplementedError, match=r"no backward pass for Recipe\("):
        out.sum().backward()
