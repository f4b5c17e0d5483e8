"""The graph pass, on small dataflows: which launches it makes, and that the result stays right."""

import pytest
import torch
from fusing import converted, error, launches_of, through_the_pass
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedfp8
from fusedfp8 import Recipe, explain_fusion

pytestmark = pytest.mark.usefixtures("fresh_compiler")

K = 128


class Flow(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c, self.d, self.e = (nn.Linear(K, K, bias=False) for _ in range(5))
        self.biased, self.narrow, self.wide = nn.Linear(K, K), nn.Linear(K, 72), nn.Linear(K, 2 * K, bias=False)
        self.norm, self.layer_norm = nn.RMSNorm(K, 1e-6), nn.LayerNorm(K)
        self.w = nn.Parameter(torch.randn(K))
        for each in (self.norm.weight, self.layer_norm.weight, self.layer_norm.bias):
            nn.init.normal_(each)

    def forward(self, x):
        return self.function(self, x)


def tokens(device="cpu", shape=(3, 7)):
    return (torch.randn(*shape, K) * 2.0 ** torch.randint(-1, 3, (*shape, 1))).bfloat16().to(device)


def models(function, device="cpu", **options):
    """In FP32, converted, and fused."""
    model = Flow(function).to(device).bfloat16().eval()
    unfused, fused = converted(model, **options | {"fuse": False}), converted(model, **options)
    return model.float(), unfused, fused


def assert_as_right(actual, unfused, exact):
    for each, plain, expected in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, unfused, exact))):
        assert (each.shape, each.dtype) == (plain.shape, plain.dtype)
        assert error(each, expected) <= 1.15 * error(plain, expected) + 0.004


def llama_norm(x, w, eps=1e-6):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def gemma_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + w.float())).type_as(x)


def both(function, h):
    return function(h), h


def block(m, x):
    h = m.norm(x)
    x = x + m.d(m.a(h).view(-1, 2, 64).softmax(-1).view_as(x) * m.b(h).flip(0) + m.c(h).flip(1))
    gate, up = m.wide(llama_norm(x, m.w)).chunk(2, dim=-1)
    return x + m.e(F.silu(gate) * up)


def modulated(x, scale, shift):
    return F.layer_norm(x, [K], eps=1e-6) * (1 + scale) + shift


def diffusion_block(m, x):
    scale, shift, gate = x[:, :3].tanh().flatten(1)[:, None].chunk(3, -1)
    h = modulated(x, scale, shift)
    x = x + gate * m.d(m.a(h).flip(1) * m.b(h).flip(0).sigmoid() + m.c(h).flip(1))
    return x + gate * m.biased(F.gelu(m.e(modulated(x, shift, scale)), approximate="tanh"))


BLOCK = ["rms_norm 3", "1 residual", "rms_norm 1 swiglu fp8", "1 residual"]

