"""`linear` over a list of weights, `out=`, and the two launches that a fused model may take."""

import fake_driver
import oracle
import pytest
import torch
from forcing import casting_apart, gpu_activity, on_every_kernel, one_of_each_family
from oracle import FP8, assert_same_bits

import fusedfp8
from fusedfp8 import Recipe, epilogues, linear, prologues, quantize, quantize_weight
from fusedfp8._functional.dense import linear_in_model

K = 712
HEIGHTS = {"whole": (512, 128, 128), "ragged": (648, 72, 264, 8), "unaligned": (261, 5)}


def layer(heights, device, frozen=True, recipe=None, k=K):
    weights = [oracle.weights(n, k, device) for n in heights]
    biases = [None if index == 1 else torch.randn(n, device=device) for index, n in enumerate(heights)]
    return [quantize_weight(w, recipe) for w in weights] if frozen else weights, biases


@pytest.fixture
def unsplit():
    """The split of K sets the order of a sum, and a taller launch may be split otherwise."""
    fusedfp8.set_batch_invariant(True)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("heights", HEIGHTS.values(), ids=HEIGHTS)
def test_each_output_has_the_bits_of_its_own_call(device, unsplit, heights, frozen):
    weights, biases = layer(heights, device, frozen)
    for shape in ((3,), (2, 150)):
        x = oracle.tokens(300, K, device)[: torch.Size(shape).numel()].view(*shape, K)
        oracle.poison_free_memory(device)
        outs = linear(x, weights, biases)
        assert type(outs) is tuple and all(out.is_contiguous() for out in outs)
        for out, w, bias in zip(outs, weights, biases, strict=True):
            assert_same_bits(out, linear(x, w, bias))


@pytest.mark.parametrize("recipe", [Recipe("token", "channel"), Recipe(block_k=256)], ids=["token", "256"])
@pytest.mark.parametrize("frozen", [True, False])
def test_other_recipes_and_ops(device, unsplit, recipe, frozen):
    weights, biases = layer(HEIGHTS["ragged"], device, frozen, recipe)
    x, rows = oracle.tokens(200, K, device), torch.rand(200, device=device)
    ops = dict(prologue=prologues.rms_norm(x[0]), epilogue=[epilogues.silu(), epilogues.row_scale(rows)], recipe=recipe)
    for out, w, bias in zip(linear(x, weights, biases, **ops), weights, biases, strict=True):
        assert_same_bits(out, linear(x, w, bias, **ops))


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [True, False])
def test_every_kernel_takes_several_weights(frozen):
    fusedfp8.set_sm_limit(16)
    weights, biases = layer(HEIGHTS["ragged"], "cuda", frozen)
    x, by_split = oracle.tokens(300, K, "cuda"), {}
    for config, split, outs in on_every_kernel(
        lambda: linear(x, weights, biases), list if frozen else one_of_each_family
    ):
        with oracle.naming(f"{config.name}, split {split}"):
            for out, first, w, bias in zip(outs, by_split.setdefault(split, outs), weights, biases, strict=True):
                oracle.assert_product(out, x, w, bias)
                assert_same_bits(out, first)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize(("n", "out_dtype"), [(256, None), (200, FP8)])
def test_a_gate_takes_its_halves_apart(device, unsplit, m, n, out_dtype, frozen):
    x, (weights, _) = oracle.tokens(m, K, device), layer((n, n), device, frozen)
    biases = [torch.randn(n, device=device) for _ in weights]

    @fusedfp8.epilogue(cuda="return gate * up;")
    def product(gate, up):
        return gate * up

    out = linear(x, weights, biases, epilogue=product(), out_dtype=out_dtype)
    gate, up = (linear(x, *each, out_dtype=torch.float32) for each in zip(weights, biases))
    assert_same_bits(out, quantize((gate * up).bfloat16()) if out_dtype else (gate * up).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 600])
def test_several_weights_are_one_launch(never_apart, m):
    x, (weights, biases) = oracle.tokens(m, 512, "cuda"), layer(HEIGHTS["ragged"], "cuda", k=512)
    assert len(gpu_activity(lambda: linear(x, weights, biases))) == 1


