"""The backward pass through ops and several weights: two GEMMs, whose prologue is the epilogue's derivative."""

import contextlib
from unittest import mock

import forcing
import oracle
import pytest
import torch
from oracle import FP8, assert_same_bits
from test_op_gradients import assert_near
from torch.nn import functional

import fusedfp8
from fusedfp8 import FusedFP8MLP, PerColumn, Scalar, epilogue, epilogues, linear, prologues
from fusedfp8._calls.call import Gradient, LinearCall, Training, Weight
from fusedfp8._formats.recipe import DEFAULT, key_of
from fusedfp8._lowering.formula import variable
from fusedfp8._ops.chain import NO_OPS, flatten
from fusedfp8._ops.derivatives import derivative_of
from fusedfp8._ops.formula_ops import doubling_prologue, op_of_formulas
from fusedfp8._reference.linear import apply_steps
from fusedfp8._torch_ops import dispatch, library

M, N, K = 150, 512, 384
BF16 = torch.bfloat16


@contextlib.contextmanager
def gemms():
    """The calls that reach the kernels or the reference."""
    calls, launcher_of = [], dispatch.launcher_of
    with mock.patch.object(dispatch, "launcher_of", lambda call: calls.append(call) or launcher_of(call)):
        yield calls


def saved_bytes(run, *parameters):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = run()
    own = {each.data_ptr() for each in parameters}
    assert out.requires_grad
    return sum(size for address, size in storages.items() if address not in own)


def leaves(device, *shapes):
    return [(torch.randn(shape, device=device) / shape[-1] ** 0.25).bfloat16().requires_grad_() for shape in shapes]


@epilogue()
def bounded(gate, up, scale: PerColumn, limit: Scalar = 9.0):
    return functional.softplus(gate) * up.clamp(-limit, limit) * scale


@epilogue()
def straight_through(x):
    return x + (x.round() - x).detach()


@epilogue(cuda="return x == 0 ? 1 : sinpif(x / 4) / (0.785398163f * x);")
def underivable(x):
    return torch.sinc(x / 4)


# ---- Derivatives


