"""Ops written only in PyTorch, and `check_op`."""

import functools
import inspect
import math

import oracle
import pytest
import torch
from oracle import ops_in
from torch.nn import functional as F

import fusedfp8
from fusedfp8 import PerColumn, PerElement, PerRow, Scalar, check_op, epilogue, epilogues, linear, prologue, prologues
from fusedfp8._jit.host import run_on_host
from fusedfp8._lowering.formula import evaluate, from_text, to_cuda, to_text
from fusedfp8._lowering.tracing import trace
from fusedfp8._ops.formula_ops import op_of_formulas, op_of_key

UNARY = "abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal square erf erfc floor ceil trunc round frac"
UNARY += " sign sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid relu nan_to_num"
ACTIVATIONS = "silu gelu mish elu selu celu softplus softsign tanhshrink logsigmoid leaky_relu relu6 hardtanh"
ACTIVATIONS += " hardsigmoid hardswish hardshrink softshrink"
BINARY = "add sub mul div pow maximum minimum fmax fmin atan2 copysign fmod remainder floor_divide rsub"
FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{name: lambda x, y, name=name: getattr(F, name)(x) for name in ACTIVATIONS.split()},
    **{name: lambda x, y, name=name: getattr(torch, name)(x, y) for name in BINARY.split()},
    "gelu tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "alpha": lambda x, y: torch.sub(x, y, alpha=3),
    "numbers first": lambda x, y: (1 - x) * 2**y + 3 / x,
    "powers": lambda x, y: x**2 + x**3 + y**-1 + y**-2,
    "roots": lambda x, y: x**0.5 + y**-0.5 + x**1.5,
    "clamps": lambda x, y: x.clamp(-1, 2) + x.clamp(max=0.5) + y.clamp_min(0) + x.clamp(min=y),
    "where": lambda x, y: torch.where((x > 0) & ~(y <= 1) | (x == y), x, 0),
    "masks": lambda x, y: x.masked_fill(y.isnan() ^ x.isinf(), 2.5) + (x >= y).float() + y * (x != 0),
    "infinity": lambda x, y: torch.where(x < 0, -math.inf, x),
    "fills": lambda x, y: torch.maximum(x, torch.zeros_like(x)) + torch.full_like(y, 2) * torch.tensor(0.25),
    "three inputs": lambda x, y: torch.addcmul(x, y, y, value=2) + torch.addcdiv(x, x, y),
    "threshold": lambda x, y: F.threshold(x, 0.5, -2),
    "logit": lambda x, y: torch.logit(x, 1e-3),
    "in place": lambda x, y: F.silu(x.clone().mul_(2), inplace=True).add_(y),
    "straight through": lambda x, y: x + (x.round() - x).detach(),
    "rounding": lambda x, y: (x * y).bfloat16().float(),
    "dropout off": lambda x, y: F.dropout(x, 0.5, training=False) * 2,
    "lerp": lambda x, y: torch.lerp(x, y, y.sigmoid()),
    "epsilon": lambda x, y: (x.sigmoid() + 1e-8).log(),
}
SPECIAL = torch.tensor([math.nan, 0, 1, -1, 0.5, -0.5, 2.5, -2.5, 0.01, 0.9, 3, -7, 25, -25, 80, -80, 1e4, -1e4])


def formula_of(function):
    (formula,) = trace(function, {"x": (3, 5), "y": (3, 5)})
    return formula


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_means_what_pytorch_does(name):
    x, y = torch.meshgrid(SPECIAL, SPECIAL, indexing="ij")
    formula = formula_of(FUNCTIONS[name])
    assert from_text(to_text(formula)) is formula
    actual = evaluate(formula, {"x": x, "y": y}, x)
    torch.testing.assert_close(actual, FUNCTIONS[name](x, y), rtol=1e-5, atol=1e-5, equal_nan=True)


