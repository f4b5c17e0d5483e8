"""The chained kernel. Its hazards that could hang are in `isolated/`."""

import chains
import oracle
import pytest
import torch
from forcing import gpu_activity
from workloads import differing

import fusedfp8
from fusedfp8 import FP8Tensor, FusedFP8MLP, prologues
from fusedfp8._calls.chain_call import flatten_returned, following, one_by_one
from fusedfp8._planning.chain import TILE_TOKENS
from fusedfp8._reference import linear as reference
from fusedfp8._torch_ops import dispatch

pytestmark = pytest.mark.gpu

TOKENS = 1, 7, 16, 29, TILE_TOKENS[-1] - 1
TILINGS = (2, 0), (2, -1), (3, -1), (4, 1), (8, -1)  # a cluster's size, and the place of each step's split


def floats_of(outputs):
    return outputs.products if outputs.scale is None else [FP8Tensor(outputs.products[0], outputs.scale).dequantize()]


def assert_each_step_is_right(steps, outputs):
    """Each from the products that the kernel gave before it, so that no rounding is counted twice."""
    for index, step in enumerate(steps):
        call = following(step, outputs[:index])
        exact = reference.linear(call._replace(out_dtype=torch.float32)).products
        for actual, expected in zip(floats_of(outputs[index]), exact, strict=True):
            # The tensor cores' sums err by a share of the row's size, and E4M3 has three bits.
            rounding = 2.0**-4 + 2.0**-7 if step.out_dtype == oracle.FP8 else 2.0**-8
            limit = rounding * expected.abs() + 2.0**-8 * expected.abs().amax(-1, keepdim=True)
            wrong = ~((actual.float() - expected).abs() <= limit)
            assert not wrong.any(), f"step {index}: {int(wrong.sum())} are wrong, first {wrong.nonzero()[0].tolist()}"


@pytest.mark.parametrize("name", sorted(chains.CHAINS.keys() - {"odd block", "ragged mlp"}))
def test_each_step_is_right_on_every_tiling(name):
    for m in TOKENS:
        steps = chains.CHAINS[name](m, "cuda")
        for tiling in TILINGS:
            oracle.poison_free_memory()
            with chains.forced(*tiling), oracle.naming(f"{m} tokens, {tiling}"):
                assert_each_step_is_right(steps, dispatch.chain(steps))


WITHOUT_SUMS = {
    "block": lambda m: chains.block(m, "cuda", norm=prologues.channel_scale),
    "odd block": lambda m: chains.block(m, "cuda", 523, 131, 777, 5, prologues.channel_scale),
    "fp16": lambda m: chains.CHAINS["fp16"](m, "cuda"),
    "fp8": lambda m: chains.CHAINS["fp8"](m, "cuda"),
}


@pytest.mark.parametrize("name", WITHOUT_SUMS)
def test_with_k_uncut_it_has_the_bits_of_separate_launches(name):
    """So its casts are exact. A norm's sum of squares is added in another order, so these have none."""
    for m in (1, 29):
        steps = WITHOUT_SUMS[name](m)
        fusedfp8.set_batch_invariant(False)
        oracle.poison_free_memory()
        with chains.forced(2, 0):
            chained = chains.run(steps)
        fusedfp8.set_batch_invariant(True)
        for actual, expected in zip(chained, flatten_returned(steps, one_by_one(steps, dispatch.linear)), strict=True):
            oracle.assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", ["odd block", "ragged mlp"])
def test_where_its_fp8_rows_are_padded_it_agrees_with_the_reference(name):
    for m in (1, 29):
        steps = chains.CHAINS[name](m, "cuda")
        expected = flatten_returned(steps, one_by_one(steps, reference.linear))
        for tiling in TILINGS:
            oracle.poison_free_memory()
            with chains.forced(*tiling):
                actual = chains.run(steps)
            for ours, theirs in zip(actual[:3], expected):  # a value that rounds the other way moves all later ones
                assert ((ours.float() - theirs).norm(dim=1) <= 0.03 * theirs.float().norm(dim=1)).all(), (m, tiling)


@pytest.mark.parametrize("name", ["block", "ragged block", "mlp"])
def test_a_nan_and_an_inf_stay_in_their_rows(name):
    steps = chains.CHAINS[name](29, "cuda")
    with chains.forced(4):
        clean = chains.run(steps)
        steps.x[1, 200], steps.x[2, -1] = float("nan"), float("inf")
        results = chains.run(steps)
    for result, expected in zip(results, clean):
        assert not result[1:3].isfinite().any()
        result[1:3] = expected[1:3]
        oracle.assert_same_bits(result, expected)


@pytest.mark.parametrize("view", oracle.VIEWS.values(), ids=oracle.VIEWS)
def test_a_view_gives_the_bits_of_its_copy(view):
    steps = chains.block(7, "cuda")
    x = view(steps.x)
    with chains.forced(4):
        assert differing(*(chains.run([steps[0]._replace(x=each), *steps[1:]]) for each in (x, x.contiguous()))) == 0


def test_a_row_s_bits_do_not_depend_on_the_batch_when_that_is_asked_for():
    mlp, x = FusedFP8MLP(2048, 4096, device="cuda", dtype=torch.bfloat16).freeze(), oracle.tokens(300, 2048, "cuda")
    fusedfp8.set_batch_invariant(True)
    with torch.no_grad():
        assert all(torch.equal(mlp(x[:m]), mlp(x)[:m]) for m in (1, 16, 33))


@torch.no_grad()
def test_a_frozen_mlp_takes_a_few_tokens_in_one_launch(never_apart):
    mlp, x = FusedFP8MLP(2048, 4096, device="cuda", dtype=torch.bfloat16).freeze(), oracle.tokens(300, 2048, "cuda")
    (name,) = gpu_activity(lambda: mlp(x[:5]))
    assert name.startswith("fusedfp8_chain") and len(gpu_activity(lambda: mlp(x))) == 2
    few, many = (each[:5].float() - x[:5] for each in (mlp(x[:5]), mlp(x)))
    assert ((few - many).norm(dim=1) <= 0.03 * many.norm(dim=1)).all()
