"""The pass for training: which launches a step makes, what it saves, and that the gradients stay right."""

import copy
import functools
import re

import pytest
import torch
from fusing import Launches, converted, error, through_the_pass
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedfp8
from fusedfp8._bench import llama
from fusedfp8._fusion import shared_input
from fusedfp8._fusion.dry_run import fusing_backend
from fusedfp8._jit.compiler import compile_source
from fusedfp8._planning.card import MENU_CARD
from fusedfp8._planning.choice import cheapest
from fusedfp8._planning.problem import Problem
from fusedfp8._planning.source import gemm_source

pytestmark = pytest.mark.usefixtures("fresh_compiler")

K = 128


class Flow(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c, self.d, self.e = (nn.Linear(K, K, bias=False) for _ in range(5))
        self.biased, self.wide = nn.Linear(K, K), nn.Linear(K, 2 * K)
        self.narrow, self.slim = nn.Linear(K, 72), nn.Linear(K, 40, bias=False)
        self.norm, self.w = nn.RMSNorm(K, 1e-6), nn.Parameter(torch.randn(K))

    def forward(self, x):
        return self.function(self, x)


def tokens(shape=(3, 7), width=K, device="cpu"):
    return (torch.randn(*shape, width) * 2.0 ** torch.randint(-1, 3, (*shape, 1))).bfloat16().to(device)


def step(model, run, x, *arguments):
    """The outputs, and then each gradient there is."""
    x = x.detach().requires_grad_()
    outputs = run(x, *arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    dys = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    gradients = torch.autograd.grad(outputs, leaves, dys, allow_unused=True)
    return [*outputs, *(each for each in gradients if each is not None)]


def in_words(call):
    """As in `dx 2 prologue`: which GEMM, its number of weights if they are several, and its ops but for a bias."""
    name = {"": "y", "input": "dx", "weight": "dw"}[call.training.gradient]
    ops = ["prologue" if op.stage == "prologue" else op.name for op, _ in call.chain.steps() if op.name != "bias"]
    return " ".join([name, *[str(len(call.weights))] * (len(call.weights) > 1), *ops])


def assert_as_right(actual, unfused, exact):
    for each, plain, expected in zip(actual, unfused, exact, strict=True):
        assert (each.shape, each.dtype) == (plain.shape, plain.dtype)
        assert error(each, expected) <= 1.2 * error(plain, expected) + 0.004


def launches_of_a_right_step(model, x, *arguments, compile=through_the_pass, prepare=lambda model: None):
    unfused, fused = (converted(model, freeze=False, fuse=fuse) for fuse in (False, True))
    exact = copy.deepcopy(model).float()
    for each in (unfused, fused, exact):
        prepare(each)
    with Launches() as launches:
        actual = step(fused, compile(fused), x, *arguments)
    expected = step(exact, exact, x.float(), *(each.float() for each in arguments))
    assert_as_right(actual, step(unfused, unfused, x, *arguments), expected)
    return ", ".join(map(in_words, launches.calls))


def swiglu(m, x):
    h = m.norm(x)
    return x + m.c(F.silu(m.a(h)) * m.b(h))


def halves(m, x):
    gate, up = m.wide(x).chunk(2, -1)
    return m.biased(F.gelu(gate, approximate="tanh") * up)


def second_reader(m, x):
    h = F.gelu(m.a(x))
    return m.b(h), h


def partial_sum_is_read(m, x):
    h = x.sin()
    return m.a(h), m.b(x)


def weight_from_a_sibling(m, x):
    y = m.a(x)
    return torch.func.functional_call(m.b, {"weight": m.b.weight * y.mean((0, 1)).exp()}, x).flip(0)


def keeping_gemms(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op.namespace == "fusedfp8" else CheckpointPolicy.PREFER_RECOMPUTE


SWIGLU = "y 2, y prologue residual, dx, dw, dx 2 prologue, dw"
CASES = {
    "swiglu": (swiglu, SWIGLU),
    "halves of one layer": (halves, "y, y prologue, dx, dw, dx prologue, dw"),
    "gelu": (lambda m, x: m.biased(F.gelu(m.a(x))), "y, y prologue, dx, dw, dx prologue, dw"),
    "relu": (lambda m, x: m.b(m.a(x).relu()), "y relu, y, dx, dw, dx prologue, dw"),
    "a vector": (lambda m, x: m.b(F.silu(m.a(x)) * m.w.detach()), "y, y prologue, dx, dw, dx prologue, dw"),
    "biases and a ragged width": (lambda m, x: (m.narrow(x), m.a(x), m.biased(x)), "y 3, dx 3, dw"),
    "two ragged widths": (lambda m, x: (m.narrow(x), m.slim(x)), "y 2, dx, dw, dx, dw"),
    "five layers": (lambda m, x: (m.a(x), m.b(x), m.c(x), m.d(x), m.e(x)), "y 4, y, dx 4, dw, dw, dw, dw, dx, dw"),
    "other terms": (lambda m, x: (m.a(x), x.cos(), m.b(x.view(-1, K)), x * 2), "y 2, dx 2, dw"),
    "one output without a gradient": (lambda m, x: m.a(x).flip(0) * m.b(x).detach().flip(1), "y 2, dx, dw"),
    "one layer twice": (lambda m, x: (m.a(x).flip(0), m.a(x).flip(1)), "y 2, dx 2, dw"),
    "dear to copy together": (lambda m, x: (m.wide(x), m.a(x)), "y 2, dx, dw, dx, dw"),
    "different inputs": (partial_sum_is_read, "y prologue, y, dx, dw, dx, dw"),
    "a second reader": (second_reader, "y, y, dx, dw, dx prologue, dw"),
    "a norm's tail": (lambda m, x: m.b(m.norm(m.a(x))), "y, y, dx, dw, dx, dw"),
    "a weight from a sibling": (weight_from_a_sibling, "y, y, dx, dw, dx, dw"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_has_these_launches_and_right_gradients(case):
    function, expected = CASES[case]
    assert launches_of_a_right_step(Flow(function).bfloat16(), tokens()) == expected


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (
            None,
            "y 2, y prologue residual, y, y prologue residual, "
            "dx, y, dw, dx prologue, dw, dx, y 2, dw, dx 2 prologue, dw",
        ),
        (keeping_gemms, "y 2, y prologue, y, y prologue, dx, dw, dx prologue, dw, dx, dw, dx 2 prologue, dw"),
    ],
    ids=["all", "selective"],
)
def test_checkpointed_blocks_are_computed_again_one_at_a_time(policy, expected):
    options = {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy)} if policy else {}

    def second(m, x):
        return x + m.e(F.gelu(m.d(x)))

    def twice(m, x):
        if not torch.compiler.is_compiling():
            return second(m, swiglu(m, x))
        x = checkpoint(swiglu, m, x, use_reentrant=False, **options)
        return checkpoint(second, m, x, use_reentrant=False, **options)

    assert launches_of_a_right_step(Flow(twice).bfloat16(), tokens()) == expected


def test_only_layers_that_train_get_a_weight_gradient():
    model = Flow(lambda m, x: (m.a(x), m.biased(x), m.b(x), m.narrow(x))).bfloat16()
    launches = launches_of_a_right_step(model, tokens(), prepare=lambda each: each.a.requires_grad_(False))
    assert launches == "y 4, dx 4, dw, dw, dw"


def test_frozen_layers_share_an_input_gradient():
    model = Flow(swiglu).bfloat16().requires_grad_(False)
    unfused, fused, x = converted(model, fuse=False), converted(model), tokens()
    with Launches() as launches:
        actual = step(fused, through_the_pass(fused), x)
    assert [*map(in_words, launches.calls)][-2:] == ["dx", "dx 2 prologue"]
    assert_as_right(actual, step(unfused, unfused, x), step(model.float(), model, x.float()))


def test_each_weight_gradient_goes_into_its_own_buffer():
    model, x = Flow(lambda m, x: m.c(F.silu(m.a(x)) * m.biased(x))).bfloat16(), tokens((2, 150))
    buffers, gradients = [], []
    for fuse in (False, True):
        each = converted(model, freeze=False, fuse=fuse)
        buffers.append(torch.ones(2, K, K))
        each.a.weight_grad_into, each.biased.weight_grad_into = buffers[-1].clone().unbind()
        with Launches() as launches:
            gradients.append(step(each, through_the_pass(each), x))
        buffers[-1] = torch.stack([each.a.weight_grad_into, each.biased.weight_grad_into]) - 1
    assert ", ".join(map(in_words, launches.calls)) == "y 2, y prologue, dx, dw, dx 2 prologue, dw, dw"
    for unfused, fused in [buffers, *zip(*gradients, strict=True)]:
        assert error(fused, unfused) < 0.04


def test_fp32_masters_under_autocast():
    def function(m, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=hasattr(m.a, "recipe")):
            return swiglu(m, x)

    assert launches_of_a_right_step(Flow(function), tokens().float()) == SWIGLU


def test_one_graph_serves_every_token_count():
    model, graphs = Flow(swiglu).bfloat16(), []
    unfused, fused = (converted(model, freeze=False, fuse=fuse) for fuse in (False, True))
    fused.a.weight_grad_into = torch.zeros(K, K)
    unfused.a.weight_grad_into = torch.zeros(K, K)
    compiled = torch.compile(fused, backend=fusing_backend, fullgraph=True, dynamic=True)
    with torch._inductor.config.patch(joint_custom_post_pass=graphs.append):
        for shape in ((3, 7), (2, 200), (4, 32)):
            x = tokens(shape)
            for actual, expected in zip(step(fused, compiled, x), step(unfused, unfused, x), strict=True):
                assert error(actual, expected) < 0.04
    assert len(graphs) == 1 and error(fused.a.weight_grad_into, unfused.a.weight_grad_into) < 0.04


def test_layers_that_did_not_ask_are_left_alone():
    model = Flow(swiglu).bfloat16()
    both = nn.Sequential(*(converted(model, freeze=False, fuse=fuse) for fuse in (False, True)))
    with Launches() as launches:
        step(both, through_the_pass(both), tokens())
    assert ", ".join(map(in_words, launches.calls)) == f"y, y, y, {SWIGLU}, dx, dw, dx, dw, dx, dw"


def test_an_mlp_saves_its_gate_and_up_and_two_fp8_copies():
    fused = converted(Flow(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x))).bfloat16(), freeze=False)
    out = through_the_pass(fused)(tokens((4, 64)).requires_grad_())
    saved = [each.dtype for each in out.grad_fn.saved_tensors if each.numel() == out.numel()]
    assert sorted(map(str, saved)) == ["torch.bfloat16"] * 2 + ["torch.float8_e4m3fn"] * 2


