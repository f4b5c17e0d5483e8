"""`moe` and `FusedFP8Experts`, against one pair of `linear` calls for each expert."""

import copy
import io

import oracle
import pytest
import torch
from forcing import forced, gpu_activity, on_every_kernel, one_of_each_family, problem_of
from oracle import FP8, assert_same_bits

import fusedfp8
from fusedfp8 import FP8Tensor, FusedFP8Experts, epilogues, linear, moe
from fusedfp8._launch.expert_steps import LEAST_PLACED_HEIGHT
from fusedfp8._planning.config import legal_configs, splits_of
from fusedfp8._planning.problem import Problem

E, H, INTERMEDIATE, TOP_K = 6, 400, 208, 3


@pytest.fixture
def weights(device):
    return oracle.stack(E, 2 * INTERMEDIATE, H, device), oracle.stack(E, H, INTERMEDIATE, device)


def inputs(tokens, device, experts=E, top_k=TOP_K, hidden=H):
    scores, ids = torch.rand(tokens, experts, device=device).topk(top_k)
    return oracle.tokens(tokens, hidden, device), ids, scores


def expert_by_expert(x, gate_up, down, ids, scores, activation=lambda _: epilogues.swiglu(), down_bias=None):
    """With no split, a row's bits do not depend on its neighbours, so this must match exactly."""
    fusedfp8.set_batch_invariant(True)
    total = torch.zeros(x.shape, device=x.device)
    rows = [
        linear(linear(x, gate_up[e], epilogue=activation(e), out_dtype=FP8), down[e], bias, out_dtype=x.dtype)
        for e, bias in enumerate([None] * len(down) if down_bias is None else down_bias)
    ]
    for choice, score in zip(ids.T, scores.float().T):
        for expert, each in enumerate(rows):
            total += (score[:, None] * each).where(choice[:, None] == expert, 0)
    return total.to(x.dtype)


@pytest.mark.parametrize("tokens", [1, 37, 700])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_bits_of_a_loop_over_experts(device, weights, tokens, frozen):
    x, ids, scores = inputs(tokens, device)
    expected = expert_by_expert(x, *weights, ids, scores)
    assert_same_bits(moe(x, *(map(fusedfp8.quantize_weight, weights) if frozen else weights), ids, scores), expected)


