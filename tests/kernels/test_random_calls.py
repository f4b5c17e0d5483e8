"""Seeded draws of shapes, strides, dtypes, recipes, ops and routings, against the oracle.

A seed draws a layer, which fixes the kernels, and then many calls of it. The GPU runs 2,400 calls.
"""

import itertools
import random
from typing import NamedTuple

import oracle
import pytest
import torch
from oracle import FP8

import fusedfp8
from fusedfp8 import FP8Tensor, Recipe, epilogues, linear, prologues
from fusedfp8._ops.contract import Kind

FLOATS = [torch.bfloat16] * 3 + [torch.float16, torch.float32]
EPILOGUES = [None] * 6 + [each.values[0] for each in oracle.ops_in(epilogues)]
CALLS = {"cpu": 2, "cuda": 30}
SEEDS = [
    *(("cpu", seed) for seed in range(40)),
    *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(80)),
]


class Draw(random.Random):
    def width(self):
        return self.choice(
            [self.randint(1, 40), self.randint(1, 700), 8 * self.randint(1, 200), 128 * self.randint(1, 12)]
        )

    def count(self):
        return self.choice([self.randint(0, 20), self.randint(0, 300), self.randint(0, 1500), 128 * self.randint(1, 4)])

    def view(self, tensor):
        if tensor.ndim != 2 or not tensor.numel() or self.random() < 0.6:
            return tensor
        return self.choice(list(oracle.VIEWS.values()))(tensor)


class Layer(NamedTuple):
    device: str
    n: int
    k: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    out_dtype: torch.dtype
    recipe: Recipe

    def weight(self, draw, *experts):
        """As the call gets it, and as the oracle does."""
        floats = torch.bfloat16 if self.weight_dtype == FP8 else self.weight_dtype
        stack = torch.stack(
            [oracle.weights(self.n, self.k, self.device, floats) for _ in range(max(experts, default=1))]
        )
        w = stack if experts else draw.view(stack[0])
        cast = oracle.cast_weights(w, self.recipe)
        return cast if self.weight_dtype == FP8 else w, cast

    def tokens(self, draw, m):
        return draw.view(oracle.tokens(m, self.k, self.device, self.dtype))


def through(op, operands, product, slack):
    """The op's meaning, and how far it moves when its inputs move by their slack."""
    values = [
        value if each.kind is Kind.Scalar else value.double()[:, None] if each.kind is Kind.PerRow else value.double()
        for each, value in zip(op.parameters, operands)
    ]
    inputs, slacks = (each.chunk(1 + op.gated, -1) for each in (product, slack))
    exact = op.meaning(*inputs, *values)
    moved = [
        (op.meaning(*(x + sign * by for x, by, sign in zip(inputs, slacks, signs)), *values) - exact).abs()
        for signs in itertools.product((-1, 1), repeat=len(inputs))
    ]
    # The kernels' tanh and sigmoid are approximate; `test_ops.py` holds them to their own bounds.
    return exact, 1.1 * torch.stack(moved).amax(0) + 2e-3 * torch.stack(inputs).abs().prod(0) * (op.name not in EXACT)


EXACT = {"bias", "residual", "row_scale", "column_scale", "relu"}


def dense(draw, layer):
    before, op, fp8_tokens = draw.choice([None, None, "scale", "norm"]), draw.choice(EPILOGUES), draw.random() < 0.2
    layer = layer._replace(n=2 * layer.n) if op and op.gated else layer

    def check():
        m, (w, cast), prologue, epilogue, factor = draw.count(), layer.weight(draw), [], [], 1
        seen = x = layer.tokens(draw, m)
        if before:
            gamma = torch.rand(layer.k, device=layer.device) + 0.5
            seen, prologue = x.float() * gamma, prologues.channel_scale(gamma)
        if before == "norm":
            prologue, factor = prologues.rms_norm(gamma, 0.01), (x.double().square().mean(1, True) + 0.01).rsqrt()
        expected, slack = (each * factor for each in oracle.product(seen, cast))
        if op:
            width = layer.n // (1 + op.gated)
            shapes = {Kind.PerRow: (m,), Kind.PerColumn: (width,), Kind.PerElement: (m, width)}
            operands = [
                1.5 if each.kind is Kind.Scalar else draw.view(torch.randn(shapes[each.kind], device=layer.device))
                for each in op.parameters
            ]
            epilogue, (expected, slack) = op(*operands), through(op, operands, expected, slack)
        given = fusedfp8.quantize(x, layer.recipe) if fp8_tokens and not before else x
        out = linear(given, w, prologue=prologue, epilogue=epilogue, recipe=layer.recipe, out_dtype=layer.out_dtype)
        oracle.assert_within(out, expected, slack)

    return check


