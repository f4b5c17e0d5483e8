"""MXFP4 weights, in every function. The reference and the kernels pass the same tests."""

import fake_driver
import forcing
import oracle
import pytest
import torch
from oracle import FP8, assert_product, assert_same_bits, assert_within, fp4

import fusedfp8
from fusedfp8 import FP4Tensor, FP8Tensor, Recipe, epilogues, grouped_linear, linear, masked_linear, moe, prologues
from fusedfp8._reference.decode import decode
from fusedfp8._torch_ops import library

FP32 = torch.float32
BYTES = torch.zeros(4, 32, dtype=torch.uint8)


def as_multiplied(weight):
    """Each value times one."""
    k = weight.shape[-1]
    ones = FP8Tensor(torch.eye(k, device=weight.device).to(FP8), torch.ones(k, -(-k // 128), device=weight.device))
    return linear(ones, weight, out_dtype=FP32).T


def gates_first(tensor, dim):
    return torch.cat(tensor.unflatten(dim, (-1, 2)).unbind(dim % tensor.ndim + 1), dim)


def in_halves(weight):
    return FP4Tensor(gates_first(weight.data, -2), gates_first(weight.scale, -2))


def relative_error(found, expected):
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def gpt_oss_layer(tokens, device, hidden=192, intermediate=96, experts=5):
    x = torch.randn(tokens, hidden, device=device).bfloat16()
    gate_up = fp4(experts, 2 * intermediate, hidden, device=device, exponents=(119, 123), interleaved=True)
    down = fp4(experts, hidden, intermediate, device=device, exponents=(119, 123))
    ids, scores = torch.randint(-1, experts + 1, (tokens, 3), device=device), torch.rand(tokens, 3, device=device)
    ids[:, 0] = 1
    biases = [torch.randn(experts, width, device=device).bfloat16() for width in (2 * intermediate, hidden)]
    return x, gate_up, down, ids, scores, *biases


def fused_layer(x, gate_up, down, ids, scores, first_bias, second_bias):
    options = {"activation": epilogues.clamped_swiglu(), "gate_up_bias": first_bias, "down_bias": second_bias}
    return moe(x, gate_up, down, ids, scores, **options)


def float_layer(x, gate_up, down, ids, scores, first_bias, second_bias):
    out = 0
    for expert, (first, second) in enumerate(zip(gate_up.dequantize(), down.dequantize())):
        sums = x.float() @ first.T + first_bias[expert]
        rows = epilogues.clamped_swiglu.meaning(sums[:, ::2], sums[:, 1::2]) @ second.T + second_bias[expert]
        out = out + rows * (scores * (ids == expert)).sum(1, keepdim=True)
    return out


def test_a_tensor_stands_for_what_the_format_says():
    data = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2] * 4, dtype=torch.uint8)
    scale = torch.tensor([[127], [130], [0], [255]], dtype=torch.uint8)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = torch.cat([magnitudes, -magnitudes] * 2) * torch.tensor([[1], [8], [2.0**-127], [torch.nan]])
    for weight in (FP4Tensor(data, scale), FP4Tensor(data, scale.view(torch.float8_e8m0fnu))):
        assert weight.shape == (4, 32) and weight.data is data
        assert_same_bits(weight.dequantize(), expected)
    assert_same_bits(oracle.pickled(weight).dequantize(), expected)


@pytest.mark.parametrize("exponents", [(110, 125), (0, 15), (225, 240)])
def test_weights_reach_the_product_exactly_over_fifteen_binades(device, exponents):
    weight = fp4(133, 416, device=device, exponents=exponents)
    assert torch.equal(as_multiplied(weight), weight.dequantize())


def test_smaller_groups_underflow_as_fp8_does(device):
    weight = fp4(133, 416, device=device, exponents=(100, 130))
    largest = torch.nn.functional.pad(weight.scale, (0, 3)).unflatten(1, (-1, 4)).amax(-1).cpu()
    scale = (2.0 ** (largest - 133.0)).repeat_interleave(128, 1)[:, :416].to(device)
    expected = (weight.dequantize() / scale).to(FP8).float() * scale
    assert torch.equal(as_multiplied(weight), expected) and not torch.equal(expected, weight.dequantize())


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 32), (7, 77, 96), (40, 264, 2880), (300, 136, 1056)])
def test_linear_takes_any_size(device, m, n, k):
    x, weight, bias = oracle.tokens(m, k, device), fp4(n, k, device=device), torch.randn(n, device=device)
    assert_product(linear(x, weight, bias), x, weight, bias)


