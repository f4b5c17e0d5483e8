"""The backward pass of `grouped_linear`, `moe` and `FusedFP8Experts`."""

import itertools
from unittest import mock

import fake_driver
import oracle
import pytest
import torch
from forcing import gpu_activity, largest_of_each_family, no_launchers, on_every_kernel
from oracle import FP8, assert_same_bits
from sorted_rows import SIZES, integers, offsets_of, runs
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusedfp8
from fusedfp8 import FP8Tensor, FusedFP8Experts, epilogues, grouped_linear, linear, moe, prologues
from fusedfp8._launch import expert_gradient
from fusedfp8._planning.config import Config, Source

N, K, TAIL = 416, 328, 21
E, H, INTERMEDIATE, TOP_K = 6, 272, 144, 3


def step(run, inputs, dy):
    """The output, and the gradient of each float input."""
    leaves = [each.detach().requires_grad_() if isinstance(each, torch.Tensor) else each for each in inputs]
    oracle.poison_free_memory(dy.device)
    out = run(*leaves)
    oracle.poison_free_memory(dy.device)
    out.backward(dy.to(out.dtype))
    return [out.detach(), *(getattr(each, "grad", None) for each in leaves)]


def assert_near(actual, expected, tolerance):
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == b.shape and (a - b).float().norm() <= tolerance * b.float().norm(), index


def assert_all_same_bits(actual, expected):
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        with oracle.naming(index):
            assert_same_bits(a, b)


# ---- grouped_linear


def grouped_inputs(device, n=N, k=K, dtype=torch.bfloat16):
    """Rows of no expert hold NaN."""
    x, dy = oracle.gradients(sum(SIZES) + TAIL, k, device, dtype), oracle.gradients(sum(SIZES) + TAIL, n, device, dtype)
    x[-TAIL:], dy[-TAIL:] = torch.nan, torch.nan
    return x, oracle.stack(len(SIZES), n, k, device).to(dtype), torch.randn(len(SIZES), n, device=device), dy


def grouped_step(x, w, bias, dy):
    offsets = offsets_of(SIZES, x.device)
    return step(lambda x, w, bias: grouped_linear(x, w, offsets, bias), (x, w, bias), dy)


def assert_grouped_step(results, x, w, bias, dy):
    out, dx, dw, db = results
    for expert, rows in enumerate(runs(SIZES)):
        if rows.start == rows.stop:
            assert not db[expert].any() and (dw is None or not dw[expert].any())
        else:
            found = out[rows], dx[rows], None if dw is None else dw[expert], db[expert]
            oracle.assert_step(found, x[rows], w[expert], bias[expert], dy[rows])
    assert not dx[-TAIL:].any()


@pytest.mark.parametrize(
    ("dtype", "n", "k"), [(torch.bfloat16, N, K), (torch.float16, 128, 256), (torch.float32, 133, 205)]
)
def test_each_expert_gets_a_dense_layer_s_gradients(device, dtype, n, k):
    inputs = grouped_inputs(device, n, k, dtype)
    results = grouped_step(*inputs)
    assert [each.dtype for each in results] == [dtype, dtype, dtype, torch.float32]
    assert_grouped_step(results, *inputs)


def test_frozen_experts_pass_the_input_gradient(device):
    x, w, bias, dy = grouped_inputs(device)
    assert_grouped_step(grouped_step(x, fusedfp8.quantize_weight(w), bias, dy), x, w, bias, dy)


@pytest.mark.gpu
def test_every_family_of_input_gradients():
    inputs = grouped_inputs("cuda")
    for config, split, results in on_every_kernel(lambda: grouped_step(*inputs), largest_of_each_family, "input"):
        with oracle.naming(f"{config.name}, split {split}"):
            assert_grouped_step(results, *inputs)


@pytest.mark.gpu
def test_a_weight_gradient_s_bits_follow_neither_the_tile_nor_the_sms():
    inputs = grouped_inputs("cuda")
    expected = grouped_step(*inputs)[2]
    for tile, limit in itertools.product(((256, 112), (256, 128), (128, 128)), (1, 9, None)):
        fusedfp8.set_sm_limit(limit)
        config = Config(*tile, Source.SHARED_PASS, Source.FP8, lean_producers=True)
        with mock.patch.object(expert_gradient, "config_of", return_value=config), no_launchers():
            assert_same_bits(grouped_step(*inputs)[2], expected)


