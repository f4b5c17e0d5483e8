"""Clusters that cast before they take tiles. However the work is shared out, the bits are those of the cast warps."""

from unittest import mock

import forcing
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same_bits

import fusedfp8
from fusedfp8 import epilogues
from fusedfp8._calls.call import Gradient, LinearCall, Training, Weight
from fusedfp8._formats.blocks import BLOCK, ceil_div
from fusedfp8._lowering.formula import variable
from fusedfp8._ops.chain import NO_OPS, flatten
from fusedfp8._ops.formula_ops import doubling_prologue
from fusedfp8._planning import choice, tiling
from fusedfp8._planning.arguments import PASS_COUNTERS
from fusedfp8._planning.card import MENU_CARD
from fusedfp8._planning.casters import Casters
from fusedfp8._planning.config import legal_configs
from fusedfp8._planning.plan import make_plan
from fusedfp8._planning.problem import Problem, TypedOp
from fusedfp8._planning.source import gemm_source
from fusedfp8._torch_ops import library

BF16, M = torch.bfloat16, 1403
FORWARD, BACKWARD = Training(copies_transposed=True), Training(Gradient.INPUT, True, torch.float32)
DOUBLING = doubling_prologue(variable("x") * variable("element0"), variable("x") + variable("element1"))


def forward(heights, k, dtype=BF16, epilogue=()):
    weights = [Weight(oracle.weights(n, k, "cuda", dtype)) for n in heights]
    return LinearCall(oracle.gradients(M, k, "cuda"), None, weights, flatten((), epilogue), BF16, training=FORWARD)


def backward(heights, k, frozen=False):
    weights = [oracle.weights(n, k, "cuda") for n in heights]
    parts = [Weight(w.data.T, w.scale.T) for w in map(oracle.cast_weights, weights)] if frozen else None
    dy = oracle.gradients(M, sum(heights), "cuda")
    return LinearCall(dy, None, parts or [Weight(w.T) for w in weights], NO_OPS, BF16, training=BACKWARD)


def with_derivative():
    dy, *operands = (oracle.tokens(M, 384, "cuda") for _ in range(3))
    return backward([768], 1096)._replace(x=dy, chain=flatten([DOUBLING(*operands)], ()))


