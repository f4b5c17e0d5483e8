"""Frozen weights pass gradients on under every recipe."""

import oracle
import pytest
import torch
from oracle import assert_same_bits
from processes import ROOT

import fusedfp8
from fusedfp8 import FusedFP8Linear, Recipe, epilogues, linear, prologues, quantize_weight

N, K = 392, 640  # an odd number of blocks
BF16 = torch.bfloat16
CHANNELS = Recipe("token", "channel")
RECIPES = {"256": Recipe(block_k=256), "token": CHANNELS, "token,256,pow2": Recipe("token", "channel", 256, True)}
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def uneven(*shape, device="cpu"):
    """Each row and each block of columns has a magnitude of its own, so a misplaced scale shows."""
    rows, blocks = 4 ** torch.rand(*shape[:-1], 1), 4 ** torch.rand(-(-shape[-1] // 128))
    return (torch.randn(shape) * rows * blocks.repeat_interleave(128)[: shape[-1]] / 100).to(device, BF16)


def gradients(run, *leaves):
    leaves = [each.detach().requires_grad_() for each in leaves]
    out = run(*leaves)
    dy = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return torch.autograd.grad(out, leaves, dy.to(out))


def assert_near(actual, expected, tolerance):
    for each, wanted in zip(actual, expected, strict=True):
        assert (each.float() - wanted).norm() < tolerance * wanted.norm()


@every_recipe
def test_a_layer_s_input_and_bias(device, recipe):
    layer = FusedFP8Linear(K, N, recipe=recipe, device=device, dtype=BF16)
    layer.weight.requires_grad_(False).copy_(uneven(N, K))
    cast, x = quantize_weight(layer.weight, recipe), torch.randn(300, K, device=device, dtype=BF16)
    of_floats = gradients(layer, x)
    assert_same_bits(*gradients(layer.freeze(), x), *of_floats)
    expected = gradients(lambda x, bias: x @ cast.dequantize().T + bias, x.float(), layer.bias.float())
    assert_near(gradients(lambda x, bias: linear(x, cast, bias), x, layer.bias), expected, 0.03)


def test_channel_scales_multiply_dy_before_its_cast(device):
    weight, x = quantize_weight(uneven(N, K, device=device), CHANNELS), oracle.tokens(300, K, device).requires_grad_()
    dy = oracle.gradients(300, N, device)
    linear(x, weight).backward(dy)
    unscaled = fusedfp8.FP8Tensor(weight.data.T, torch.ones(5, 4, device=device))
    oracle.assert_product(x.grad, (dy * weight.scale.T).bfloat16(), unscaled)


@pytest.mark.parametrize("recipe", [RECIPES["256"], CHANNELS], ids=["256", "token"])
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("rows", [256, 200])
def test_ops_and_several_weights(recipe, frozen, rows):
    floats = [uneven(rows, K) for _ in range(2)]
    casts = [quantize_weight(each, recipe) for each in floats]
    weights, (gate, up) = casts if frozen else floats, (each.dequantize() for each in casts)
    x, norm = torch.randn(50, K, dtype=BF16), torch.rand(K, dtype=BF16)
    silu = torch.nn.functional.silu

    def fused(x, norm):
        gated = linear(x, weights, prologue=prologues.rms_norm(norm), epilogue=epilogues.swiglu(), recipe=recipe)
        return torch.cat([gated, *linear(x, weights, epilogue=epilogues.silu(), recipe=recipe)], 1)

    def exact(x, norm):
        h = torch.nn.functional.rms_norm(x, (K,), norm, 1e-6)
        return torch.cat([silu(h @ gate.T) * (h @ up.T), silu(x @ gate.T), silu(x @ up.T)], 1)

    assert_near(gradients(fused, x, norm), gradients(exact, x.float(), norm.float()), 0.05)


def test_an_epilogue_s_derivative_comes_before_the_channel_scales(device):
    weight, x = quantize_weight(uneven(N, K, device=device), CHANNELS), torch.randn(300, K, device=device, dtype=BF16)
    expected = gradients(lambda x: torch.nn.functional.silu(x @ weight.dequantize().T), x.float())
    assert_near(gradients(lambda x: linear(x, weight, epilogue=epilogues.silu()), x), expected, 0.05)


@pytest.mark.parametrize("recipe", [RECIPES["256"], CHANNELS], ids=["256", "token"])
def test_experts(device, recipe):
    stacks = [quantize_weight(uneven(4, *shape, device=device), recipe) for shape in ((256, 384), (384, 128))]
    gate_up, down = (each.dequantize() for each in stacks)
    x, (scores, ids) = torch.randn(70, 384, device=device, dtype=BF16), torch.rand(70, 5, device=device).topk(2)

    def exact(x, scores, gate_up=gate_up, down=down):  # the fifth expert is none
        gate, up = torch.einsum("mk,enk->men", x, gate_up).chunk(2, -1)
        outs = torch.einsum("mei,ehi->meh", torch.nn.functional.silu(gate) * up, down)
        return (outs * scores.new_zeros(70, 5).scatter(1, ids, scores)[:, :4, None]).sum(1)

    actual = gradients(lambda x, scores: fusedfp8.moe(x, *stacks, ids, scores), x, scores)
    assert_near(actual, gradients(exact, x.float(), scores), 0.07)
    # peft adds LoRA to the stacks themselves, which are then floats that need a gradient.
    floats = x, scores, gate_up.bfloat16(), down.bfloat16()
    actual = gradients(lambda x, scores, *stacks: fusedfp8.moe(x, *stacks, ids, scores, recipe=recipe), *floats)
    assert_near(actual, gradients(exact, *(each.float() for each in floats)), 0.1)


@every_recipe
def test_grouped_rows_and_a_compiled_layer(recipe, fresh_compiler):
    stack, x = quantize_weight(uneven(2, N, K), recipe), torch.randn(30, K, dtype=BF16)
    first, second = stack.dequantize()
    expected = gradients(lambda x: torch.cat([x[:10] @ first.T, x[10:] @ second.T]), x.float())
    assert_near(gradients(lambda x: fusedfp8.grouped_linear(x, stack, torch.tensor([10, 30])), x), expected, 0.03)
    bias, cast = torch.zeros(2, N, requires_grad=True), fusedfp8.quantize(x, recipe)
    fusedfp8.grouped_linear(cast, stack, torch.tensor([10, 30]), bias).sum().backward()
    assert torch.equal(bias.grad, torch.tensor([[10.0], [20.0]]).expand(2, N))
    layer = FusedFP8Linear(K, N, recipe=recipe, dtype=BF16).freeze()
    assert_same_bits(*gradients(torch.compile(layer, fullgraph=True, backend="aot_eager"), x), *gradients(layer, x))


def test_lora_trains_on_an_fp8_dynamic_checkpoint():
    peft = pytest.importorskip("peft")
    model = fusedfp8.load_pretrained(ROOT / "tests/released/0.1.0/fp8_dynamic")
    assert {each.recipe for each in model.modules() if isinstance(each, FusedFP8Linear)} == {CHANNELS}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer, tokens, losses = torch.optim.Adam(adapters, 0.01), torch.randint(model.config.vocab_size, (2, 16)), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert all(each.grad.any() for each in adapters) and losses[-1] < 0.9 * losses[0]