@pytest.mark.gpu
def test_a_step_is_three_launches_and_a_graph_follows_new_offsets():
    x, w, _, dy = (each.nan_to_num() for each in grouped_inputs("cuda"))
    offsets = offsets_of(SIZES, "cuda")

    def run():
        leaves = [each.detach().requires_grad_() for each in (x, w)]
        return torch.autograd.grad(grouped_linear(*leaves, offsets), leaves, dy)

    names = gpu_activity(run)
    assert len(names) == 3 and sum("weight_gradient" in name for name in names) == 1, names
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    for sizes in (SIZES[::-1], [0] * 9, [0] * 8 + [len(x)]):
        offsets.copy_(offsets_of(sizes, "cuda"))
        graph.replay()
        assert_all_same_bits(results, run())


@pytest.mark.gpu
def test_more_blocks_of_tokens_than_counters():
    sizes = [100_000, 0, 77_001]
    x, dy = (oracle.tokens(sum(sizes), width, "cuda") for width in (136, 264))
    offsets = offsets_of(sizes, "cuda")
    dw = step(lambda w: grouped_linear(x, w, offsets), [oracle.stack(3, 264, 136, "cuda")], dy)[1]
    for expert in (0, 2):
        rows = runs(sizes)[expert]
        oracle.assert_product(dw[expert], dy[rows].T, oracle.cast_tokens(x[rows].T))


def test_wild_offsets_and_no_rows(device):
    x, w, bias = oracle.tokens(260, K, device), oracle.stack(4, N, K, device), torch.randn(N, device=device)
    dy, huge = oracle.tokens(260, N, device), torch.iinfo(torch.int64).max

    def results(offsets, rows=260):
        offsets = integers(offsets, device, torch.int64)
        return step(lambda x, w, bias: grouped_linear(x, w, offsets, bias), (x[:rows], w, bias), dy[:rows])

    assert_all_same_bits(results([-huge, 100, 40, huge]), results([0, 100, 100, 260]))
    assert not any(each.any() for rows in (0, 260) for each in results([0] * 4, rows))