CALLS = {
    "plain": lambda: forward([1160], 904),
    "unaligned": lambda: forward([1101], 523),
    "FP32 weight": lambda: forward([1160], 640, torch.float32),
    "residual": lambda: forward([1024], 640, epilogue=[epilogues.residual(oracle.tokens(M, 1024, "cuda"))]),
    "joint": lambda: forward([768, 256, 200], 640),
    "ragged joint": lambda: forward([648, 72, 384], 640),
    "gated": lambda: forward([1280], 640, epilogue=[epilogues.swiglu()]),
    "ragged gated": lambda: forward([1216], 640, epilogue=[epilogues.swiglu()]),
    "gate and up": lambda: forward([640, 640], 640, epilogue=[epilogues.swiglu()]),
    "input gradient": lambda: backward([904], 1160),
    "stacked": lambda: backward([384, 128, 256, 72], 1160),
    "frozen": lambda: backward([384, 200], 1160, frozen=True),
    "derivative": with_derivative,
}
# For four clusters: one caster that never takes a tile; casters that come back; and others that finish the cast.
PLANS = Casters(1, 99, 1, 2, 0), Casters(2, 2, 3, 1, 0), Casters(3, 1, 9999, 4, 0), Casters(4, 0, 0, 3, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_any_share_of_the_work_gives_the_same_bits(name):
    call = CALLS[name]()
    problem = Problem.of(call)

    def run(config):
        with forcing.forced(problem, config, 1):
            oracle.poison_free_memory()
            outputs = library.linear(call)
        # Past the last column, the scales are only padding.
        scales = outputs.transposed_scale.view(-1, ceil_div(call.k, 4) * 4)[:, : call.k]
        return *outputs.products, outputs.transposed_values, scales

    configs = legal_configs(problem)
    expected = run(configs[0])
    assert configs[0].casters == (name == "derivative")
    fusedfp8.set_sm_limit(8)
    largest = [each for each in configs if each.casters and each.multicast and each.tile_m * each.tile_n == 2**15]
    assert largest
    for config in largest:
        for plan in PLANS:
            with mock.patch.object(tiling, "plan_casters", return_value=plan), oracle.naming((config.name, plan)):
                for actual, wanted in zip(run(config), expected, strict=True):
                    assert_same_bits(actual, wanted)


@pytest.mark.gpu
def test_a_step_that_is_large_enough_for_casters():
    x, w, dy = (oracle.gradients(*shape, "cuda") for shape in ((8190, 4096), (4096, 4096), (8190, 4096)))
    leaves = [each.requires_grad_() for each in (x, w, torch.randn(4096).to(w))]
    results = []

    def step():
        out = fusedfp8.linear(*leaves)
        results[:] = out.detach(), *torch.autograd.grad(out, leaves, dy)

    assert ["casters" in name for name in forcing.gpu_activity(step)] == [True, True, False]
    with torch.no_grad():
        oracle.assert_step(results, *leaves, dy)
        assert_same_bits(fusedfp8.linear(*leaves), results[0])


# ---- The plan

widths = st.integers(1, 20000) | st.integers(1, 128).map(lambda blocks: blocks * BLOCK)
calls = st.lists(st.tuples(st.integers(1, 2**14) | st.integers(1, 2**22), st.integers(1, 144)), min_size=4, max_size=8)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(widths, widths, st.sampled_from(["plain", "gated", "joint", "derivative"]), calls)
def test_every_tile_is_taken_once_and_lies_in_one_raster_group(n, k, kind, calls):
    facts = {
        "plain": {"n": n, "k": k},
        "gated": {"n": 2 * n, "k": k, "ops": (TypedOp(epilogues.swiglu, ()),)},
        "joint": {"n": n + 256, "k": k, "joint_heights": (n, 256), "joint_biases": (None, None)},
        "derivative": {"n": n, "k": 256 * ceil_div(k, 256), "ops": (TypedOp(DOUBLING, (BF16, BF16)),)},
    }
    problem = Problem(**facts[kind], weight_dtype=BF16, copies_transposed=True)
    configs = [config for config in choice.menu(problem) if config.casters and not config.split_k]
    for m, sms in calls:
        for each in choice.tilings(problem, m, configs, MENU_CARD._replace(sms=sms)):
            plan = make_plan(problem, m, each, copies_transposed=True)
            others, before, count = plan.casters.first, plan.casters.tiles_before, plan.tiles.count
            assert 0 <= others < each.clusters and each.ctas <= sms
            # The scheduler's numbering has no gap if the others' waves are whole.
            assert before == others * each.casters.waves and (others > 0) == (each.casters.waves > 0)
            assert count <= before + (each.waves - each.casters.waves) * each.clusters

            tokens, weights = plan.token_pass, plan.weight_pass
            assert tokens.units.group_rows.value * BLOCK == plan.tiles.group_rows.value * each.cluster_tokens
            for name, cast in (("tokens", tokens), ("weights", weights)):
                used = (cast.units.last_group + 1) * ceil_div(problem.k_blocks, 1 << cast.counter_shift)
                assert used <= PASS_COUNTERS[name]
            if weights.units.last_group:
                tile_rows = each.cluster_columns * (1 + problem.gated)
                assert weights.units.group_rows.value * BLOCK % tile_rows == 0
                assert kind not in ("gated", "joint") or n % (BLOCK if kind == "gated" else tile_rows) == 0


@pytest.mark.parametrize("shape", [(4096, 4096), (14336, 4096), (1024, 8192)])
def test_training_adds_one_kernel_to_a_layer_s_and_splits_k_alike(shape):
    inference = Problem(*shape, weight_dtype=BF16)
    training = Problem(*shape, weight_dtype=BF16, copies_transposed=True)
    kernels = [{gemm_source(each, config) for config in choice.menu(each)} for each in (inference, training)]
    assert kernels[0] < kernels[1] and len(kernels[1] - kernels[0]) == 1
    for m in (*range(1, 2048, 37), 4096, 65536):
        assert choice.choose(inference, m, MENU_CARD).split == choice.choose(training, m, MENU_CARD).split
    assert choice.choose(training, 65536, MENU_CARD).config.casters