def test_linear_takes_lists_ops_and_empty_inputs(device):
    x, weights = oracle.tokens(9, 160, device), [fp4(n, 160, device=device) for n in (72, 133)]
    for out, weight in zip(linear(x, weights), weights):
        assert_product(out, x, weight)
    gamma, gate, up = torch.rand(160, device=device), weights[0], fp4(72, 160, device=device)
    out = linear(x, [gate, up], prologue=prologues.rms_norm(gamma), epilogue=epilogues.swiglu())
    normed = torch.nn.functional.rms_norm(x.float(), (160,), gamma)
    assert relative_error(out, epilogues.swiglu.meaning(normed @ gate.dequantize().T, normed @ up.dequantize().T)) < 0.1
    assert linear(x[:0], gate).shape == (0, 72)


@pytest.mark.parametrize("view", oracle.VIEWS)
def test_a_view_gives_the_same_bits(device, view):
    x, weight = oracle.tokens(9, 160, device), fp4(72, 160, device=device)
    data, scale = oracle.VIEWS[view](weight.data), oracle.VIEWS[view](weight.scale)
    for interleaved in (False, True):
        as_given = FP4Tensor(data, scale, interleaved=interleaved)
        clean = FP4Tensor(data.contiguous().clone(), scale.contiguous().clone(), interleaved=interleaved)
        assert_same_bits(*(linear(x, each, epilogue=epilogues.swiglu()) for each in (as_given, clean)))