def test_gradients_pass_through_ops_as_for_each_expert_alone():
    x, w, bias, dy = grouped_inputs("cpu")
    gamma, shared, rows = torch.rand(len(w), K), torch.rand(N // 2), torch.rand(len(x))
    rows[-TAIL:] = torch.nan
    inputs, dy = [x, w, bias, gamma, shared, rows], dy[:, : N // 2]

    def options(gamma, shared, rows):
        after = [epilogues.swiglu(), epilogues.column_scale(shared), epilogues.row_scale(rows)]
        return {"prologue": prologues.rms_norm(gamma), "epilogue": after, "out_dtype": FP8}

    def together(x, w, bias, *operands):
        return grouped_linear(x, w, offsets_of(SIZES, "cpu"), bias, **options(*operands)).dequantize()

    def apart(x, w, bias, gamma, shared, rows):
        parts = [linear(x[r], w[e], bias[e], **options(gamma[e], shared, rows[r])) for e, r in enumerate(runs(SIZES))]
        return functional.pad(torch.cat([part.dequantize() for part in parts]), (0, 0, 0, TAIL))

    fusedfp8.set_batch_invariant(True)
    assert_near(step(together, inputs, dy), step(apart, inputs, dy), 0.01)


# ---- moe


def layer_inputs(tokens, device, gated=True, biased=False):
    """x, the two stacks, the routing weights and any biases; the ids, which never name expert 2; and dy."""
    height = INTERMEDIATE * (1 + gated)
    shapes = [(tokens, H), (E, height, H), (E, H, INTERMEDIATE), (tokens, TOP_K), *[(E, height), (E, H)] * biased]
    x, gate_up, down, *rest = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    ids = torch.randint(-1, E + 1, (tokens, TOP_K), device=device)
    return [x, gate_up / 16, down / 12, *rest], ids.where(ids != 2, 3), torch.randn_like(x)


def layer_of(ids, **options):
    def run(x, gate_up, down, scores, gate_up_bias=None, down_bias=None):
        return moe(x, gate_up, down, ids, scores, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)

    return run


def exact_layer_of(ids, activation):
    def run(x, gate_up, down, scores, gate_up_bias=(0,) * E, down_bias=(0,) * E):
        outs = (activation(x @ gate_up[e].T + gate_up_bias[e]) @ down[e].T + down_bias[e] for e in range(E))
        return sum(scores.where(ids == e, 0).sum(-1, keepdim=True) * out for e, out in enumerate(outs))

    return run


def gated_by(function):
    return lambda sums: function(sums[:, :INTERMEDIATE]) * sums[:, INTERMEDIATE:]


FORMS = {
    "swiglu": (epilogues.swiglu(), gated_by(functional.silu), True, False),
    "biased geglu": (epilogues.geglu(), gated_by(functional.gelu), True, True),
    "no gate": (epilogues.gelu(), functional.gelu, False, True),
}


@pytest.mark.parametrize(
    ("device", "form", "tokens"),
    [
        *itertools.product(["cpu"], FORMS, (5, 300)),
        *(
            pytest.param("cuda", *case, marks=pytest.mark.gpu)
            for case in (("swiglu", 5), ("swiglu", 300), ("biased geglu", 300))
        ),
    ],
)
def test_a_layer_s_gradients_are_near_the_unquantized_ones(device, form, tokens):
    op, function, gated, biased = FORMS[form]
    inputs, ids, dy = layer_inputs(tokens, device, gated, biased)
    dropped = (ids < 0) | (ids >= E)
    inputs[3] = inputs[3].where(~dropped, torch.nan)
    results = step(layer_of(ids, activation=op), inputs, dy)
    assert_near(results, step(exact_layer_of(ids, function), [each.float() for each in inputs], dy), 0.11)
    _, _, d_gate_up, d_down, d_scores, *d_biases = results
    assert not d_scores[dropped].any() and not any(each[2].any() for each in (d_gate_up, d_down, *d_biases))
    assert_all_same_bits(step(layer_of(ids, activation=op), inputs, dy), results)
    if device == "cuda":
        reference = step(layer_of(ids.cpu(), activation=op), [each.cpu() for each in inputs], dy.cpu())
        # The tensor cores' sums move some values of each later cast by a step.
        assert_near([each.cpu() for each in results], reference, 0.035)


def test_swiglu_s_own_formula_agrees_with_autograd():
    inputs, ids, dy = layer_inputs(300, "cpu")
    by_autograd = [epilogues.swiglu(), epilogues.column_scale(torch.ones(INTERMEDIATE))]
    assert_near(step(layer_of(ids), inputs, dy), step(layer_of(ids, activation=by_autograd), inputs, dy), 0.003)


@pytest.mark.gpu
def test_every_kernel_family_keeps_the_sums():
    inputs, ids, dy = layer_inputs(300, "cuda")
    fusedfp8.set_batch_invariant(True)
    expected = step(layer_of(ids), inputs, dy)
    for config, split, results in on_every_kernel(lambda: step(layer_of(ids), inputs, dy), largest_of_each_family):
        with oracle.naming(f"{config.name}, split {split}"):
            assert_near(results, expected, 0.02 * (split > 1))


@pytest.mark.gpu
def test_a_layer_s_step_has_no_host_sync_and_repeats_its_bits():
    inputs, ids, dy = layer_inputs(12000, "cuda")
    leaves = [each.requires_grad_() for each in inputs]

    def run():
        return torch.autograd.grad(layer_of(ids)(*leaves), leaves, dy)

    assert sum("weight_gradient" in name for name in gpu_activity(run)) == 2
    expected = run()
    for _ in range(5):
        assert_all_same_bits(run(), expected)


def test_frozen_weights_and_no_grad_give_the_same_bits(device):
    (x, gate_up, down, scores), ids, dy = layer_inputs(300, device)
    fusedfp8.set_batch_invariant(True)
    out, dx, _, _, d_scores = step(layer_of(ids), (x, gate_up, down, scores), dy)
    frozen = step(layer_of(ids), (x, *map(fusedfp8.quantize_weight, (gate_up, down)), scores), dy)
    assert_all_same_bits([frozen[0], frozen[1], frozen[4]], [out, dx, d_scores])
    assert_same_bits(moe(x, gate_up, down, ids, scores), out)


def test_fp8_tokens_pass_their_gradient_on():
    inputs, ids, dy = layer_inputs(77, "cpu")
    identity = torch.eye(H)

    def through_fp8(x, *rest):
        return layer_of(ids)(linear(x, identity, out_dtype=FP8), *rest)

    assert_near(step(through_fp8, inputs, dy), step(layer_of(ids), inputs, dy), 0.08)


def test_leading_dimensions_no_tokens_and_no_choices():
    (x, *weights, scores), ids, dy = layer_inputs(12, "cpu")

    def results(change):
        return step(layer_of(change(ids)), (change(x), *weights, change(scores)), change(dy))

    for a, b in zip(results(lambda each: each.view(3, 4, -1)), results(lambda each: each), strict=True):
        assert_same_bits(a.view_as(b), b)
    for a, b in zip(results(lambda each: each[0]), results(lambda each: each[:1]), strict=True):
        assert_same_bits(a.view_as(b), b)
    without_choices = step(layer_of(ids[:, :0]), (x, *weights, scores[:, :0]), dy)
    assert not any(each.any() for each in (*results(lambda each: each[:0]), *without_choices))


@pytest.mark.parametrize("frozen", [True, False])
def test_it_saves_little_and_no_copy_of_a_weight(frozen):
    layer = FusedFP8Experts(E, H, INTERMEDIATE, dtype=torch.bfloat16)
    layer, ((x, _, _, scores), ids, _) = layer.freeze() if frozen else layer, layer_inputs(100, "cpu")
    own, saved = {each.data_ptr() for each in layer.state_dict().values()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(x.requires_grad_(), ids, scores)
    size = sum(each.untyped_storage().nbytes() for each in saved if each.data_ptr() not in own)
    assert 4 * INTERMEDIATE < size / ids.numel() < 2 * H / TOP_K * (not frozen) + 4 * INTERMEDIATE + 16


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_under_autocast_changes_no_bit(reentrant):
    inputs, ids, dy = layer_inputs(77, "cpu")
    inputs = [each.float() for each in inputs]
    with torch.autocast("cpu", torch.bfloat16):
        expected = step(layer_of(ids), inputs, dy)
        results = step(lambda *leaves: checkpoint(layer_of(ids), *leaves, use_reentrant=reentrant), inputs, dy)
    assert [each.dtype for each in results] == [torch.bfloat16, *[torch.float32] * 4]
    assert_all_same_bits(results, expected)


@pytest.mark.parametrize(
    ("device", "backend", "form"),
    [
        ("cpu", "inductor", "biased geglu"),
        ("cpu", "aot_eager", "swiglu"),
        pytest.param("cuda", "inductor", "swiglu", marks=pytest.mark.gpu),
    ],
)
def test_a_compiled_step_matches_for_any_token_count(device, fresh_compiler, backend, form):
    op, _, gated, biased = FORMS[form]
    compiled = torch.compile(
        lambda ids, *leaves: layer_of(ids, activation=op)(*leaves), fullgraph=True, dynamic=True, backend=backend
    )
    for tokens, stance in ((300, "default"), (257, "fail_on_recompile"), (5, "fail_on_recompile")):
        inputs, ids, dy = layer_inputs(tokens, device, gated, biased)
        with torch.compiler.set_stance(stance):
            results = step(lambda *leaves, ids=ids: compiled(ids, *leaves), inputs, dy)
        assert_near(results, step(layer_of(ids, activation=op), inputs, dy), 0.01 * (form == "biased geglu"))


def test_what_has_no_backward_pass_says_so():
    (x, gate_up, down, scores), ids, dy = layer_inputs(5, "cpu")
    with pytest.raises(NotImplementedError, match=r"no backward pass for Recipe\("):
        offsets, recipe = torch.tensor([5]), fusedfp8.Recipe("token", "channel")
        step(lambda w: fusedfp8.grouped_linear(x, w, offsets, recipe=recipe).sum(), [gate_up[:1]], torch.ones(()))
    with pytest.raises(NotImplementedError, match="no backward pass for masked_linear"):
        step(lambda x: fusedfp8.masked_linear(x, gate_up[:1], torch.tensor([5])).sum(), [x[None]], torch.ones(()))
    cast = fusedfp8.quantize_weight(down)
    with pytest.raises(NotImplementedError, match="no backward pass for an FP8Tensor's scale"):
        step(layer_of(ids), (x, gate_up, FP8Tensor(cast.data, cast.scale.requires_grad_()), scores), dy)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(layer_of(ids)(x.requires_grad_(), gate_up, down, scores), x, dy, create_graph=True)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_step_s_launches_stay_inside_their_tensors(frozen):
    (x, *weights, scores), ids, dy = layer_inputs(77, "cpu")
    weights = [fusedfp8.quantize_weight(each) if frozen else each for each in weights]
    with fake_driver.installed() as fake:
        step(layer_of(ids), (x, *weights, scores), dy)
    kinds = ["sort", "quantize", "gathered_keeps_sums", "", "combine", "quantize", "input_gradient_gathered", "swiglu"]
    kinds += [*["weight_gradient"] * 2 * (not frozen), "input_gradient", "combine"]
    for launch, kind in zip(fake.launches, kinds, strict=True):
        assert launch.name.startswith(f"fusedfp8_{kind}")