def test_a_compiled_llama_block_takes_four_launches_and_eight(device):
    block, x = llama.Block(512, 640).to(device, torch.bfloat16), tokens((2, 150), 512, device)
    rotation = [torch.rand(150, 64, device=device).bfloat16() for _ in range(2)]
    compile = torch.compile if device == "cuda" else through_the_pass
    launches = launches_of_a_right_step(block, x, *rotation, compile=compile)
    # Inductor may put off a weight's gradient.
    assert sorted(launches.split(", ")) == sorted(f"y 3, y residual, {SWIGLU}, dx, dw, dx 3, dw".split(", "))


def test_a_large_mlp_s_gate_and_up_take_their_gradients_apart(device, monkeypatch):
    monkeypatch.setattr(shared_input, "LEAST_WIDTH_APART", 2 * K)
    model = Flow(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)))
    model.a, model.b, model.c = nn.Linear(2 * K, 4 * K), nn.Linear(2 * K, 4 * K), nn.Linear(4 * K, K)
    model, x = model.to(device, torch.bfloat16), tokens((2, 150), 2 * K, device)
    launches = launches_of_a_right_step(model, x, compile=torch.compile if device == "cuda" else through_the_pass)
    assert sorted(launches.split(", ")) == ["dw"] * 3 + ["dx", "dx prologue", "dx prologue", "y 2", "y prologue"]


