"""Which GEMMs the graph pass chains, and that a chain computes what its steps did."""

import pytest
import torch
from fusing import Launches, converted, error, through_the_pass
from torch import nn
from torch.nn import functional as F

import fusedfp8
from fusedfp8 import FusedFP8MLP, Recipe, explain_fusion
from fusedfp8._bench.decoder import DecoderBlock, Shape
from fusedfp8._fusion import graph_pass

pytestmark = pytest.mark.usefixtures("fresh_compiler")

K = 128


class Flow(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.RMSNorm(K, 1e-6)
        self.a, self.b, self.c, self.d, self.e, self.f = (nn.Linear(K, K) for _ in range(6))

    def forward(self, x):
        return self.function(self, x)


def mlp(m, x):
    h = m.norm(x)
    return x + m.d(F.silu(m.b(h)) * m.c(h))


def both(function, h):
    return function(h), h


def stored_into(x, h):
    x.add_(1)
    return h


# Each with its chains, as the places of their steps among the GEMMs.
FLOWS = {
    "an MLP": (mlp, [[0, 1]]),
    "from attention to attention": (lambda m, x: both(lambda h: m.e(m.norm(h)), mlp(m, x + m.a(x))), [[0, 1, 2, 3]]),
    "six layers": (lambda m, x: m.f(m.e(m.d(m.c(m.b(m.a(x).relu()))))), [[0, 1, 2, 3], [4, 5]]),
    "a product that is returned too": (lambda m, x: both(m.b, m.a(x)), [[0, 1]]),
    "a product that is the next one's residual": (lambda m, x: (lambda h: h + m.b(h))(m.a(x)), [[0, 1]]),
    "other leading dimensions": (lambda m, x: m.b(m.a(x).flatten(0, 1)) * x.flatten(0, 1).flip(0), [[0, 1]]),
    "an operand that is made later": (lambda m, x: m.b(m.a(x)) + x.cumsum(1), [[0, 1]]),
    "an operand that comes from the chain": (lambda m, x: (lambda h: m.b(h) + h.cumsum(1))(m.a(x)), []),
    "a factor that comes from the chain": (lambda m, x: (lambda h: m.b(h) * h[0, 0])(m.a(x)), []),
    "an operand that is drawn after another": (
        lambda m, x: (lambda h: (torch.poisson(h.abs()), m.b(h) + torch.poisson(x.abs())))(m.a(x)),
        [],
    ),
    "a cut by another op": (lambda m, x: mlp(m, m.a(x).cumsum(1)), [[1, 2]]),
    "a slice of the rows": (lambda m, x: m.b(m.a(x)[:, 1:]), []),
    "a norm that a router reads too": (lambda m, x: both(m.b, m.norm(x + m.a(x))), []),
    "one of several products": (lambda m, x: (m.c(m.a(x)), m.b(x)), []),
    "a write to the input between them": (lambda m, x: (lambda h: m.b(stored_into(x, h)) + x)(m.a(x)), [[0, 1]]),
}


def tokens(device, rows=7):
    return torch.randn(3, rows, K, device=device).bfloat16()


@pytest.mark.parametrize("name", FLOWS)
@torch.no_grad()
def test_a_chain_is_found_by_dataflow_and_changes_no_bit_of_the_reference(name, monkeypatch):
    function, chains = FLOWS[name]
    model, x = converted(Flow(function).bfloat16().eval()), tokens("cpu")
    with Launches() as launches, torch.random.fork_rng([]):
        actual = through_the_pass(model)(x.clone())
    monkeypatch.setattr(graph_pass, "link_chains", lambda *_: None)
    torch.testing.assert_close(actual, through_the_pass(model)(x.clone()), rtol=0, atol=0)
    assert launches.chains == chains


@pytest.mark.parametrize("options", [{"freeze": False}, {"recipe": Recipe("token", "channel")}])
@torch.no_grad()
def test_only_frozen_weights_in_blocks_are_chained(options):
    with Launches() as launches:
        through_the_pass(converted(Flow(mlp).bfloat16(), **options))(tokens("cpu"))
    assert len(launches.calls) == 2 and not launches.chains


def two_blocks(device):
    return nn.Sequential(*(DecoderBlock(Shape(512, 640, 128, 1536)) for _ in range(2))).to(device, torch.bfloat16)


@torch.no_grad()
def test_the_report_names_the_chains():
    report = explain_fusion(converted(two_blocks("cpu")), torch.randn(1, 3, 512).bfloat16())
    assert [[step.layers[0] for step in chain] for chain in report.chains] == [
        ["0.self_attn.o_proj", "0.mlp.gate_proj", "0.mlp.down_proj", "1.self_attn.q_proj"],
        ["1.self_attn.o_proj", "1.mlp.gate_proj", "1.mlp.down_proj"],
    ]
    assert len(report.launches) == 8 and str(report).count("One launch for a few tokens: ") == 2


@torch.no_grad()
def test_one_compiled_graph_serves_few_tokens_and_many(device):
    model = two_blocks(device)
    fast, unfused = torch.compile(converted(model), fullgraph=True), converted(model, fuse=False)
    for index, m in enumerate((5, 31, 200)):
        x = torch.randn(1, m, 512, device=device).bfloat16()
        torch._dynamo.maybe_mark_dynamic(x, 1)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"), Launches() as launches:
            actual = fast(x)
        assert launches.chains == [[1, 2, 3, 4], [5, 6, 7]]
        exact = model(x) - x
        assert error(actual - x, exact) <= 1.15 * error(unfused(x) - x, exact) + 0.004


@torch.no_grad()
def test_a_frozen_mlp_is_a_chain_eagerly_and_compiled(device):
    model, x = FusedFP8MLP(K, 3 * K, device=device, dtype=torch.bfloat16).freeze(), tokens(device)
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with Launches() as launches:
            actual = run(x)
        assert launches.chains == [[0, 1]] and torch.equal(actual, model(x))
    with pytest.raises(TypeError, match="x must be BF16"):
        model(x.double())
    fusedfp8.set_batch_invariant(True)
    with torch.enable_grad():
        with_gradient = model(x.clone().requires_grad_())
    assert with_gradient.requires_grad and torch.equal(with_gradient, model(x))
