"""What must hold of any choice of kernel, however the cost model ranks them."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import FP8

from fusedfp8 import epilogues, prologues
from fusedfp8._calls.checks import MAX_ROWS, MAX_WIDTH
from fusedfp8._formats.blocks import BLOCK, FLOAT_DTYPES, ceil_div
from fusedfp8._planning.arguments import PASS_COUNTERS, SLICE_COUNTERS
from fusedfp8._planning.card import MENU_CARD
from fusedfp8._planning.choice import cheapest, choose, menu, tilings
from fusedfp8._planning.config import Source, layout_of, legal_configs, unit_rows
from fusedfp8._planning.cost import predict
from fusedfp8._planning.plan import make_plan
from fusedfp8._planning.problem import Problem, TypedOp

# Hopper's limits.
SM_SHARED_BYTES, RESERVED_BYTES_PER_CTA, MAX_THREADS, MAX_CLUSTER = 228 * 1024, 1024, 1024, 8
MAX_ELEMENTS = 2**38  # more than any card holds

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

widths = st.integers(1, 600) | st.integers(1, 256).map(lambda blocks: blocks * BLOCK) | st.integers(1, MAX_WIDTH // 2)
token_counts = st.integers(1, 300) | st.integers(1, 65536) | st.integers(1, MAX_ROWS)
sm_counts = st.sampled_from([1, 2, 3, 78, 114, 132]) | st.integers(1, 144)
calls = st.lists(st.tuples(token_counts, sm_counts), min_size=5, max_size=10)


@st.composite
def problems(draw):
    x_dtype, weight_dtype, out_dtype = (draw(st.sampled_from([*FLOAT_DTYPES, FP8])) for _ in range(3))
    before = [], [TypedOp(prologues.rms_norm, (torch.bfloat16, None))], [TypedOp(prologues.swiglu, ())]
    gated, accumulates = draw(st.booleans()), out_dtype == torch.float32 and draw(st.booleans())
    ops = draw(st.sampled_from(before)) * (x_dtype != FP8) + [TypedOp(epilogues.swiglu, ())] * gated
    n = draw(widths) * (1 + gated)
    k = min(draw(widths), MAX_ELEMENTS // n)
    return Problem(n, k, x_dtype, weight_dtype, out_dtype, tuple(ops), accumulates)


@seeded
@given(problems(), calls, st.booleans())
def test_any_problem_s_menu_choices_and_plans(problem, calls, batch_invariant):
    """In one test, as drawing up a problem's menu takes most of the time."""
    assert_the_menu_is_short_and_every_kernel_on_it_fits_an_sm(problem)
    assert_the_choice_covers_the_output_and_fits_the_card(problem, calls, batch_invariant)
    assert_a_plan_has_whole_tiles_in_each_raster_group_and_enough_counters(problem, calls, batch_invariant)


def assert_the_menu_is_short_and_every_kernel_on_it_fits_an_sm(problem):
    casts = 1 + (problem.x_dtype == FP8)
    assert 0 < len(menu(problem)) <= 12 - casts
    assert any(not config.multicast for config in menu(problem))  # or one free SM would have no kernel
    for config in menu(problem):
        layout = layout_of(problem, config)
        assert config.ctas_per_sm * (layout.shared_bytes + RESERVED_BYTES_PER_CTA) <= SM_SHARED_BYTES
        assert layout.stages >= 2 and 32 * config.warps <= MAX_THREADS
        assert (config.token_source is Source.FP8) == (problem.x_dtype == FP8)
        assert (config.weight_source is Source.FP8) == (problem.weight_dtype == FP8)


def assert_the_choice_covers_the_output_and_fits_the_card(problem, calls, batch_invariant):
    for m, sms in calls:
        tiling = choose(problem, m, MENU_CARD._replace(sms=sms), batch_invariant=batch_invariant)
        assert tiling.down * tiling.cluster_tokens >= m and tiling.cluster_tokens % tiling.config.tile_m == 0
        assert sms > 1 or not tiling.config.multicast
        assert tiling.across == ceil_div(problem.out_width, tiling.cluster_columns)
        assert tiling.clusters <= tiling.down * tiling.across * tiling.slices <= tiling.clusters * tiling.waves
        assert tiling.slices == 1 or (tiling.waves == 1 and tiling.ctas // tiling.slices * 8 <= SLICE_COUNTERS)
        assert 1 <= tiling.cluster <= min(MAX_CLUSTER, sms) and 1 <= tiling.ctas <= sms * tiling.config.ctas_per_sm
        assert 1 <= tiling.split <= (1 if batch_invariant else min(tiling.cluster * tiling.slices, problem.k_blocks))


def assert_a_plan_has_whole_tiles_in_each_raster_group_and_enough_counters(problem, calls, batch_invariant):
    for tokens, sms in calls:
        m = min(tokens, MAX_ELEMENTS // max(problem.n, problem.k))
        tiling = choose(problem, m, MENU_CARD._replace(sms=sms), batch_invariant=batch_invariant)
        plan, config = make_plan(problem, m, tiling), tiling.config
        for source, each, rows, scale_rows, tile_rows, counters in (
            (config.token_source, plan.token_pass, m, 1, tiling.cluster_tokens, PASS_COUNTERS["tokens"]),
            (
                config.weight_source,
                plan.weight_pass,
                problem.n,
                BLOCK,
                tiling.cluster_columns,
                PASS_COUNTERS["weights"],
            ),
        ):
            assert min(each.counter_shift, each.first_help, each.later_help, each.prefetch) >= 0
            if source is Source.SHARED_PASS:
                unit = unit_rows(problem, scale_rows)
                group_rows = each.units.group_rows.value * unit
                assert each.units.count == ceil_div(rows, unit) * problem.k_blocks < 2**31
                assert group_rows % tile_rows == 0 and each.batch >= 1
                assert ceil_div(rows, group_rows) * ceil_div(problem.k_blocks, 1 << each.counter_shift) <= counters


def test_the_table_of_choices_loses_little_to_asking_the_cost_model():
    for problem in (Problem(4096, 7168), Problem(1280, 8192), Problem(7168, 2048, x_dtype=FP8)):
        for m in (*range(1, 1025, 7), *range(1025, 70000, 997)):
            assert (
                predict(problem, m, choose(problem, m, MENU_CARD)) <= 1.03 * cheapest(problem, m, MENU_CARD, False)[1]
            )


def test_the_menu_loses_little_to_all_the_kernels_that_fit():
    for problem in (Problem(4096, 7168), Problem(1280, 8192), Problem(7168, 2048, x_dtype=FP8)):
        for m in (1, 16, 100, 256, 700, 4096, 20000):
            best = min(predict(problem, m, each) for each in tilings(problem, m, legal_configs(problem), MENU_CARD))
            assert predict(problem, m, choose(problem, m, MENU_CARD)) <= 1.05 * best


def test_the_next_kernel_may_not_start_early_under_an_sm_limit():
    problem = Problem(4096, 7168)
    for m in (1, 4096):
        assert make_plan(problem, m, choose(problem, m, MENU_CARD)).next_may_start
        assert not make_plan(problem, m, choose(problem, m, MENU_CARD.limited_to(100)), limited=True).next_may_start
