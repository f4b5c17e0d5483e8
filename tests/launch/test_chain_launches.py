"""When a chain is one launch, and what that launch is given. No GPU is needed."""

import itertools

import chains
import fake_driver
import pytest
import torch
from interrupts import interrupt_at

import fusedfp8
from fusedfp8 import FusedFP8MLP, Recipe
from fusedfp8._planning.chain import TILE_TOKENS

pytestmark = pytest.mark.usefixtures("short_menus")


@pytest.fixture
def fake():
    with fake_driver.installed() as installed:
        yield installed


def frozen_mlp(**options):
    return FusedFP8MLP(2048, 2048, dtype=torch.bfloat16, **options).freeze().requires_grad_(False)


def launches_for(fake, mlp, m):
    fake.launches.clear()
    mlp(torch.empty(m, mlp.hidden, dtype=torch.bfloat16))
    return len(fake.launches)


@pytest.mark.parametrize("name", sorted(chains.CHAINS.keys() - {"block of several waves"}))
def test_each_step_waits_for_the_ctas_of_the_one_before_and_reads_what_they_wrote(fake, name):
    for m, cluster in itertools.product((1, TILE_TOKENS[-1]), (2, 3, 8)):
        steps = chains.CHAINS[name](m, "cpu")
        with chains.forced(cluster):
            results = chains.run(steps)
        arguments = fake.chains[-1]
        assert len(arguments) == len(steps) and len({each.counters for each in arguments}) == 1
        for step, (before, after) in zip(steps, itertools.pairwise(arguments)):
            assert after.plan.step.writers == before.plan.step.teams * before.plan.split.value <= fake.launches[-1].ctas
            is_handed_on = after.tokens.matrix.values == before.products[0].matrix.values
            assert is_handed_on == (step.out_dtype == torch.float8_e4m3fn)
        if name.endswith("block"):
            assert arguments[2].operands[0].data == arguments[0].products[0].matrix.floats == results[0].data_ptr()


def test_only_a_few_tokens_take_one_launch(fake):
    mlp = frozen_mlp()
    assert [launches_for(fake, mlp, m) for m in (1, 16, TILE_TOKENS[-1] + 1, 0)] == [1, 1, 2, 0]


@pytest.mark.parametrize("reason", ["limit", "batch invariance", "green context", "recipe", "gradient"])
def test_it_takes_separate_launches_where_one_would_break_a_promise(fake, reason):
    mlp = frozen_mlp(recipe=Recipe(block_k=256) if reason == "recipe" else None)
    fusedfp8.set_sm_limit(131 if reason == "limit" else None)
    fusedfp8.set_batch_invariant(reason == "batch invariance")
    fake.is_green = reason == "green context"
    mlp.norm_weight.requires_grad_(reason == "gradient")
    assert launches_for(fake, mlp, 1) == 2 and not fake.chains


def test_a_bad_later_step_is_refused_before_any_launch(fake):
    steps = chains.block(3, "cpu")
    steps[3] = steps[3]._replace(weights=steps[2].weights)
    fake.launches.clear()
    with pytest.raises(ValueError, match="1024"):
        chains.run(steps)
    assert not fake.launches


def test_after_an_interrupt_at_any_line_a_chain_has_its_own_tensors(fake):
    ours, other = (chains.mlp(3, "cpu", 256, 256) for _ in range(2))
    with chains.forced(2):
        chains.run(ours)
        for line in itertools.count():
            fake_driver.forget_arguments()
            was_interrupted = interrupt_at(line, lambda: chains.run(other))
            (out,) = chains.run(ours)
            first, second = fake.chains[-1]
            weights = [each.weights[0].map[0] for each in (first, second)]
            assert weights == [step.weight.data_ptr() for step in ours]
            assert (first.tokens.matrix.floats, second.products[0].matrix.floats) == (ours.x.data_ptr(), out.data_ptr())
            if not was_interrupted:
                break
    assert line > 100
