"""A baseline that computed something else would make its benchmark meaningless."""

import pytest
import torch

import fusedfp8
from fusedfp8._bench import (
    baselines,
    decoder,
    engine,
    expert_training,
    experts,
    four_bit,
    linear,
    mlp,
    recipes,
    training,
)

pytestmark = pytest.mark.gpu


def row_error(out, expected):
    return ((out.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max()


@pytest.mark.parametrize("cast", ["ours", "the engine's"])
def test_the_unfused_layer_gives_our_result(cast):
    x, w = linear.random_bf16(64, 1024), fusedfp8.quantize_weight(linear.random_bf16(512, 1024))
    out = x.new_empty(64, 512)
    tokens = baselines.CastTokens(64, 1024).fill(x) if cast == "ours" else engine.launch_cast("cast", x)
    baselines.run_cublaslt(tokens, w, out)
    # The engine's division is approximate, which moves a few values by a step.
    assert row_error(out, fusedfp8.linear(x, w)) < (0.005 if cast == "ours" else 0.02)


@torch.no_grad()
def test_the_unfused_and_bf16_mlps_give_our_result():
    # A small x, or the residual would hide the rest.
    x, layer = linear.random_bf16(64, 1024) / 64, fusedfp8.FusedFP8MLP(1024, 512, device="cuda", dtype=torch.bfloat16)
    layer.norm_weight.uniform_(0.5, 1.5)
    in_bf16 = mlp.in_bf16(x, layer)
    unfused = mlp.UnfusedMLP(64, 1024, 512, baselines.run_cublaslt)(x, layer.freeze())
    assert row_error(unfused, layer(x)) < 0.06
    assert row_error(in_bf16, layer(x)) < 0.1


@pytest.mark.parametrize("baseline", ["BF16", "sorted", "masked"])
def test_the_expert_layers_give_our_result(baseline):
    x, (ids, scores) = linear.random_bf16(32, 2048), experts.random_routing(32, 16, 8, skewed=True)
    floats = [linear.random_bf16(16, *shape) / 64 for shape in ((1536, 2048), (2048, 768))]
    frozen = [fusedfp8.quantize_weight(each) for each in floats]
    if baseline == "BF16":
        out = experts.layer_in_bf16(x, floats, experts.Layout.of(ids, 16), scores)()
    else:
        pytest.importorskip("deep_gemm")
        layout = experts.Layout.of(ids, 16, multiple=128, max_m=128 * (baseline == "masked"))
        out = experts.unfused_layer(x, frozen, layout, scores, baseline == "masked")
    assert row_error(out, fusedfp8.moe(x, *frozen, ids, scores)) < (0.1 if baseline == "BF16" else 0.03)


@pytest.mark.parametrize("baseline", ["BF16", "DeepGEMM"])
def test_the_expert_steps_give_our_result(baseline):
    ids, inputs = expert_training.random_step(512, 16, 512, 256)
    if baseline == "BF16":
        step = expert_training.in_bf16(ids, 16)
    else:
        pytest.importorskip("deep_gemm")
        step = expert_training.Unfused(ids, *inputs[1:3])
    for theirs, ours in zip(step(*inputs), expert_training.fused(ids)(*inputs), strict=True):
        assert (theirs - ours).float().norm() < (0.1 if baseline == "BF16" else 0.04) * ours.float().norm()


def test_the_unfused_and_bf16_steps_give_our_result():
    step = [linear.random_bf16(*shape) for shape in ((1024, 512), (1536, 512), (1024, 1536))]
    for ours, unfused, in_bf16 in zip(
        training.fused(*step), training.gemms(training.casts(*step)), training.in_bf16(*step)
    ):
        assert row_error(unfused, ours) < 0.02
        assert row_error(in_bf16, ours) < 0.06


def test_the_unfused_whole_row_layer_gives_our_result():
    x = linear.random_bf16(64, 1024)
    w = fusedfp8.quantize_weight(linear.random_bf16(512, 1024), recipes.RECIPES["token"])
    assert row_error(recipes.unfused_whole_rows(x, w), fusedfp8.linear(x, w)) < 0.005


@pytest.mark.parametrize("m", [1, 5, 64])
@torch.no_grad()
def test_the_engine_s_block_gives_the_bf16_result(m):
    def gemm(x, weight, out):
        out.copy_(fusedfp8.FP8Tensor(x.values, x.scale).dequantize() @ weight.dequantize().T)

    block = decoder.DecoderBlock(decoder.Shape(512, 384, 128, 640)).to("cuda", torch.bfloat16)
    # Small inputs, or the residual would hide the rest.
    x, residual = (linear.random_bf16(m, 512) / 64 for _ in range(2))
    expected = block(x + residual)
    out = engine.EngineBlock(block, gemm)(x, residual)
    assert row_error(out + residual, expected) < 0.1


@pytest.mark.parametrize("width", [512, 2880])
def test_humming_s_layer_gives_our_result(width):
    pytest.importorskip("humming")
    x, (ids, scores) = linear.random_bf16(32, width), experts.random_routing(32, 8, 4, skewed=True)
    weights = [four_bit.random_fp4(8, n, width) for n in (2 * width, width)]
    out = four_bit.humming_layer(x, [four_bit.humming_stack(each) for each in weights], ids, scores)()
    assert row_error(out, fusedfp8.moe(x, *weights, ids, scores)) < 0.1