def training(draw, layer):
    layer = layer._replace(recipe=Recipe(power_of_two=layer.recipe.power_of_two))
    wanted = [draw.random() < 0.7, layer.weight_dtype != FP8, draw.random() < 0.5]
    wanted[0] |= not wanted[1]

    def check():
        m = max(1, draw.count())
        inputs = layer.tokens(draw, m), layer.weight(draw)[0], torch.randn(layer.n, device=layer.device)
        leaves = [each.requires_grad_() for each, flag in zip(inputs, wanted) if flag]
        dy = draw.view(oracle.gradients(m, layer.n, layer.device, layer.out_dtype))
        out = linear(*inputs, recipe=layer.recipe, out_dtype=layer.out_dtype)
        found = iter(torch.autograd.grad(out, leaves, dy))
        with torch.no_grad():
            oracle.assert_step([out, *(next(found) if flag else None for flag in wanted)], *inputs, dy, layer.recipe)

    return check


def stacked(draw, layer):
    experts, masked = draw.choice([1, 2, 3, 7, 33, 70]), draw.random() < 0.5
    layer = layer._replace(n=min(layer.n, 400), k=min(layer.k, 520))
    w, cast = layer.weight(draw, experts)

    def check():
        most = draw.count() // experts + 1
        counts = [draw.choice([0, most, draw.randint(0, most)]) for _ in range(experts)]
        bounds = torch.tensor(counts, device=layer.device, dtype=draw.choice([torch.int32, torch.int64]))
        x = layer.tokens(draw, experts * most if masked else sum(counts))
        if masked:
            x, out = x.unflatten(0, (experts, most)), x.new_full((experts, most, layer.n), 5, dtype=layer.out_dtype)
            fusedfp8.masked_linear(x, w, bounds, recipe=layer.recipe, out=out, expected_m=draw.randint(1, most))
        else:
            out = fusedfp8.grouped_linear(x, w, bounds.cumsum(0), recipe=layer.recipe, out_dtype=layer.out_dtype)
            x, out = x.split(counts), out.split(counts)
        for expert, count in enumerate(counts):
            assert (out[expert][count:] == 5).all()
            if count:
                one = FP8Tensor(cast.data[expert], cast.scale[expert], layer.recipe)
                oracle.assert_product(out[expert][:count], x[expert][:count], one)

    return check


def moe(draw, layer):
    """Against its own two GEMMs on rows that PyTorch sorted. Without a split, that must give the same bits."""
    experts, intermediate = draw.choice([1, 4, 9, 40]), min(layer.n, 300)
    gate_up = layer._replace(n=2 * intermediate).weight(draw, experts)[0]
    down = layer._replace(n=layer.k, k=intermediate).weight(draw, experts)[0]
    between = FP8 if (layer.recipe.activations, layer.recipe.block_k) == ("block", 128) else torch.bfloat16

    def check():
        fusedfp8.set_batch_invariant(True)
        x, top_k = layer.tokens(draw, draw.count() // 3 + 1), draw.randint(1, 4)
        ids = draw.view(torch.randint(-1, draw.randint(0, experts + 1), (len(x), top_k), device=layer.device))
        scores = draw.view(torch.rand(ids.shape, device=layer.device))
        keys, order = ids.where(ids >= 0, experts).flatten().sort(stable=True)
        offsets, options = keys.bincount(minlength=experts)[:experts].cumsum(0), {"recipe": layer.recipe}
        inner = fusedfp8.grouped_linear(
            x[order // top_k], gate_up, offsets, epilogue=epilogues.swiglu(), out_dtype=between, **options
        )
        rows = fusedfp8.grouped_linear(inner, down, offsets, out_dtype=x.dtype, **options)[order.argsort()]
        total = sum(score[:, None] * row for score, row in zip(scores.T, rows.view(*ids.shape, -1).unbind(1)))
        assert torch.equal(fusedfp8.moe(x, gate_up, down, ids, scores, **options), total.to(x.dtype))

    return check


@pytest.mark.parametrize(("device", "seed"), SEEDS)
def test_drawn_calls_match_the_oracle(device, seed):
    draw = Draw(seed)
    kinds = draw.choice([("block", "block")] * 2 + [("token", "channel")])
    recipe = Recipe(*kinds, draw.choice([128, 128, 256]), draw.random() < 0.3)
    dtypes = draw.choice(FLOATS), draw.choice(FLOATS + [FP8] * 4), draw.choice(FLOATS)
    layer, kind = (
        Layer(device, draw.width(), draw.width(), *dtypes, recipe),
        draw.choice([dense] * 4 + [training, stacked] * 2 + [moe]),
    )
    check = kind(draw, layer)
    for call in range(CALLS[device]):
        fusedfp8.set_sm_limit(draw.choice([None, None, draw.randint(1, 132)]))
        oracle.poison_free_memory(device)
        with oracle.naming(f"{kind.__name__}, call {call} of {layer}"):
            check()