def test_a_list_of_one_gives_a_tuple_of_one(device):
    x, (weights, biases) = oracle.tokens(3, K, device), layer((128,), device)
    (out,) = linear(x, weights, biases)
    assert_same_bits(out, linear(x, weights[0], biases[0]))


@pytest.mark.parametrize("view", [lambda t: t, *oracle.VIEWS.values()], ids=["plain", *oracle.VIEWS])
def test_out_is_written_and_returned(device, view):
    x, (weights, _) = oracle.tokens(150, K, device), layer((264,), device)
    out = view(x.new_full((150, 264), float("nan")))
    if 0 in out.stride():
        with pytest.raises(ValueError, match="out must have memory"):
            linear(x, weights[0], out=out)
    else:
        assert linear(x, weights[0], out=out) is out
        assert_same_bits(out, linear(x, weights[0]))


def test_outs_may_be_the_columns_of_one_matrix_or_the_input(device):
    x, (weights, biases) = oracle.tokens(150, K, device), layer((K, 72), device)
    expected, joined = linear(x, weights, biases), x.new_empty(150, K + 72)
    linear(x, weights, biases, out=joined.split([K, 72], 1))
    assert_same_bits(joined, torch.cat(expected, 1))
    with pytest.raises(ValueError, match="overlap"):
        linear(x, weights, biases, out=[joined[:, :K], joined[:, K - 8 : -8]])
    assert_same_bits(linear(x, weights, biases, out=[x, joined[:, :72]])[0], expected[0])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_gradients_are_those_of_separate_calls(device, gated, prepare, fresh_compiler):
    x, (weights, biases) = oracle.tokens(40, 256, device), layer((128, 128), device, False, k=256)
    leaves = [each.requires_grad_() for each in (x, *weights, biases[0])]

    def joint():
        outs = linear(x, weights, biases, epilogue=[epilogues.swiglu()] if gated else [])
        return outs if gated else outs[0] - 2 * outs[1]

    first, second = (linear(x, *each) for each in zip(weights, biases))
    apart = torch.nn.functional.silu(first) * second if gated else first - 2 * second
    dy = torch.randn_like(apart)
    for ours, theirs in zip(torch.autograd.grad(prepare(joint)(), leaves, dy), torch.autograd.grad(apart, leaves, dy)):
        assert (ours - theirs).float().norm() <= 0.03 * theirs.float().norm()


def test_it_compiles_whole_with_any_token_count(device, fresh_compiler):
    weights, biases = layer((128, 256), device, k=256)

    def run(x, outs):
        return linear(x, weights, biases), linear(x, weights, biases, out=outs)

    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    for m in (5, 9):
        x = oracle.tokens(m, 256, device)
        outs = [x.new_empty(m, n) for n in (128, 256)]
        for ours, written, theirs in zip(compiled(x, outs)[0], outs, linear(x, weights, biases), strict=True):
            assert_same_bits(ours, theirs)
            assert_same_bits(written, theirs)