@pytest.mark.parametrize("n", [70, 272])
def test_interleaved_rows_give_the_bits_of_halves(device, n):
    x, weight = oracle.tokens(19, 160, device), fp4(n, 160, device=device, interleaved=True)
    bias, addend, after = (torch.randn(shape, device=device) for shape in ((n,), (19, n), (n // 2,)))

    def run(weight, bias, addend):
        return linear(x, weight, bias, epilogue=[epilogues.residual(addend), epilogues.geglu(), epilogues.bias(after)])

    assert_same_bits(run(weight, bias, addend), run(in_halves(weight), gates_first(bias, -1), gates_first(addend, -1)))
    assert_product(linear(x, weight), x, weight)  # with no gate, the columns keep their order


def test_each_expert_multiplies_its_own_rows(device):
    x, stack, bias = oracle.tokens(150, 224, device), fp4(3, 77, 224, device=device), torch.randn(3, 77, device=device)
    counts = [50, 0, 21]
    in_runs = grouped_linear(x, stack, torch.tensor(counts, device=device).cumsum(0), bias)
    in_slots = masked_linear(x.view(3, 50, 224), stack, torch.tensor(counts, device=device), bias)
    for expert, start in ((0, 0), (2, 50)):
        weight, count = FP4Tensor(stack.data[expert], stack.scale[expert]), counts[expert]
        assert_product(in_runs[start : start + count], x[start : start + count], weight, bias[expert])
        assert_product(in_slots[expert, :count], x[50 * expert :][:count], weight, bias[expert])
    assert not in_runs[71:].any() and not in_slots[1].any()


@pytest.mark.parametrize("tokens", [1, 7, 150])
def test_a_layer_like_gpt_oss_s_gives_the_float_result(device, tokens):
    x, gate_up, down, ids, scores, first_bias, second_bias = layer = gpt_oss_layer(tokens, device)
    out = fused_layer(*layer)
    assert relative_error(out, float_layer(*layer)) < 0.08
    assert_same_bits(
        out, fused_layer(x, in_halves(gate_up), down, ids, scores, gates_first(first_bias, -1), second_bias)
    )


def test_one_weight_of_a_layer_may_be_fp8(device):
    x, gate_up, down, *rest = layer = gpt_oss_layer(20, device)
    in_fp8 = FP8Tensor(*decode(down.data, down.scale, 128))
    assert relative_error(fused_layer(x, gate_up, in_fp8, *rest), fused_layer(*layer).float()) < 0.01


def test_a_nan_scale_reaches_only_what_depends_on_it(device):
    x, weight = oracle.tokens(9, 160, device).requires_grad_(), fp4(72, 160, device=device)
    clean = linear(x, weight)
    weight.scale[41, 0] = 255  # it follows row 40's last group in memory
    out = linear(x, weight)
    assert out[:, 41].isnan().all()
    assert_same_bits(out[:, :41], clean[:, :41])
    assert_same_bits(out[:, 42:], clean[:, 42:])
    (dx,) = torch.autograd.grad(out, x, torch.ones_like(out))
    assert dx[:, :32].isnan().all() and dx[:, 32:].isfinite().all()


def test_the_gradient_s_fp8_is_the_reference_s(device):
    weight = fp4(3, 133, 416, device=device, exponents=(100, 130))
    weight.scale[1, 5, 7] = 255
    found = FP8Tensor(*library.decode_weight(weight.data, weight.scale))
    assert_same_bits(found, FP8Tensor(*decode(weight.data.cpu(), weight.scale.cpu(), 128)))


def test_linear_passes_gradients_to_the_tokens(device):
    x, weights = oracle.tokens(33, 160, device).requires_grad_(), [fp4(n, 160, device=device) for n in (72, 133)]
    dy = oracle.tokens(33, 72, device)
    (dx,) = torch.autograd.grad(linear(x, weights[0]), x, dy)
    dy_cast, values = oracle.cast_tokens(dy).dequantize().double(), weights[0].dequantize().double()
    assert_within(dx, dy_cast @ values, 2.0**-9 * (dy_cast.abs() @ values.abs()))

    dys = dy, oracle.tokens(33, 133, device)
    (dx,) = torch.autograd.grad(linear(x, weights), x, dys)
    assert relative_error(dx, sum(dy.float() @ weight.dequantize() for dy, weight in zip(dys, weights))) < 0.06


@pytest.mark.parametrize("grouped", [False, True])
def test_an_interleaved_gate_passes_gradients(device, grouped):
    x, stack = torch.randn(33, 160, device=device), fp4(1, 256, 160, device=device, interleaved=True)
    bias, dy = torch.randn(256, device=device), torch.randn(33, 128, device=device)
    leaves, weight = (
        [x.requires_grad_(), bias.requires_grad_()],
        FP4Tensor(stack.data[0], stack.scale[0], interleaved=True),
    )
    if grouped:
        out = grouped_linear(x, stack, torch.tensor([33], device=device), bias, epilogue=epilogues.swiglu())
    else:
        out = linear(x, weight, bias, epilogue=epilogues.swiglu())
    sums = x @ weight.dequantize().T + bias
    expected = torch.autograd.grad(epilogues.swiglu.meaning(sums[:, ::2], sums[:, 1::2]), leaves, dy)
    for found, wanted in zip(torch.autograd.grad(out, leaves, dy), expected):
        assert relative_error(found, wanted) < 0.1


def test_a_layer_passes_gradients_to_all_but_its_weights(device):
    layer = gpt_oss_layer(40, device)
    leaves = [layer[index].requires_grad_() for index in (0, 4, 5, 6)]
    dy = torch.randn_like(layer[0])
    found = torch.autograd.grad(fused_layer(*layer), leaves, dy)
    for ours, expected in zip(found, torch.autograd.grad(float_layer(*layer), leaves, dy.float())):
        assert relative_error(ours.flatten(), expected.float().flatten()) < 0.08


@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_compiles_whole(device, trains, fresh_compiler):
    x, gate_up, *rest = gpt_oss_layer(12, device)

    def run(x, data, scale):
        return fused_layer(x, FP4Tensor(data, scale, interleaved=True), *rest)

    arguments = x.requires_grad_(trains), gate_up.data, gate_up.scale.view(torch.float8_e8m0fnu)
    outs = torch.compile(run, fullgraph=True, backend="aot_eager")(*arguments), run(*arguments)
    assert_same_bits(*outs)
    if trains:
        assert_same_bits(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))


def call(weight=None, k=64, **options):
    return linear(torch.zeros(2, k), FP4Tensor(BYTES, BYTES[:, :2]) if weight is None else weight, **options)


ERRORS = {
    "data must be uint8.*INT4 is not": lambda: FP4Tensor(BYTES.int(), BYTES[:, :2]),
    "scale must be E8M0 or uint8.*NVFP4 is not": lambda: FP4Tensor(BYTES, BYTES[:, :4].to(FP8)),
    "scale must be a tensor": lambda: FP4Tensor(BYTES, None),
    r"scale must be \[4, 2\]": lambda: FP4Tensor(BYTES, BYTES[:, :4]),
    "scale must be on data's device": lambda: FP4Tensor(BYTES, BYTES[:, :2].to("meta")),
    "data must be .* a multiple of 32": lambda: FP4Tensor(BYTES[:, :24], BYTES[:, :2]),
    r"data must be \[..., N, K/2\]": lambda: FP4Tensor(BYTES[0], BYTES[0, :2]),
    "data must have an even number of rows": lambda: FP4Tensor(BYTES[:3], BYTES[:3, :2], interleaved=True),
    r"must be weight's K: x is \[2, 32\] and weight is \[4, 64\]": lambda: call(k=32),
    "weight must be BF16, FP16 or FP32, not torch.uint8": lambda: call(BYTES),
    "recipe must have 1x128 blocks": lambda: call(recipe=Recipe("token", "channel")),
    r"weight\[0\] is interleaved": lambda: call([FP4Tensor(BYTES, BYTES[:, :2], interleaved=True)]),
    "weight_grad_into needs a float weight": lambda: call(weight_grad_into=torch.zeros(4, 64)),
    "x must be a tensor or an FP8Tensor, not FP4Tensor": lambda: linear(*[FP4Tensor(BYTES, BYTES[:, :2])] * 2),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_its_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


def test_published_tensors_are_read_where_they_lie():
    with fake_driver.installed() as fake:
        _, gate_up, down, *_ = layer = gpt_oss_layer(1, "cpu", experts=4)
        fused_layer(*layer)
        for launch, weight in zip(fake.launches, (gate_up, down), strict=True):
            matrix = launch.arguments.weights[0].matrix
            assert (matrix.values, matrix.scales) == (weight.data.data_ptr(), weight.scale.data_ptr())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["float tokens", "fp8 tokens", "gated"])
def test_every_kernel_is_right_and_has_the_same_bits_unsplit(kind):
    x, weight = oracle.tokens(203, 2976, "cuda"), fp4(648, 2976, device="cuda", interleaved=True)
    x, ops = x if kind == "float tokens" else fusedfp8.quantize(x), [epilogues.swiglu()] * (kind == "gated")
    fusedfp8.set_sm_limit(16)  # so that CTAs take several tiles
    sums, first = oracle.product(x, weight)[0].float(), None
    for config, split, out in forcing.on_every_kernel(lambda: linear(x, weight, epilogue=ops)):
        with oracle.naming(f"{config.name}, split {split}"):
            if ops:
                assert relative_error(out, epilogues.swiglu.meaning(sums[:, ::2], sums[:, 1::2])) < 0.01
            else:
                assert_product(out, x, weight)
            if split == 1:
                assert_same_bits(out, first := out if first is None else first)