def test_each_token_is_near_the_unquantized_layer(device):
    layer, (x, ids, scores) = FusedFP8Experts(E, H, INTERMEDIATE, device=device), inputs(37, device)
    x = torch.randn_like(x)
    gate, up = torch.einsum("th,tjnh->tjn", x.float(), layer.gate_up_proj[ids]).chunk(2, -1)
    exact = torch.einsum("tji,tjhi,tj->th", torch.nn.functional.silu(gate) * up, layer.down_proj[ids], scores)
    assert ((layer.freeze()(x, ids, scores) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.1


@pytest.mark.gpu
def test_every_kernel_family_gathers():
    weights = oracle.stack(E, 2 * INTERMEDIATE, H, "cuda"), oracle.stack(E, H, INTERMEDIATE, "cuda")
    (x, ids, scores), frozen = inputs(300, "cuda"), [oracle.cast_weights(each) for each in weights]
    expected = expert_by_expert(x, *weights, ids, scores)
    for config, split, out in on_every_kernel(lambda: moe(x, *frozen, ids, scores), one_of_each_family):
        with oracle.naming(f"{config.name}, split {split}"):
            # A split's other order of sums can move an FP8 value by a step.
            assert ((out - expected).float().norm(dim=1) <= 0.02 * (split > 1) * expected.float().norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("sm_limit", [None, 3])
@pytest.mark.parametrize("flag", ["shares_tokens", "combines"])
def test_every_kernel_for_a_few_tokens(flag, sm_limit):
    weights = oracle.stack(40, 2 * 400, 1168, "cuda"), oracle.stack(40, 1168, 400, "cuda")
    frozen, cases = [oracle.cast_weights(each) for each in weights], [inputs(m, "cuda", 40, 11, 1168) for m in (1, 7)]
    expected = torch.cat([expert_by_expert(x, *weights, ids, scores) for x, ids, scores in cases])
    fusedfp8.set_sm_limit(sm_limit)  # with few SMs, a CTA has more tiles than a warp has lanes

    def run():
        oracle.poison_free_memory()
        return torch.cat([moe(x, *frozen, ids, scores) for x, ids, scores in cases])

    first = problem_of(run)
    problem = first if flag == "shares_tokens" else Problem(1168, 400, FP8, experts=40, combines=True)
    for config in legal_configs(problem):
        for split in [each for each in splits_of(problem, config) if each <= (sm_limit or each)]:
            with forced(problem, config, split), oracle.naming(f"{config.name}, split {split}"):
                error = (run() - expected).float().norm(dim=1)
                assert (error <= 0.02 * (split > 1) * expected.float().norm(dim=1)).all()


@pytest.mark.parametrize("tokens", [1, 700])
def test_fp8_tokens_give_the_bits_of_their_floats(device, weights, tokens):
    (x, ids, scores), frozen = inputs(tokens, device), [fusedfp8.quantize_weight(each) for each in weights]
    fusedfp8.set_batch_invariant(True)
    expected, cast = moe(x, *frozen, ids, scores), fusedfp8.quantize(x)
    assert_same_bits(moe(cast, *frozen, ids, scores), expected)
    assert_same_bits(moe(FP8Tensor(cast.data, cast.scale.contiguous()), *frozen, ids, scores), expected)


def test_biases_and_no_gate(device):
    up, down = oracle.stack(E, INTERMEDIATE, H, device), oracle.stack(E, H, INTERMEDIATE, device)
    (x, ids, scores), biases = inputs(5, device), [torch.randn(E, n, device=device) for n in (INTERMEDIATE, H)]
    expected = expert_by_expert(
        x, up, down, ids, scores, lambda e: [epilogues.bias(biases[0][e]), epilogues.relu()], biases[1]
    )
    options = {"activation": epilogues.relu(), "gate_up_bias": biases[0], "down_bias": biases[1]}
    assert_same_bits(moe(x, *map(fusedfp8.quantize_weight, (up, down)), ids, scores, **options), expected)


ROUTINGS = {
    "outside": lambda ids: ids.where(ids > 0, -1).where(ids < E - 1, E),
    "far outside": lambda ids: ids.where(ids > 1, ids + 2**32),
    "all outside": lambda ids: ids - E,
    "one expert": lambda ids: torch.full_like(ids, 4),
    "skewed": lambda ids: (torch.rand(ids.shape, device=ids.device) ** 6 * E).long(),
    "int32": lambda ids: ids.int(),
    "a view": lambda ids: ids.T.contiguous().T,
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("tokens", [5, 700])
def test_any_routing(device, weights, routing, tokens):
    x, ids, scores = inputs(tokens, device)
    ids = ROUTINGS[routing](ids)
    scores = scores.where((ids >= 0) & (ids < E), torch.nan).bfloat16()
    expected = expert_by_expert(x, *weights, ids, scores)
    assert expected.isfinite().all()
    assert_same_bits(moe(x, *map(fusedfp8.quantize_weight, weights), ids, scores), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("dtype", "hidden", "top_k"), [(torch.bfloat16, 400, 3), (torch.float32, 133, 11)])
def test_tall_experts_place_many_tokens(routing, dtype, hidden, top_k):
    width, tokens = LEAST_PLACED_HEIGHT // 2, 701
    weights = oracle.stack(E, 2 * width, hidden, "cuda"), oracle.stack(E, hidden, width, "cuda")
    x, frozen = oracle.tokens(tokens, hidden, "cuda", dtype), [fusedfp8.quantize_weight(each) for each in weights]
    scores = torch.rand(tokens, top_k, device="cuda")
    ids = ROUTINGS[routing](torch.randint_like(scores, E).long())
    expected = expert_by_expert(x, *weights, ids, scores)
    oracle.poison_free_memory()
    assert_same_bits(moe(x, *frozen, ids, scores), expected)
    assert any("place" in name for name in gpu_activity(lambda: moe(x, *frozen, ids, scores)))


@pytest.mark.parametrize(("dtype", "hidden", "top_k"), [(torch.float16, 264, 11), (torch.float32, 133, 1)])
def test_other_dtypes_widths_and_activations(device, dtype, hidden, top_k):
    weights = oracle.stack(40, 2 * 72, hidden, device), oracle.stack(40, hidden, 72, device)
    (x, ids, scores), bias = inputs(50, device, 40, top_k, hidden), torch.randn(40, 2 * 72, device=device)

    def activation(expert):
        return [epilogues.bias(bias[expert]), epilogues.geglu("tanh")]

    expected = expert_by_expert(x.to(dtype), *weights, ids, scores, activation)
    x, ids, scores = (each.unflatten(0, (2, 25)) for each in (x.to(dtype), ids, scores))
    assert_same_bits(moe(x, *weights, ids, scores, activation=activation(...)).flatten(0, 1), expected)


def test_no_tokens_and_no_choices(device, weights):
    x, ids, scores = inputs(5, device)
    assert moe(x[:0], *weights, ids[:0], scores[:0]).shape == (0, H)
    assert_same_bits(moe(x, *weights, ids[:, :0], scores[:, :0]), torch.zeros_like(x))


def new_layer(device):
    return FusedFP8Experts(E, H, INTERMEDIATE, device=device, dtype=torch.bfloat16)


def test_the_module_freezes_saves_and_copies(device):
    layer, arguments = new_layer(device), inputs(37, device)
    fusedfp8.set_batch_invariant(True)
    expected, floats = layer(*arguments), copy.deepcopy(layer.state_dict())
    assert set(layer.freeze().state_dict()) == {*floats, *(f"{name}_scale_inv" for name in floats)}
    for state in (floats, layer.state_dict()):
        other = new_layer(device).freeze()
        other.load_state_dict(state)
        assert_same_bits(other(*arguments), expected)
    torch.save(layer, file := io.BytesIO())
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(*arguments), expected)


@pytest.mark.parametrize(("backend", "frozen"), [("inductor", True), ("aot_eager", False)])
def test_it_compiles_with_gradients_on(device, backend, frozen, fresh_compiler):
    layer = new_layer(device).freeze() if frozen else new_layer(device)
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 37):
        x, ids, scores = inputs(tokens, device)
        outs = [each(x, ids, scores.requires_grad_()) for each in (run, layer)]
        assert_same_bits(*outs)
        assert_same_bits(*(torch.autograd.grad(out.sum(), scores)[0] for out in outs))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (8, 2), (9, 5), (700, 5)])
