"""The cast: the reference against the definition, and the kernels against the reference, bit for bit."""

import itertools

import numpy
import oracle
import pytest
import torch
from forcing import on_every_kernel, one_of_each_family

import fusedfp8
from fusedfp8 import Recipe

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def awkward(x):
    """Blocks at the edges of the format, among ordinary ones."""
    x, limits = x.clone(), torch.finfo(x.dtype)
    x[1], x[2], x[3] = 0, limits.max, limits.smallest_normal / 4
    x[4, 5], x[5, 130], x[6, 7] = float("nan"), float("-inf"), -0.0
    x[7] *= 1e-30 if x.dtype != torch.float16 else 1e-4
    return x


def test_reference_follows_the_definition():
    x = oracle.tokens(5, 300, "cpu", torch.float32)
    x[0, :128] = 0
    cast = fusedfp8.quantize(x)
    grid = torch.arange(127, dtype=torch.uint8).view(oracle.FP8).double()
    for row, block in numpy.ndindex(5, 3):
        columns = slice(128 * block, 128 * block + 128)
        values = x[row, columns].numpy()
        scale = max(abs(values).max(), numpy.float32(2.0**-100)) * numpy.float32(1 / 448)
        assert cast.scale[row, block].item() == scale
        scaled = torch.from_numpy(values * (numpy.float32(1) / scale)).double()
        nearest = grid[(scaled.abs()[:, None] - grid).abs().argmin(1)] * scaled.sign()
        assert torch.equal(cast.data[row, columns].double(), nearest)


def test_ties_round_to_even(device):
    x = torch.zeros(1, 128, device=device)
    x[0, :5] = torch.tensor([448, 17, 19, -21, 2.0**-10])
    assert fusedfp8.quantize(x).data[0, :5].tolist() == [448, 16, 20, -20, 0]


def test_ragged_weight_blocks_use_only_their_real_elements(device):
    w = oracle.weights(200, 130, device)
    cast = fusedfp8.quantize_weight(w)
    assert cast.scale.shape == (2, 2)
    assert cast.scale[1, 1] == w[128:, 128:].abs().max().float() * (1 / 448)
    assert ((cast.dequantize() - w).abs() <= w.abs() / 16 + cast.scale.max() / 1024).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [1024, 520, 261])
def test_cast_kernels_match_the_reference(dtype, k):
    x = awkward(oracle.tokens(333, k, "cpu", dtype))
    oracle.assert_same_bits(fusedfp8.quantize(x.cuda()), fusedfp8.quantize(x))
    oracle.assert_same_bits(fusedfp8.quantize(x.cuda().view(9, 37, k)), fusedfp8.quantize(x.view(9, 37, k)))
    for w in (x, x[8:], x[9:].view(2, 162, k)):
        oracle.assert_same_bits(fusedfp8.quantize_weight(w.cuda()), fusedfp8.quantize_weight(w))


@pytest.mark.gpu
def test_every_bf16_amax_gives_the_reference_bits():
    # The kernels' reciprocal is an estimate and one Newton step.
    amax = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    x = (torch.rand(len(amax), 1024) * amax[:, None].float()).bfloat16()
    x[:, ::128] = amax[:, None]
    oracle.assert_same_bits(fusedfp8.quantize(x.cuda()), fusedfp8.quantize(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fused_cast_matches_the_reference(dtype):
    x, w = awkward(oracle.tokens(300, 520, "cuda", dtype)), oracle.weights(264, 520, "cuda", dtype)
    # One 1 in each row, with a scale of 1, shows each cast token value times its scale.
    picker = fusedfp8.FP8Tensor(torch.eye(520, device="cuda").to(oracle.FP8), torch.ones(5, 5, device="cuda"))
    finite = x.isfinite().all(1) & (x.abs().amax(1) < 1e38)
    expected = oracle.cast_tokens(x).dequantize()[finite]
    for config, _, out in on_every_kernel(
        lambda: fusedfp8.linear(x, picker, out_dtype=torch.float32), one_of_each_family
    ):
        assert torch.equal(out[finite], expected), config.name

    tokens = fusedfp8.FP8Tensor(picker.data, torch.ones(520, 5, device="cuda"))
    for config, _, out in on_every_kernel(
        lambda: fusedfp8.linear(tokens, w, out_dtype=torch.float32), one_of_each_family
    ):
        assert torch.equal(out.T, oracle.cast_weights(w).dequantize()), config.name


@pytest.mark.parametrize("shape", [(700, 1000), (3, 300, 520), (100, 9000)])
@pytest.mark.parametrize("recipe", [Recipe(), Recipe(block_k=256), Recipe("token", "channel")], ids=repr)
def test_the_host_s_pieces_give_the_bits_of_one_cast(shape, recipe, monkeypatch):
    x = (torch.randn(shape) * torch.rand(*shape[:-1], 1) * torch.rand(shape[-1])).bfloat16()
    casts = fusedfp8.quantize, fusedfp8.quantize_weight
    in_pieces = [cast(view, recipe) for cast in casts for view in (x, x.mT)]
    monkeypatch.setattr("fusedfp8._reference.cast.PIECE", x.numel())
    for found, expected in zip(in_pieces, [cast(view, recipe) for cast in casts for view in (x, x.mT)]):
        oracle.assert_same_bits(found, expected)


@pytest.mark.parametrize("shape", [(2048, 2048), (128, 32768), (16, 512, 512)])
def test_the_host_s_cast_needs_less_than_the_tensor_s_size(shape):
    weight = torch.randn(shape).bfloat16()
    with torch.profiler.profile(profile_memory=True) as profile:
        fusedfp8.quantize_weight(weight)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    held = itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    assert weight.nbytes / 2 < max(held) < weight.nbytes