EXACT = {
    "lerp's ends": lambda x, y: torch.lerp(x * 1e6, y, 1.0) + torch.lerp(y, x * 1e6, 0.0),
    "lerp's ends, by a tensor": lambda x, y: torch.lerp(x * 1e6, y, (x > 0).float()),
    "floor by infinity": lambda x, y: x // (y * math.inf),
    "floor by a fraction": lambda x, y: x // 0.1,
    "BF16's largest": lambda x, y: (x / 0).bfloat16().nan_to_num().float(),
    "BF16 equals a number": lambda x, y: (x.bfloat16() == 0.9).float() + (x.bfloat16() >= 0.01).float(),
    "BF16 plus a number": lambda x, y: (x.bfloat16() + 0.1234).float() * (0.77 - y.bfloat16()),
    "BF16's remainder": lambda x, y: F.hardshrink(x.bfloat16(), 0.9).float() + x.bfloat16().fmod(0.01).float(),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_formula_is_exact_where_a_rounding_would_show(name):
    x, y = torch.meshgrid(SPECIAL, SPECIAL, indexing="ij")
    actual = evaluate(formula_of(EXACT[name]), {"x": x, "y": y}, x)
    torch.testing.assert_close(actual, EXACT[name](x, y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * torch.sigmoid(x) + torch.exp(-((20 * x - 27) ** 2)),
        lambda x, y: x * torch.sigmoid(x + 1e6 - 1e6),
        lambda x, y: x * torch.sigmoid(1.00001 * x),
        lambda x, y: x * 0.5 * (1 + torch.erf(x * 0.707)),
    ],
)
def test_what_only_resembles_an_activation_keeps_its_terms(function):
    x = torch.linspace(-4, 4, 1001)
    torch.testing.assert_close(evaluate(formula_of(function), {"x": x}, x), function(x, x), rtol=1e-6, atol=3e-7)


def test_every_derived_body_computes_its_function():
    """All in one body, as a compile for each would take a minute."""
    cases = [f"if (which == {i}) {{ {to_cuda(formula_of(each))} }}" for i, each in enumerate(FUNCTIONS.values())]
    which, x, y = torch.meshgrid(torch.arange(len(cases)).float(), SPECIAL, SPECIAL, indexing="ij")
    body = epilogue(cuda="\n".join([*cases, "return 0;"]))(lambda x: x).body
    for name, actual in zip(FUNCTIONS, run_on_host(body, {"which": which, "x": x, "y": y})):
        expected = FUNCTIONS[name](x[0], y[0])
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5, equal_nan=True, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x, y: x * x.sigmoid() * y, "silu(x);mul(#0,y)"),
        (lambda x, y: x / (1 + torch.exp(-x)), "silu(x)"),
        (lambda x, y: 1 / (1 + torch.exp(-(x + y))), "add(x,y);sigmoid(#0)"),
        (lambda x, y: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu(x)"),
        (lambda x, y: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh(x)"),
        (lambda x, y: x * (1.702 * x).sigmoid(), "mul(x,+1.702);sigmoid(#0);mul(x,#1)"),
        (lambda x, y: x.clamp(max=1e6) * x.sigmoid(), "minimum(x,+1000000.0);sigmoid(x);mul(#0,#1)"),
    ],
)
def test_written_out_activations_get_the_fast_functions(function, text):
    assert to_text(formula_of(function)) == text


@epilogue()
def clamped_swiglu(gate, up, shift: PerColumn, scale: PerRow, rest: PerElement, limit: Scalar = 7.0):
    return F.silu(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + shift) * scale + rest


@epilogue()
def leaky(x, slope: Scalar = 0.1):
    return F.leaky_relu(x, slope)


@prologue()
def gemma_norm(x, weight: PerColumn, eps: Scalar = 1e-6):
    return x * (1 + weight), torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


@pytest.mark.parametrize("op", [clamped_swiglu, leaky(0.3), gemma_norm], ids=["gated", "number", "norm"])
def test_a_derived_body_passes_its_check(device, op):
    assert check_op(op, device=device) is None


def test_derived_ops_run_and_train(device):
    x, w = oracle.tokens(9, 256, device), oracle.cast_weights(oracle.weights(128, 256, device))
    gamma = torch.randn(256, device=device, requires_grad=True)
    by_hand = epilogue(cuda="return x > 0 ? x : 0.3f * x;")(lambda x: F.leaky_relu(x, 0.3))
    actual = linear(x, w, prologue=gemma_norm(gamma), epilogue=leaky(0.3), out_dtype=torch.float32)
    expected = linear(x, w, prologue=prologues.rms_norm(1 + gamma), epilogue=by_hand(), out_dtype=torch.float32)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), gamma) for each in (actual, expected)))


