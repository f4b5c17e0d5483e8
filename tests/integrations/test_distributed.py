"""DDP, FSDP2 and tensor parallelism: two ranks on the reference, and one and two on the kernels."""

import pytest
from processes import RANKS_ON_EACH_DEVICE, ROOT, run_ranks


@RANKS_ON_EACH_DEVICE
def test_parallel_training_agrees_with_one_rank(device, ranks):
    assert run_ranks(ranks, ROOT / "tests/integrations/ranks.py", device, on=device).count("agrees") == ranks


@RANKS_ON_EACH_DEVICE
def test_weights_gathered_in_fp8_give_the_ordinary_bits_for_half_the_bytes(device, ranks):
    assert run_ranks(ranks, ROOT / "tests/integrations/gathering_ranks.py", device, on=device).count("agrees") == ranks


@pytest.mark.slow
def test_gathering_in_fp8_on_a_single_rank():
    assert "agrees" in run_ranks(1, ROOT / "tests/integrations/gathering_ranks.py", "cpu", on="cpu")