def test_the_kernels_of_an_mlp_s_prologues_stay_in_registers():
    model = nn.ModuleDict({"a": nn.Linear(512, 2048), "b": nn.Linear(512, 2048), "c": nn.Linear(2048, 512, False)})
    m, x = converted(model.bfloat16(), freeze=False), tokens(width=512)
    with Launches() as launches:
        step(m, through_the_pass(lambda x: x + m.c(F.silu(m.a(x)) * m.b(x))), x)
    forward, backward = (Problem.of(call) for call in launches.calls if call.casts_both_ways)
    assert backward.ops[0].op.key.count("sigmoid") == 1
    for problem in (forward, backward):
        log = compile_source(gemm_source(problem, cheapest(problem, 2**16, MENU_CARD, False)[0][0])).log
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def test_the_report_tells_of_the_backward_pass():
    def report(function):
        fused = converted(Flow(function).bfloat16(), freeze=False)
        return str(fusedfp8.explain_fusion(fused, tokens().requires_grad_())).splitlines()[1:-1]

    assert report(swiglu) == [
        "  a + b: one input gradient, the derivative of the ops after it",
        "    left the norm before it: its weight needs a gradient",
        "  c: the ops before it, residual",
    ]
    assert report(lambda m, x: m.a(x.i0()))[1] == "    left the ops before it: a prologue cannot hold aten.i0"
