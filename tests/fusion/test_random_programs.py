"""Random programs compute the same, fused or not. With `PROGRAMS=1000` in the environment, it tries more."""

import os
import random

import torch
from fusing import converted, launches_of, through_the_pass
from torch import nn
from torch.nn import functional as F

from fusedfp8._lowering.formula import CannotLower, evaluate
from fusedfp8._lowering.tracing import trace

COUNT = int(os.environ.get("PROGRAMS", 12))
WIDTH = 128


def tripled(tensor):
    tensor *= 3
    return tensor


def first_columns_doubled(tensor):
    tensor[..., :64] *= 2
    return tensor


# Each takes two earlier values and a number.
STEPS = {
    "add": lambda a, b, c: a + c * b,
    "mul": lambda a, b, c: a * b.tanh(),
    "div": lambda a, b, c: a / (1 + b.abs()),
    "silu": lambda a, b, c: a * torch.sigmoid(a),
    "gate": lambda a, b, c: F.silu(a) * b,
    "near silu": lambda a, b, c: a * torch.sigmoid(a) + torch.exp(-((8 * a - 11) ** 2)),
    "scaled silu": lambda a, b, c: a * torch.sigmoid(c * a),
    "gelu": lambda a, b, c: 0.5 * a * (1 + torch.erf(a * 0.7071067811865476)),
    "near gelu": lambda a, b, c: 0.5 * a * (1 + torch.erf(a * c)),
    "relu": lambda a, b, c: (a - c).relu(),
    "clamp": lambda a, b, c: a.clamp(-c, c),
    "where": lambda a, b, c: torch.where(a > c, b, a),
    "equal": lambda a, b, c: a + (a.clamp(max=c) == c) * b,
    "lerp": lambda a, b, c: torch.lerp(a, b, c),
    "floor": lambda a, b, c: a + b // 4,
    "rounded": lambda a, b, c: a.bfloat16().to(a.dtype),
    "double": lambda a, b, c: (a.double() * 100).clamp(max=700).exp().log1p().to(a.dtype) / 100,
    "in place": lambda a, b, c: tripled(a.clone()),
    "alias": lambda a, b, c: (lambda copy: (tripled(copy.detach()), copy)[1])(a * c),
    "columns": lambda a, b, c: first_columns_doubled(a.clone()),
    "part of a norm": lambda a, b, c: a * torch.rsqrt(a[..., :64].square().mean(-1, keepdim=True) + c),
    "norm": lambda a, b, c: a * torch.rsqrt(a.square().mean(-1, keepdim=True) + c),
    "by dtype": lambda a, b, c: a.clamp(-c, c) if a.dtype is torch.bfloat16 else a,
}


def random_steps(rng, inputs, length):
    """Each reads the value before it, and any earlier one."""
    choices = [(rng.choice(list(STEPS)), rng.randrange(inputs + index)) for index in range(length)]
    return [(name, other, rng.choice((0.3, 0.75, 1.0, 1.702))) for name, other in choices]


def run_steps(steps, *inputs):
    values = list(inputs)
    for name, other, number in steps:
        values.append(STEPS[name](values[-1], values[other], number))
    return values[-1]


def share_that_differs(actual, expected, tolerance):
    """A few values lie at a step's jump."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bound = tolerance * (expected.abs() + expected.abs().mean())
    return 1 - float(((actual - expected).abs() <= bound).float().mean())


def test_a_derived_op_is_its_function_or_is_refused():
    x, y, derived = 2 * torch.randn(16, WIDTH), 2 * torch.randn(16, WIDTH), 0
    for seed in range(25 * COUNT):
        steps = random_steps(rng := random.Random(seed), 2, rng.randint(1, 4))
        try:
            (formula,) = trace(lambda x, y, steps=steps: run_steps(steps, x, y), {"x": (3, 5), "y": (3, 5)})
        except CannotLower:
            continue
        if not any(name == "norm" for name, *_ in steps):  # whose sum only a prologue can take
            derived += 1
            found = evaluate(formula, {"x": x, "y": y}, x)
            assert share_that_differs(found, run_steps(steps, x, y), 1e-4) < 0.002, steps
    assert derived > 10 * COUNT


class Program(nn.Module):
    """Steps before two layers and after them. No layer follows, whose cast would blur a difference."""

    def __init__(self, rng):
        super().__init__()
        self.before, self.after = random_steps(rng, 1, rng.randint(0, 1)), random_steps(rng, 3, rng.randint(1, 4))
        self.gate, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        h = run_steps(self.before, x)
        return run_steps(self.after, x, self.up(h), self.gate(h))


def test_a_fused_model_computes_what_the_unfused_one_does(fresh_compiler):
    fusions = 0
    for seed in range(COUNT):
        torch.compiler.reset()
        model, x = Program(random.Random(seed)), 3 * torch.randn(2, 16, WIDTH)
        with torch.no_grad():
            found, launches = launches_of(through_the_pass(converted(model)), x)
            expected = converted(model, fuse=False)(x)
        fusions += launches != ["1 bias", "1"]
        assert share_that_differs(found, expected, 1e-3) < 0.005, (model.before, model.after, launches)
    assert fusions > COUNT / 2