@pytest.mark.parametrize("op", [*oracle.ops_in(epilogues), bounded, straight_through])
def test_a_derivative_is_autograd_s(op):
    shapes = {"Scalar": (), "PerRow": (M,), "PerColumn": (N // (1 + op.gated),), "PerElement": (M, N)}
    own = op(*(torch.rand(shapes[each.kind.name]) + 1 for each in op.parameters))
    steps = flatten((), [epilogues.bias(torch.randn(N)), epilogues.residual(torch.randn(M, N)), own]).steps()
    sums = torch.randn(M, N, requires_grad=True)
    y = apply_steps(steps, sums)[0]
    dy = torch.randn_like(y)
    derivative = derivative_of(steps).as_step("prologue", sums.detach(), steps)
    torch.testing.assert_close(apply_steps([derivative], dy)[0], torch.autograd.grad(y, sums, dy)[0])


@pytest.mark.parametrize("name", ["swiglu", "gelu", "bounded", "underivable"])
def test_the_backward_pass_is_two_gemms(device, name):
    x, w, bias, scale = leaves(device, (M, K), (N, K), (N,), (N // 2,))
    ops = {"swiglu": epilogues.swiglu(), "gelu": epilogues.gelu(), "bounded": bounded(scale)}
    op = ops.get(name) or underivable()
    out = linear(x, w, bias, epilogue=op)
    with torch.no_grad():
        assert_same_bits(out, linear(x, w, bias, epilogue=op))
    inputs, dy = [x, w, bias, *op.operands[:1]], torch.randn_like(out)
    with gemms() as calls:
        actual = torch.autograd.grad(out, inputs, dy)
    assert [call.training.gradient for call in calls] == [Gradient.INPUT, Gradient.WEIGHT]
    assert calls[0].casts_both_ways == (name != "underivable")
    expected = apply_steps(flatten((), [op]).steps(), x.double() @ w.double().T + bias)[0]
    for each in zip(actual, torch.autograd.grad(expected, inputs, dy)):
        assert_near(*each)


def test_a_prologue_s_derivative_is_the_input_gradient_s_epilogue():
    x, w = leaves("cpu", (M, K), (N, K))
    out = linear(x, w, prologue=prologues.silu())
    with gemms() as calls:
        out.sum().backward()
    assert [op.stage for op, _ in calls[0].chain.steps()] == ["epilogue"]


@pytest.mark.gpu
def test_a_gated_layer_s_step_is_three_launches():
    x, gate, up = leaves("cuda", (M, K), (N // 2, K), (N // 2, K))
    dy = torch.randn(M, N // 2, device="cuda", dtype=BF16)
    names = forcing.gpu_activity(
        lambda: torch.autograd.grad(linear(x, [gate, up], epilogue=epilogues.swiglu()), (x, gate, up), dy)
    )
    assert len(names) == 3 and all(name.startswith("fusedfp8") for name in names)


# ---- What is saved


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_recomputing_gives_the_same_bits_and_saves_less(dtype):
    mlp, (x,) = FusedFP8MLP(K, N, dtype=dtype), leaves("cpu", (M, K))
    results, sizes = [], []
    for mlp.recompute in (False, True):
        sizes.append(saved_bytes(lambda: mlp(x.to(dtype)), *mlp.parameters()))
        out = mlp(x.to(dtype))
        with gemms() as calls:
            results.append(torch.autograd.grad(out, [x, *mlp.parameters()], x.to(dtype).detach()))
        assert len(calls) == 4 + mlp.recompute
    for each in zip(*results):
        assert_same_bits(*each)
    assert sizes[0] - sizes[1] == pytest.approx(M * 2 * N * 2, abs=8)


def test_the_mlp_saves_no_more_than_its_plain_layers():
    mlp, (x,) = FusedFP8MLP(K, N, dtype=BF16), leaves("cpu", (M, K))
    # As a compiler would leave them: x, its normed transposed copy, gate and up, and the activation's copy.
    assert saved_bytes(lambda: mlp(x), *mlp.parameters()) <= M * (2 * K + K + 4 * N + N)


def test_additions_keep_neither_the_sums_nor_the_residual():
    x, w, bias, residual = leaves("cpu", (M, K), (N, K), (N,), (M, N))
    plain = saved_bytes(lambda: linear(x, w), w)
    assert saved_bytes(lambda: linear(x, w, bias, epilogue=epilogues.residual(residual)), w, bias) <= plain + 8


# ---- Several weights


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("heights", [(256, 128, 72), (72, 200, 128, 8)])
def test_several_weights_share_one_saved_copy_and_both_gemms(device, heights, frozen):
    x, *floats = leaves(device, (M, K), *((height, K) for height in heights))
    biases = [*leaves(device, (heights[0],)), *[None] * (len(heights) - 1)]
    weights = [fusedfp8.quantize_weight(each) for each in floats] if frozen else floats
    inputs = [x, biases[0], *([] if frozen else floats)]
    outs = linear(x, weights, biases)
    dys = [torch.randn_like(each) for each in outs]
    with gemms() as calls:
        actual = torch.autograd.grad(outs, inputs, dys)
    assert len(calls) == 2 - frozen
    separate = [linear(x, *each) for each in zip(weights, biases)]
    for each in zip(actual, torch.autograd.grad(separate, inputs, dys)):
        assert_near(*each, 0.01)  # the casts are the same, and only the sums' rounding differs
    if not frozen:
        joint = saved_bytes(lambda: linear(x, floats)[0], *floats)
        assert joint <= saved_bytes(lambda: linear(x, floats[0]), *floats) + 8


def test_a_weight_whose_product_is_unused_gets_no_gradient():
    x, *weights = leaves("cpu", (M, K), (128, K), (256, K), (128, K))
    first, _, third = linear(x, weights, epilogue=epilogues.silu())
    (first.sum() + third.sum()).backward()
    assert weights[1].grad is None
    expected = torch.autograd.grad(linear(x, weights[2], epilogue=epilogues.silu()).sum(), weights[2])[0]
    assert_same_bits(weights[2].grad, expected)


# ---- The kernels, against the reference


def on_cpu(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, value)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "doubles"), [(256, True), (203, False)])
def test_a_prologue_is_cast_both_ways_as_the_reference_does(width, doubles):
    x, element, row = variable("x"), variable("element0"), variable("row1")
    op = doubling_prologue(x * element, x + row) if doubles else op_of_formulas("prologue", x * element + row)
    m, k = 300, width * (1 + doubles)
    dy, weight = oracle.tokens(m, width, "cuda"), oracle.weights(k, K, "cuda")
    operands = torch.randn(m, 2 * width, device="cuda").bfloat16()[:, width:], torch.randn(m, device="cuda")
    training = Training(Gradient.INPUT, True, torch.float32)
    call = LinearCall(dy, None, [Weight(weight.T)], flatten([op(*operands)], ()), BF16, training=training)
    expected = library.linear(on_cpu(call))
    result = apply_steps(call.chain.steps(), dy.float())[0].bfloat16()
    select = forcing.largest_of_each_family if doubles else lambda configs: configs[:1]

    def run():
        oracle.poison_free_memory()
        return library.linear(call)

    for config, split, outputs in forcing.on_every_kernel(run, select, "input"):
        with oracle.naming((config.name, split)):
            assert_same_bits(outputs.transposed_values.cpu(), expected.transposed_values)
            actual, wanted = (each.transposed_scale.cpu().view(2, 3, -1)[..., :k] for each in (outputs, expected))
            assert_same_bits(actual[0], wanted[0])
            assert ((actual[1] - wanted[1]).abs() <= 1e-4 * 448 * wanted[0]).all()
            oracle.assert_product(outputs.products[0], result, weight.T)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [K, 203])
@pytest.mark.parametrize("kind", ["FP8", "scaled", "gated"])
def test_a_transposed_copy_by_itself_is_the_reference_s(kind, width):
    x = oracle.tokens(300, width * (1 + (kind == "gated")), "cuda", torch.float16 if kind == "gated" else BF16)
    gate = op_of_formulas("prologue", variable("gate") * variable("up"))
    ops = [gate()] if kind == "gated" else [prologues.channel_scale(torch.rand(width, device="cuda"))]
    cast = fusedfp8.quantize(x)
    arguments = (cast.data, cast.scale, *NO_OPS) if kind == "FP8" else (x, None, *flatten(ops, ()))
    oracle.poison_free_memory()
    actual, expected = (library.cast_columns(*each, key_of(DEFAULT)) for each in (arguments, on_cpu(arguments)))
    assert_same_bits(actual[0].cpu(), expected[0])
    assert_same_bits(*(each[1].cpu().view(3, -1)[:, :width] for each in (actual, expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
def test_every_tile_keeps_the_same_sums(gated):
    x, gamma = oracle.tokens(135, K, "cuda"), torch.rand(K, device="cuda")
    weights = [fusedfp8.quantize_weight(oracle.weights(n, K, "cuda")) for n in ((200, 200) if gated else (200, 264))]
    norm = prologues.rms_norm(gamma)
    chain = flatten([norm], [epilogues.swiglu() if gated else epilogues.relu()])
    parts = [Weight(each.data, each.scale) for each in weights]
    call = LinearCall(x, None, parts, chain, FP8 if gated else BF16, training=Training(keeps_sums=True))

    def select(configs):
        narrow = [each for each in configs if each.name == "many_256x112_x_shared_pass"]
        return [*forcing.largest_of_each_family([each for each in configs if not each.multicast])[:3], *narrow]

    def run():
        oracle.poison_free_memory()
        return library.linear(call).kept_sums

    fusedfp8.set_batch_invariant(True)
    expected = torch.cat(linear(x, weights, prologue=norm), 1)
    for config, split, sums in forcing.on_every_kernel(run, select):
        with oracle.naming((config.name, split)):
            if split == 1:
                assert_same_bits(sums, expected)
            assert_near(sums, expected, 0.005)