X, W = torch.ones(2, 128), torch.ones(8, 128)
BAD = {
    "at least one weight": lambda: linear(X, []),
    "at most 4": lambda: linear(X, [W] * 5),
    r"weight\[1\] must have weight\[0\]'s K": lambda: linear(X, [W, W[:, :64]]),
    r"weight\[1\] must have weight\[0\]'s dtype": lambda: linear(X, [W, W.half()]),
    "all are FP8Tensors": lambda: linear(X, [W, quantize_weight(W)]),
    "recipe": lambda: linear(X, [quantize_weight(W), quantize_weight(W, Recipe(power_of_two=True))]),
    "a bias or None for each": lambda: linear(X, [W, W], W[:, 0]),
    r"bias\[1\] must be \[8\]": lambda: linear(X, [W, W], [None, W[0]]),
    "other biases' dtype": lambda: linear(X, [W, W], [W[:, 0], W[:, 0].half()]),
    r"\[gate, up\]": lambda: linear(X, [W, W[:4]], epilogue=epilogues.swiglu()),
    "only Scalar and PerRow": lambda: linear(X, [W, W], epilogue=epilogues.column_scale(W[:, 0])),
    "single product": lambda: linear(X, [W, W], out_dtype=FP8),
    "single weight": lambda: linear(X, [W, W], weight_grad_into=W),
    "a tensor for each": lambda: linear(X, [W, W], out=torch.ones(2, 8)),
    "one dtype": lambda: linear(X, [W, W], out=[torch.ones(2, 8), torch.ones(2, 8).half()]),
    "cannot both": lambda: linear(X, W, out=torch.ones(2, 8), accumulate_into=torch.ones(2, 8)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


@pytest.mark.gpu
@pytest.mark.parametrize("k", [512, 523, 16512])
@pytest.mark.parametrize("name", ["none", "norm", "gate"])
def test_a_cast_apart_gives_the_same_product(always_apart, name, k):
    x = oracle.tokens(70, 2 * k if name == "gate" else k, "cuda").view(2, 35, -1)
    before = {"none": [], "norm": [prologues.rms_norm(x[0, 0], 1e-3)], "gate": [prologues.swiglu()]}[name]
    options = dict(prologue=before, epilogue=epilogues.softcap(1e3), out_dtype=torch.float32)
    weights, biases = layer((264, 128), "cuda", k=k)
    oracle.poison_free_memory()
    for ours, fused in zip(linear_in_model(x, weights, biases, **options), linear(x, weights, biases, **options)):
        assert ((ours - fused).abs() <= 1e-5 * fused.abs().amax(-1, keepdim=True)).all()


def test_only_a_fused_model_casts_a_norm_apart_and_never_when_batch_invariant(always_apart):
    x, (weights, _) = oracle.tokens(70, 512, "cpu"), layer((128, 128), "cpu", k=512)
    with fake_driver.installed() as fake:
        for invariant, function, launches in (
            (False, linear, 1),
            (False, linear_in_model, 2),
            (True, linear_in_model, 1),
        ):
            fusedfp8.set_batch_invariant(invariant)
            fake.launches.clear()
            function(x, weights, prologue=prologues.rms_norm(x[0]))
            assert len(fake.launches) == launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "dtype"), [(512, torch.bfloat16), (523, torch.float32), (2 * 32768 + 136, torch.float16)]
)
@pytest.mark.parametrize("options", [{}, {"epilogue": epilogues.relu()}], ids=["shortcut", "general"])
def test_a_plain_layer_has_the_same_bits_when_it_casts_apart(k, dtype, options):
    fusedfp8.set_batch_invariant(True)
    x, w = oracle.tokens(70, k + 8, "cuda", dtype)[:, 8:], oracle.cast_weights(oracle.weights(264, k, "cuda"))
    bias, results = torch.randn(264, device="cuda"), []
    for always in (False, True):
        with casting_apart(always):
            oracle.poison_free_memory()
            results.append(linear(x, w, bias, **options))
            assert any("row_pass" in name for name in gpu_activity(lambda: linear(x, w, bias, **options))) == always
    assert_same_bits(*results)


def test_many_short_rows_are_not_cast_apart():
    floats = torch.empty(16384, 256, dtype=torch.bfloat16)
    frozen = fusedfp8.quantize_weight(floats[:256])
    with fake_driver.installed() as fake:
        linear(floats, frozen)
    assert len(fake.launches) == 1


def test_a_frozen_layer_casts_apart_for_middling_token_counts_alone():
    floats = torch.empty(4096, 1024, dtype=torch.bfloat16)
    frozen = fusedfp8.quantize_weight(floats)

    def launches(m, weight):
        fake.launches.clear()
        linear(floats.new_empty(m, 1024), weight)
        return len(fake.launches)

    with fake_driver.installed() as fake:
        assert [launches(m, frozen) for m in (1, 16, 128, 16384)] == [1, 1, 2, 1]
        assert launches(128, floats) == 1
        fusedfp8.set_sm_limit(100)
        assert launches(128, frozen) == 1