OUTSIDE = torch.ones(5)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.softmax(-1), "softmax"),
        (lambda x: x.cumsum(-1), "aten.cumsum"),
        (lambda x: torch.special.i0(x), "aten.i0"),
        (lambda x: x[:, :1] * x, "a slice"),
        (lambda x: x[..., :64] * x, "a slice"),
        (lambda x: x.clone().narrow(-1, 0, 5), "aten.slice"),
        (lambda x: x.double().exp().log1p().float(), "float64"),
        (lambda x: functools.reduce(lambda each, _: each.sin(), range(1001), x), "more than 1000 steps"),
        (lambda x: x + torch.rand_like(x), "aten.rand_like"),
        (lambda x: x.int().float(), "int32"),
        (lambda x: x.half().float(), "float16"),
        (lambda x: x - x.mean(-1, keepdim=True), "sum or mean"),
        (lambda x: x - x.mean(0, keepdim=True), "aten.mean"),
        (lambda x: x * OUTSIDE, "tensor from outside"),
        (lambda x: x / x.shape[-1], "shape"),
        (lambda x: x if torch.tensor(1.0) > 0 else -x, "torch.where"),
        (lambda x: (x, x), "2 results"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(function, named):
    with pytest.raises(TypeError, match=f"needs a `cuda` body.*{named}"):
        epilogue()(function)


def test_a_long_op_is_derived():
    op = epilogue()(lambda x: functools.reduce(lambda each, _: each.sin(), range(1000), x))
    assert op.body.text.count("sinf") == 1000


def test_an_operand_cannot_take_the_name_of_a_row_s_sum_or_width():
    def by_width(x, width: Scalar = 0.5):
        return x, torch.rsqrt(x.square().mean(-1, keepdim=True) + width)

    def by_sum(x, sum: Scalar = 0.5):
        return x, torch.rsqrt(x.square().mean(-1, keepdim=True) + sum)

    for function in (by_width, by_sum):
        with pytest.raises(TypeError, match="no operand of it can be named"):
            prologue()(function)


@epilogue()
def unless(x, flag: Scalar, slope: Scalar, limit: Scalar):
    return F.leaky_relu(x, slope).clamp(-limit, limit.abs()) * ~(flag > 0)


@pytest.mark.parametrize("flag", [0.0, 1.0])
def test_a_number_acts_as_a_tensor(device, flag):
    x, w = oracle.tokens(9, 128, device).requires_grad_(), oracle.cast_weights(oracle.weights(128, 128, device))
    numbers, scale = (flag, 0.25, 2.0), torch.ones(128, device=device, requires_grad=True)  # PyTorch differentiates it
    ops = unless(*numbers), unless(*torch.tensor(numbers, device=device))
    outputs = [linear(x, w, epilogue=[epilogues.column_scale(scale), op]) for op in ops]
    assert torch.equal(*outputs) and outputs[0].any() != flag
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), [x, scale]) for each in outputs))


def test_a_derived_op_keeps_the_numbers_that_it_read(device):
    x, w = oracle.tokens(9, 128, device).requires_grad_(), oracle.cast_weights(oracle.weights(128, 128, device))
    ops = [epilogue()(lambda x: x * factor) for factor in (2, 4)]  # noqa: B023
    outputs = [linear(x, w, epilogue=op()) for op in ops]
    first, second = (torch.autograd.grad(each.sum(), x)[0] for each in outputs)
    assert torch.equal(2 * outputs[0], outputs[1]) and torch.equal(2 * first, second)

    settings = {"factor": 2}
    op = epilogue()(lambda x: x * settings["factor"])
    settings["factor"] = 4
    with pytest.raises(RuntimeError, match="has changed since it was defined"):
        linear(x, w, epilogue=op()).sum().backward()


def test_a_scalar_cannot_steer_python():
    with pytest.raises(TypeError, match=r"branches needs a `cuda` body.*torch\.where"):

        @epilogue()
        def branches(x, sign: Scalar):
            return x if sign > 0 else -x


@pytest.mark.parametrize("key", ["epilogue=system(x)", "epilogue=add(x,y)", "epilogue=add(x,1};)", "kernel=x"])
def test_a_stored_key_cannot_smuggle_code(key):
    with pytest.raises(ValueError):
        op_of_key(key)


def test_a_formula_op_passes_its_check(device):
    formulas = map(from_text, ["add(column0,+1.0);mul(x,#0)", "mul(x,x)", "div(sum,width);add(#0,scalar1);rsqrt(#1)"])
    assert check_op(op_of_formulas("prologue", *formulas), device=device) is None


@pytest.mark.parametrize("op", ops_in(epilogues) + [each for each in ops_in(prologues) if each.id == "rms_norm"])
def test_the_built_in_ops_pass_the_check(device, op):
    assert check_op(op, device=device) is None


@pytest.mark.parametrize(
    ("cuda", "function", "message"),
    [
        ("return x * normal_cdf(x);", lambda x: F.gelu(x, approximate="tanh"), r"for x=-?\d"),
        ("return fminf(x, 100);", lambda x: x, "it gives 100, not"),
        ("return fmaxf(x, 0);", lambda x: x.relu(), "in 1 of 8192 values: for x=nan it gives 0, not nan"),
    ],
)
def test_the_check_finds_a_wrong_body(device, cuda, function, message):
    with pytest.raises(AssertionError, match=message):
        check_op(epilogue(cuda=cuda)(function), device=device)


def test_the_check_finds_a_wrong_factor(device):
    @prologue(cuda="return x;", term="return x * x;", factor="return rsqrtf(sum / (width - 1));")
    def norm(x):
        return x, x.square().mean(-1, keepdim=True).rsqrt()

    with pytest.raises(AssertionError, match="norm's CUDA term or factor differs"):
        check_op(norm, device=device)


def test_the_check_reports_a_typo_at_its_line(device):
    line = inspect.currentframe().f_lineno + 1
    op = epilogue(cuda="return twise(x);")(lambda x: 2 * x)
    with pytest.raises(fusedfp8.CompileError, match=rf"test_lowering\.py\({line}\).*twise"):
        check_op(op, device=device)


def test_the_check_says_when_it_has_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(fusedfp8.CompileError, match="no-such-compiler is missing"):
        check_op(leaky, device="cpu")