def test_few_launches_whose_graph_follows_new_routing_with_the_same_bits(tokens, launches):
    layer, arguments = new_layer("cuda").freeze(), inputs(tokens, "cuda")
    names = gpu_activity(lambda: layer(*arguments))
    assert len(names) == launches and all(name.startswith("fusedfp8_") for name in names), names
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*arguments)
    for _ in range(20):
        for old, new in zip(arguments, inputs(tokens, "cuda")):
            old.copy_(new)
        graph.replay()
        assert_same_bits(out, layer(*arguments))


@pytest.mark.gpu
def test_scratch_follows_the_choices_not_the_experts():
    layer = FusedFP8Experts(256, 512, 128, device="cuda", dtype=torch.bfloat16).freeze()
    arguments = inputs(20000, "cuda", 256, 2, 512)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer(*arguments)
    # Each choice has an FP8 row of each width and a BF16 one; each token has its output.
    assert torch.cuda.max_memory_allocated() - before < 1.1 * (40000 * (512 + 128 + 2 * 512) + 20000 * 2 * 512)


GOOD = {
    "x": torch.zeros(5, 8),
    "gate_up": torch.zeros(4, 6, 8),
    "down": torch.zeros(4, 8, 3),
    "expert_ids": torch.zeros(5, 2, dtype=torch.int64),
    "expert_weights": torch.zeros(5, 2),
}


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", torch.zeros(5, 9), ValueError, "x's last dimension"),
        ("x", [0.0] * 8, TypeError, "x must be a tensor"),
        ("x", fusedfp8.quantize_weight(GOOD["x"]), ValueError, "x's scale must be"),
        ("gate_up_bias", torch.zeros(4, 3), ValueError, r"bias .* must be \[4, 6\]"),
        ("down_bias", torch.zeros(4, 3), ValueError, r"down_bias must be \[4, 8\] or \[8\]"),
        ("down_bias", 1.0, TypeError, "down_bias must be a tensor"),
        ("gate_up", torch.zeros(4, 8, 6), ValueError, r"gate_up must be \[E, 2I, H\]"),
        ("down", torch.zeros(8, 3), ValueError, r"down must be \[E, N, K\]"),
        ("expert_ids", torch.zeros(5, 2), TypeError, "expert_ids must be int32 or int64"),
        ("expert_ids", GOOD["expert_ids"][:4], ValueError, r"expert_ids must be \[..., top_k\]"),
        ("expert_weights", torch.zeros(5, 3), ValueError, r"expert_weights must be \[5, 2\]"),
        ("activation", epilogues.silu(), ValueError, "activation must hold a gated op"),
        ("activation", [epilogues.swiglu(), epilogues.row_scale(torch.ones(5))], ValueError, "Scalar or PerColumn"),
    ],
)
def test_a_wrong_argument_is_named(name, value, error, message):
    with pytest.raises(error, match=message):
        moe(**GOOD | {name: value})
