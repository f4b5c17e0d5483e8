"""torch.compile, CUDA graphs, the profiler and autograd."""

import oracle
import pytest
import torch
from forcing import gpu_activity
from oracle import FP8, assert_same_bits
from torch import nn
from torch._dynamo.utils import counters

import fusedfp8
from fusedfp8 import FusedFP8Linear, FusedFP8MLP, epilogues, linear, prologues
from fusedfp8._formats.recipe import key_of
from fusedfp8._ops.chain import flatten

pytestmark = pytest.mark.usefixtures("fresh_compiler")

N, K, INTERMEDIATE = 320, 384, 256


def new_model(device, frozen=True):
    options = {"device": device, "dtype": torch.bfloat16}
    layers = FusedFP8MLP(K, INTERMEDIATE, **options), FusedFP8Linear(K, N, **options)
    return nn.Sequential(*(layer.freeze() if frozen else layer for layer in layers))


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(("backend", "frozen"), [("inductor", True), ("aot_eager", False)])
@torch.no_grad()
def test_one_compiled_graph_serves_every_token_count(device, backend, frozen):
    model = new_model(device, frozen)
    run = compiled(model, backend, dynamic=True)
    for m, stance in ((5, "default"), (8, "fail_on_recompile"), (600, "fail_on_recompile")):
        x = oracle.tokens(m, K, device)
        with torch.compiler.set_stance(stance):
            assert_same_bits(run(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_op_chains_follow_their_operands(device, dynamic):
    def function(x, w, gamma, rows, cap):
        after = [epilogues.softcap(cap), epilogues.geglu("tanh"), epilogues.row_scale(rows)]
        return linear(x, w, prologue=[prologues.rms_norm(gamma, eps=0.5)], epilogue=after, out_dtype=FP8)

    run, w = compiled(function, dynamic=dynamic), oracle.cast_weights(oracle.weights(2 * INTERMEDIATE, K, device))
    for m, cap in ((5, 2.0), (7, 0.25)):
        operands = oracle.tokens(m, K, device), w, torch.randn(K, device=device), torch.randn(m, device=device), cap
        assert_same_bits(run(*operands), function(*operands))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compiled_casts_and_accumulation_update_the_callers_tensor(device, backend):
    def function(x, w, total):
        for _ in range(2):
            linear(fusedfp8.quantize(x), fusedfp8.quantize_weight(w), accumulate_into=total)

    x, w, total = oracle.tokens(5, K, device), oracle.weights(N, K, device), torch.randn(5, N, device=device)
    expected = total.clone()
    function(x, w, expected)
    compiled(function, backend)(x, w, total)
    assert_same_bits(total, expected)


def op_calls(device):
    ops, x, w = torch.ops.fusedfp8, oracle.tokens(6, K, device).view(2, 3, K), oracle.weights(N, K, device)
    chain = *flatten((), [epilogues.bias(torch.randn(N, device=device).bfloat16())]), None, False, 0
    recipe, no_ops = key_of(fusedfp8.Recipe()), ("", [], [], None, False, 0)
    dy, columns = oracle.tokens(6, N, device), ops.cast_columns(x.view(6, K), None, *no_ops[:3], recipe)
    leaves = x.clone().requires_grad_(), None, w.clone().requires_grad_(), None
    chain, bf16 = (*chain, recipe, "", False, None), torch.bfloat16
    floats, cast_x, cast_w = (x, None, w, None, *chain), oracle.cast_tokens(x), oracle.cast_weights(w)
    return {
        "linear": (ops.linear.default, (*floats, torch.bfloat16)),
        "linear to FP8": (ops.linear.default, (*floats, FP8)),
        "linear of FP8": (ops.linear.default, (cast_x.data, cast_x.scale, cast_w.data, cast_w.scale, *chain, FP8)),
        "accumulate": (ops.linear_into.default, (*floats, torch.randn(2, 3, N, device=device), True)),
        "quantize": (ops.quantize.default, (x, recipe)),
        "quantize_weight": (ops.quantize_weight.default, (w, recipe)),
        "cast_columns": (ops.cast_columns.default, (dy, None, *no_ops[:3], recipe)),
        "input gradient": (ops.linear.default, (dy, None, w.T, None, *no_ops, recipe, "input", True, bf16, bf16)),
        "weight gradient of FP8": (
            ops.linear.default,
            (dy.T, None, *columns, *no_ops, recipe, "weight", False, bf16, bf16),
        ),
        "differentiable": (ops.differentiable_linear.default, (*leaves, *chain, bf16, None, None)),
    }


@pytest.mark.parametrize("name", op_calls("meta"))
def test_ops_pass_opcheck(device, name):
    # The schema check compares the inputs with `allclose`, which has no FP8 form.
    checks = ["test_schema"] * ("of FP8" not in name) + [
        "test_autograd_registration",
        "test_faketensor",
        "test_aot_dispatch_dynamic",
    ]
    assert torch.library.opcheck(*op_calls(device)[name], test_utils=checks) == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("frozen", [True, False])
def test_gradients_change_no_bit_of_the_forward_pass(device, prepare, frozen):
    model, x = new_model(device, frozen), oracle.tokens(5, K, device).requires_grad_()
    out = prepare(model)(x)
    with torch.no_grad():
        assert_same_bits(out, model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [True, False])
@torch.no_grad()
def test_a_graph_captures_new_token_counts_and_follows_new_inputs(frozen):
    model = new_model("cuda", frozen)
    model(oracle.tokens(5, K, "cuda"))
    inputs = [oracle.tokens(m, K, "cuda") for m in (3, 611)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [model(x) for x in inputs]
    for _ in range(2):
        for x in inputs:
            x.copy_(oracle.tokens(*x.shape, "cuda"))
        graph.replay()
        for x, out in zip(inputs, outputs):
            assert_same_bits(out, model(x))


@pytest.mark.gpu
def test_a_cold_kernel_compiles_during_capture(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path))
    x, w = oracle.tokens(600, 424, "cuda"), oracle.weights(152, 424, "cuda")  # no other test has this shape
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = linear(x, w)
    assert len(list(tmp_path.glob("*.cubin"))) == 1
    graph.replay()
    oracle.assert_product(out, x, w)


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead_mode_replays_the_eager_bits():
    model = new_model("cuda")
    run = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    for m in (5, 600):
        for _ in range(4):  # a warm-up, the capture, and replays
            x = oracle.tokens(m, K, "cuda")
            assert_same_bits(run(x).clone(), model(x))
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("m", [5, 600])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_layer_is_one_kernel_and_the_mlp_two(never_apart, frozen, m):
    (mlp, layer), x = new_model("cuda", frozen), oracle.tokens(m, K, "cuda")
    for run, count in ((lambda: layer(x), 1), (lambda: mlp(x), 2)):
        names = gpu_activity(run)
        assert len(names) == count and all(name.startswith("fusedfp8_") for name in names), names


@pytest.mark.parametrize("cast", [fusedfp8.quantize, fusedfp8.quantize_weight])
def test_compiled_dequantizing_keeps_a_ragged_block(device, cast):
    tensor = cast(oracle.tokens(200, 200, device))
    assert_same_bits(compiled(lambda each: each.dequantize(), "inductor")(tensor), tensor.dequantize())
