"""Transparent weights and the transformers quantizer, on two gloo ranks."""

from processes import ROOT, run_ranks


def test_two_ranks_agree_with_one(tmp_path):
    out = run_ranks(2, ROOT / "tests/integrations/model_ranks.py", tmp_path, on="cpu")
    assert out.count("agrees") == 2
