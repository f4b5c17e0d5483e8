"""DDP, FSDP2 and tensor parallelism: two gloo ranks on the reference, and one NCCL rank on the kernels."""

import pytest
from processes import ROOT, run_ranks


def test_parallel_training_agrees_with_one_rank(device):
    ranks, hidden = (2, {"CUDA_VISIBLE_DEVICES": ""}) if device == "cpu" else (1, {})
    assert run_ranks(ranks, ROOT / "tests/integrations/ranks.py", device, **hidden).count("agrees") == ranks


def test_weights_gathered_in_fp8_give_the_ordinary_bits_for_half_the_bytes(device):
    ranks, hidden = (2, {"CUDA_VISIBLE_DEVICES": ""}) if device == "cpu" else (1, {})
    assert run_ranks(ranks, ROOT / "tests/integrations/gathering_ranks.py", device, **hidden).count("agrees") == ranks


@pytest.mark.slow
def test_gathering_in_fp8_on_a_single_rank():
    assert "agrees" in run_ranks(1, ROOT / "tests/integrations/gathering_ranks.py", "cpu", CUDA_VISIBLE_DEVICES="")
