"""What must hold of any chain's tiling, however the cost model ranks them."""

from unittest import mock

import pytest
import torch
from oracle import FP8

from fusedfp8 import epilogues, prologues
from fusedfp8._planning import chain_cost
from fusedfp8._planning.card import MENU_CARD, Card
from fusedfp8._planning.chain import chain_kernels, chain_plans
from fusedfp8._planning.chain_cost import choose_chain
from fusedfp8._planning.choice import choose
from fusedfp8._planning.problem import Problem, TypedOp

pytestmark = pytest.mark.usefixtures("short_menus")

NORM, GATE = TypedOp(prologues.rms_norm, (torch.bfloat16, None)), TypedOp(epilogues.swiglu, ())
CARDS = {
    "H100 SXM": MENU_CARD,
    "fewer SMs": Card(78, (78, 39, 24, 16, 14, 8, 8, 8)),
    "a slice with no large cluster": Card(16, (16, 8, 4, 4, 0, 0, 0, 0)),
}


def block(hidden, inner):
    gate_up = Problem(2 * inner, hidden, out_dtype=FP8, ops=(NORM, GATE))
    return Problem(hidden, hidden), gate_up, Problem(hidden, inner, FP8), Problem(hidden + 256, hidden, ops=(NORM,))


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize("sizes", [(4096, 14336), (8192, 28672), (1096, 3000)])
def test_a_chain_s_grid_is_resident_and_its_teams_take_every_tile(card, sizes):
    tilings = [each for m in (1, 9, 32, 64) if (each := choose_chain(block(*sizes), m, card))]
    assert tilings or card is not MENU_CARD
    for tiling in tilings:
        assert tiling.cluster > 1 and 1 <= tiling.clusters <= card.clusters[tiling.cluster - 1]
        for problem, step, plan in zip(tiling.kernel.problems, tiling.steps, chain_plans(tiling), strict=True):
            assert tiling.cluster % step.split == 0 and step.split <= problem.k_blocks
            assert 1 <= plan.step.teams <= plan.tiles.count == -(-problem.out_width // 128)
            assert max(plan.step.teams * step.split, plan.step.writers) <= tiling.clusters * tiling.cluster
            assert 1 <= plan.step.waiting_window <= plan.step.window <= tiling.kernel.layouts[0].stages


def test_a_single_gemm_takes_only_clusters_that_the_card_holds():
    card = CARDS["a slice with no large cluster"]
    assert all(choose(Problem(n, 8192), 1, card).cluster <= 4 for n in (128, 256, 1024))


def test_steps_that_the_kernel_cannot_link_have_no_kernel():
    plain, joint = Problem(256, 256), Problem(512, 256, joint_heights=(256, 256), joint_biases=(None, None))
    assert chain_kernels((plain, joint))
    for problems in ((plain,), (plain,) * 5, (joint, plain), (plain, Problem(256, 256, weight_dtype=torch.bfloat16))):
        assert not chain_kernels(problems)


def test_a_chain_that_cuts_no_k_still_has_clusters():
    """Without them its kernel would hang."""
    wide = (Problem(128, 128), Problem(132 * 128, 128))
    with mock.patch.object(chain_cost, "predict_separate", return_value=1e9):
        tiling = chain_cost.choose_chain.__wrapped__(wide, 1, MENU_CARD)
        assert [step.split for step in tiling.steps] == [1, 1] and tiling.cluster == 2
        assert chain_cost.choose_chain.__wrapped__(wide, 1, Card(1, (1, 0))) is None