NORMS = {
    "module": (lambda m, x: m.a(m.norm(x)), "rms_norm 1"),
    "written out": (lambda m, x: m.a(llama_norm(x, m.w)), "rms_norm 1"),
    "a large epsilon": (lambda m, x: m.a(llama_norm(x, m.w, 9.0)), "rms_norm 1"),
    "one plus weight": (lambda m, x: m.a(gemma_norm(x, m.w)), "fused 1"),
    "no weight": (lambda m, x: m.a(F.rms_norm(x, [K])), "fused 1"),
    "a division": (lambda m, x: m.a(x * m.w / (0.5 + (x * x).mean(2, keepdim=True)).sqrt()), "rms_norm 1"),
    "a sum": (lambda m, x: m.a((x.square().sum(-1) / K + 0.5).pow(-0.5).unsqueeze(-1) * x * m.w), "rms_norm 1"),
    "normalize": (lambda m, x: m.a(F.normalize(x, dim=-1) * m.w * K**0.5), "fused 1"),
    "through views": (lambda m, x: m.a(m.norm(x.flatten(0, 1)).view(7, 3, K).clone()), "rms_norm 1"),
    "of a slice": (lambda m, x: m.a(m.norm(torch.cat([x, -x], -1)[..., 64:192])), "rms_norm 1"),
    "with another reader": (lambda m, x: both(m.a, m.norm(x)), "pass+ 1"),
    "that is the residual": (lambda m, x: m.a(h := m.norm(x)) + h, "pass+ 1 residual"),
    "with a shift": (lambda m, x: m.a(m.norm(x) + m.w), "pass 1"),
    "over tokens": (lambda m, x: m.a(x * x.square().mean(1, keepdim=True).rsqrt()), "1"),
    "of each head": (lambda m, x: m.a(F.rms_norm(x.view(3, 7, 2, 64), [64]).flatten(2)), "1"),
    "of other rows": (lambda m, x: m.a(x * x.flip(0).square().mean(-1, keepdim=True).rsqrt()), "pass 1"),
    "then transposed": (lambda m, x: m.a(m.norm(x).transpose(0, 1)), "1"),
    "modulated": (lambda m, x: m.a(m.norm(x) * x[:, :1]), "pass 1"),
}
ROW_PASSES = {
    "layer norm": (lambda m, x: m.a(m.layer_norm(x)), "pass 1"),
    "written out": (lambda m, x: m.a((h := x - x.mean(-1, True)) / (h.square().mean(-1, True) + 1).sqrt()), "pass 1"),
    "with Bessel's correction": (lambda m, x: m.a(x / x.var(-1, correction=100, keepdim=True)), "pass 1"),
    "a scale and shift for each sample": (lambda m, x: m.a(modulated(x, x[:, 2, None], x[:, 3, None])), "pass 1"),
    "for each token": (lambda m, x: m.a(modulated(x, x.flip(0), x.flip(1))), "pass 1"),
    "for each position": (lambda m, x: m.a(modulated(x, x[:1], x[2])), "pass 1"),
    "from a table": (lambda m, x: m.a(modulated(x, m.w + x[:, :1], m.w[None, None])), "pass 1"),
    "a factor for each row": (lambda m, x: m.a(m.layer_norm(x) * x[..., :1] * m.w[0]), "pass 1"),
    "a factor for each sample": (lambda m, x: m.a(m.layer_norm(x) * x[:, :1, :1]), "pass 1"),
    "positions for each sample": (lambda m, x: m.a(m.layer_norm(x) * (x[0].view(1, 7, K) * x[:1, :1] + m.w)), "pass 1"),
    "only a mean": (lambda m, x: m.a(x.mean(-1, True).expand_as(x)), "pass 1"),
    "samples that a view cuts": (lambda m, x: m.a(modulated(x, x[:, :1], m.w).view(7, 3, K)), "pass 1"),
    "of a sum that is read": (lambda m, x: both(lambda h: m.a(m.layer_norm(h)), x + x.flip(0)), "pass+ 1"),
    "of what its own scale reads": (lambda m, x: m.a(modulated(h := x + 1, h.flip(1)[:, :1], m.w)), "pass 1"),
    "a mean that is read": (lambda m, x: both(lambda mean: m.a(x - mean), x.mean(-1, True)), "1"),
    "a sandwich": (lambda m, x: both(lambda h: m.b(m.norm(h)), x + gemma_norm(m.a(x), m.w)), "1, pass+ 1"),
    "after the residual": (
        lambda m, x: m.c(F.gelu(m.b(h := m.layer_norm(m.a(x) + x)))) + h,
        "1 residual, pass+ 1 gelu_exact fp8, 1 residual",
    ),
    "two kept values": (lambda m, x: (h := x * 2, g := m.layer_norm(h), m.a(m.norm(g + h) + h)), "pass++ 1"),
    "for two launches": (
        lambda m, x: (m.a(h := m.layer_norm(x)), m.b(h), m.d(m.c(h).relu())),
        "pass 2, pass 1 relu fp8, 1",
    ),
    "over tokens": (lambda m, x: m.a(x - x.mean(1, True)), "1"),
    "a diffusion block": (diffusion_block, "pass 3, 1 fused, pass 1 gelu_tanh fp8, 1 bias fused"),
}
EPILOGUES = {
    "residual": (lambda m, x: x + m.biased(x), "1 bias residual"),
    "dropout that is off": (lambda m, x: F.dropout(m.a(x), 0.0, True).clone() + x, "1 residual"),
    "dtype round trip": (lambda m, x: (m.a(x).float() + x.float()).to(x.dtype), "1 residual"),
    "an FP32 residual": (lambda m, x: m.a(x) + x.float() * 3, "1 residual"),
    "views": (lambda m, x: m.a(x.view(-1, K)).view(3, 7, K) + x, "1 residual"),
    "a transposed residual": (lambda m, x: x.transpose(0, 1) + m.a(x.view(7, 3, K)), "1 residual"),
    "returned and normed": (lambda m, x: both(m.norm, x + m.a(x)), "1 residual"),
    "gelu": (lambda m, x: F.gelu(m.a(x)), "1 gelu_exact"),
    "x sigmoid x": (lambda m, x: (h := m.a(x)).sigmoid() * h, "1 silu"),
    "squared relu": (lambda m, x: m.a(x).relu_().square(), "1 fused"),
    "layer scale": (lambda m, x: x + m.w * m.a(x) * 0.5, "1 fused"),
    "for each row": (lambda m, x: m.a(x) * x[..., :1], "1 row_scale"),
    "for each sample": (lambda m, x: x + x[:, 2].unsqueeze(1) * m.a(x), "1 fused"),
    "a tensor of one": (lambda m, x: m.a(x) * m.w[0], "1 fused"),
    "another reader": (lambda m, x: both(F.relu, m.a(x)), "1"),
    "an op that cannot be lowered": (lambda m, x: torch.lgamma(m.a(x).abs() + 3), "1 fused"),
    "a larger result": (lambda m, x: m.a(x[:1]) + x, "1"),
    "another width": (lambda m, x: m.a(x).view(-1, 64) * m.w[:64], "1"),
    "a mask": (lambda m, x: m.a(x).masked_fill(x > 0, 1.0), "1"),
}
GATES = {
    "swiglu": (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), "2 swiglu fp8, 1"),
    "up first": (lambda m, x: m.c(m.biased(x) * F.gelu(m.a(x), approximate="tanh")), "2 geglu_tanh fp8, 1"),
    "clamped": (lambda m, x: m.a(x).clamp(max=1).sigmoid() * (m.b(x) + 1), "2 fused"),
    "chunks": (lambda m, x: F.silu((h := m.wide(x).chunk(2, -1))[0]) * h[1], "1 swiglu"),
    "value first": (lambda m, x: (h := m.wide(x).split([K, K], 2))[0] * F.gelu(h[1]), "1 fused"),
    "slices": (lambda m, x: F.silu((h := m.wide(x))[..., :K]) * h[..., -K:], "1 swiglu"),
    "interleaved": (lambda m, x: F.silu((h := m.wide(x))[..., ::2]) * h[..., 1::2], "1"),
    "overlapping": (lambda m, x: F.silu((h := m.wide(x))[..., :K]) * h[..., 64:192], "1"),
    "halves of the tokens": (lambda m, x: F.silu((h := m.a(x[:2]).chunk(2))[0]) * h[1], "1"),
    "a gate that is read": (lambda m, x: both(lambda gate: F.silu(gate) * m.b(x), m.a(x)), "2"),
    "other inputs": (lambda m, x: F.silu(m.a(x)) * m.b(x.flip(0)), "1 silu, 1 fused"),
}
JOINS = {
    "ragged": (lambda m, x: (m.narrow(x), m.a(x.view(-1, K)), m.wide(x.clone())), "3"),
    "five": (lambda m, x: (m.a(x), m.b(x), m.c(x), m.d(x), m.e(x)), "4, 1"),
    "one layer twice": (lambda m, x: (m.a(x), m.a(x).flip(0)), "2"),
    "a scaled query": (lambda m, x: (m.a(x) * 0.25, m.b(x), m.c(x)), "3"),
    "a changed input": (lambda m, x: (m.a(h := x + 1), m.b(h.mul_(2))), "1, 1"),
    "beside an MLP": (
        lambda m, x: (m.a(h := m.norm(x)), m.b(h), m.d(F.gelu(m.c(h)))),
        "rms_norm 2, rms_norm 1 gelu_exact fp8, 1",
    ),
    "FP8 to two": (lambda m, x: (m.b(h := m.a(x).relu().view(-1, K)), m.c(h)), "1 relu fp8, 2"),
    "FP8 through a view": (lambda m, x: m.b(m.a(x).view(-1, K)) + x.view(-1, K), "1 fp8, 1 residual"),
    "no FP8 for a residual": (lambda m, x: m.b(h := m.a(x)) + h, "1, 1 residual"),
    "a block": (block, ", ".join(BLOCK)),
}
CASES = {
    f"{kind}: {name}": case
    for kind, cases in {
        "norm": NORMS,
        "row pass": ROW_PASSES,
        "epilogue": EPILOGUES,
        "gate": GATES,
        "join": JOINS,
    }.items()
    for name, case in cases.items()
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_dataflow_gets_its_launches_and_stays_right(name):
    (function, expected), x = CASES[name], tokens()
    exact, unfused, fused = models(function)
    actual, launches = launches_of(through_the_pass(fused), x)
    assert sorted(launches) == sorted(expected.split(", "))
    assert_as_right(actual, unfused(x), exact(x.float()))


@pytest.mark.parametrize(
    "options",
    [{"freeze": False}, {"recipe": Recipe("token", "channel")}, {"recipe": Recipe(power_of_two=True)}],
    ids=["float weights", "whole rows", "powers of two"],
)
@torch.no_grad()
def test_other_weights_fuse_too(device, options):
    (exact, unfused, fused), x = models(block, device, **options), tokens(device)
    actual, launches = launches_of(through_the_pass(fused), x)
    has_fp8 = options.get("recipe") != Recipe("token", "channel")
    assert launches == [each if has_fp8 else each.removesuffix(" fp8") for each in BLOCK]
    assert_as_right(actual, unfused(x), exact(x.float()))


@torch.no_grad()
def test_under_autocast_the_residual_stays_in_fp32():
    (exact, unfused, fused), x = models(block), tokens().float()
    with torch.autocast("cpu", torch.bfloat16):
        (actual, launches), plain = launches_of(through_the_pass(fused.float()), x), unfused.float()(x)
    assert launches == BLOCK
    assert_as_right(actual, plain, exact(x))


@torch.no_grad()
def test_inductor_makes_one_graph_for_every_token_count():
    exact, unfused, fused = models(block)
    run = torch.compile(fused, fullgraph=True, dynamic=True)
    for shape, stance in (((3, 7), "default"), ((2, 4), "fail_on_recompile"), ((5, 121), "fail_on_recompile")):
        x = tokens(shape=shape)
        with torch.compiler.set_stance(stance):
            actual, launches = launches_of(run, x)
        assert launches == BLOCK
        assert_as_right(actual, unfused(x), exact(x.float()))


@pytest.mark.parametrize(
    "name",
    [
        "norm: through views",
        "epilogue: for each sample",
        "join: FP8 through a view",
        "row pass: a diffusion block",
    ],
)
@torch.no_grad()
def test_views_and_broadcasts_follow_dynamic_shapes(name):
    (function, expected), x = CASES[name], tokens()
    exact, unfused, fused = models(function)
    actual, launches = launches_of(through_the_pass(fused, dynamic=True), x)
    assert launches == expected.split(", ")
    assert_as_right(actual, unfused(x), exact(x.float()))


@torch.no_grad()
def test_an_epsilon_that_changes_is_followed():
    _, unfused, fused = models(lambda m, x: m.a(llama_norm(x, m.w, m.eps)))
    run, x = torch.compile(fused, fullgraph=True, dynamic=True), tokens()
    for fused.eps in (1e-6, 100.0, 1e4):
        unfused.eps = fused.eps
        actual, launches = launches_of(run, x)
        assert launches == ["rms_norm 1"] and error(actual, unfused(x)) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_cuda_graphs_replay_the_same_bits(dynamic):
    """Only fusedfp8's kernels compute here, so the interpreted graph has the bits of the compiled one."""
    fused = models(lambda m, x: x + m.c(F.silu(m.a(h := llama_norm(x, m.w, m.eps))) * m.b(h)), "cuda")[2]
    graphs, cases = torch.compile(fused, dynamic=dynamic, mode="reduce-overhead"), []
    torch._dynamo.utils.counters.clear()
    for shape, fused.eps in [((3, 7), 1e-6), ((2, 50), 1e-6)] + [((2, 50), 100.0)] * dynamic:
        inputs = [tokens("cuda", shape) for _ in range(4)]
        cases.append((fused.eps, inputs[-1], [graphs(x).clone() for x in inputs][-1]))
    for fused.eps, x, replayed in cases:
        assert torch.equal(replayed, through_the_pass(fused)(x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


@torch.no_grad()
def test_a_row_has_the_same_bits_in_any_batch(device):
    def function(m, x):
        x = x + x[:, :1] * m.a(gemma_norm(x, m.w))
        return x + m.d(F.silu(m.b(h := m.norm(x))) * m.c(h))

    fusedfp8.set_batch_invariant(True)
    run, x = through_the_pass(models(function, device)[2]), tokens(device, (5, 120))
    whole = run(x)
    for samples, length in ((1, 1), (1, 33), (2, 70)):
        assert torch.equal(run(x[:samples, :length].contiguous()), whole[:samples, :length])


@torch.no_grad()
def test_a_row_pass_gives_a_row_the_same_bits_however_its_operands_are_broadcast():
    def function(m, x):
        positions = m.w * torch.arange(x.shape[1]).to(x)[None, :, None].cos().flip(0)
        return m.a(m.layer_norm(x + 0.3 * positions) * (1 + x[:, :1, :1]))

    fusedfp8.set_batch_invariant(True)
    run, x = through_the_pass(models(function)[2]), tokens()
    whole = run(x)
    for samples, length in ((1, 1), (1, 7), (3, 1)):
        assert torch.equal(run(x[:samples, :length].contiguous()), whole[:samples, :length])


@pytest.mark.parametrize(
    ("device", "freeze"), [("cpu", True), ("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)]
)
def test_gradients_are_right(device, freeze):
    def gradients(model, run, x):
        x = x.detach().requires_grad_()
        wanted = [x, model.w, model.norm.weight] + ([] if freeze else [model.a.weight, model.e.weight])
        out = run(x)
        return out, *torch.autograd.grad(out, wanted, dy.to(out.dtype))

    (exact, unfused, fused), x, dy = models(block, device, freeze=freeze), tokens(device), tokens(device)
    actual = gradients(fused, torch.compile(fused, fullgraph=True), x)
    assert_as_right(actual, gradients(unfused, unfused, x), gradients(exact, exact, x.float()))


def test_gradients_are_right_when_the_backward_pass_computes_the_block_again():
    exact, unfused, fused = models(lambda m, x: checkpoint(block, m, x, use_reentrant=False))
    x, dy = tokens().requires_grad_(), tokens()
    runs = through_the_pass(fused), unfused, lambda x: exact(x.float()).bfloat16()
    assert_as_right(*(torch.autograd.grad(run(x), x, dy) for run in runs))


@torch.no_grad()
def test_layers_in_a_branch_fuse_but_cannot_be_explained():
    def branch(m, x):
        return torch.cond(x.isfinite().all(), lambda x: m.b(m.a(x).relu()) + x, torch.neg, (x,))

    (exact, unfused, fused), x = models(branch), tokens()
    actual, (code,) = run_and_get_code(torch.compile(fused, fullgraph=True), x)
    assert "epilogue.residual" in code and "fusable.default" not in code
    assert_as_right(actual, *(each.b(each.a(h).relu()) + h for each, h in ((unfused, x), (exact, x.float()))))
    with pytest.raises(RuntimeError, match="cannot follow fused layers into"):
        explain_fusion(fused, x)


@torch.no_grad()
def test_layers_that_did_not_ask_are_left_alone():
    _, unfused, fused = models(block)
    x = tokens()
    _, launches = launches_of(through_the_pass(lambda x: (unfused(x), fused(x))), x)
    assert sorted(launches) == sorted(["1"] * 6 + BLOCK)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@torch.no_grad()
def test_other_backends_and_export_run_the_layers_as_they_are(backend):
    _, unfused, fused = models(block)
    x = tokens()
    assert torch.equal(torch.compile(fused, backend=backend, fullgraph=True)(x), unfused(x))
    assert "fusable" not in str(torch.export.export(fused, (x,), strict=backend == "eager").graph)


@torch.no_grad()
def test_a_users_own_pass_runs_too_and_blocks_share_a_graph():
    graphs, x = [], tokens()
    first, second = (models(CASES["gate: swiglu"][0])[2] for _ in range(2))
    with torch._inductor.config.patch(post_grad_custom_pre_pass=graphs.append):
        assert launches_of(torch.compile(first), x)[1] == ["2 swiglu fp8", "1"]
        with torch.compiler.set_stance("fail_on_recompile"):
            assert launches_of(torch.compile(second), x)[1] == ["2 swiglu fp8", "1"]
    assert len(graphs) == 1


@torch.no_grad()
def test_a_hook_sees_its_layers_own_output():
    _, unfused, fused = models(CASES["gate: swiglu"][0])
    x, seen = tokens(), []
    fused.a.register_forward_hook(lambda module, args, out: seen.append(out))
    report = explain_fusion(fused, x)
    assert torch.equal(seen[0], unfused.a(x))
    assert report.launches[0].left == ["the ops after it: its result has another reader"]


def test_the_report_names_layers_and_reasons():
    fused, x = models(block)[2], tokens()
    with torch.no_grad():
        assert str(explain_fusion(torch.compile(fused), x)).splitlines() == [
            "Layer calls: 6. Launches: 4.",
            "  a + b + c: norm",
            "  d: residual",
            "  wide: norm, swiglu, FP8 output",
            "  e: FP8 input, residual",
            "One launch for a few tokens: d, wide, e.",
            "Outside any compiled graph: biased, narrow.",
        ]
    with pytest.raises(ValueError, match="fuse=False"):
        explain_fusion(models(block)[1], x)
