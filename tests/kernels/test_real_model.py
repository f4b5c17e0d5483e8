"""The seven projections of one SmolLM2 block, on real text: outlier channels, and one token 1000 times the rest."""

import subprocess
import sys

import oracle
import pytest
import torch
from processes import ROOT

import fusedfp8

CAPTURED = ROOT / "captured" / "smollm2.pt"

pytestmark = pytest.mark.hub  # only the capture downloads, so with its file these tests need no network


@pytest.fixture(scope="module")
def block():
    if not CAPTURED.exists():
        subprocess.run([sys.executable, ROOT / "examples" / "capture_smollm2.py"], check=True)
    return torch.load(CAPTURED)


@pytest.fixture(params=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"])
def operands(request, block, device):
    return block[request.param]["input"].to(device), block[request.param]["weight"].to(device)


@pytest.mark.parametrize("tokens", [slice(None), slice(3)], ids=["all", "few"])
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "float"])
def test_projection_matches_the_oracle_and_is_near_the_unquantized_product(operands, frozen, tokens):
    x, w = operands[0][tokens], operands[1]
    out = fusedfp8.linear(x, fusedfp8.quantize_weight(w) if frozen else w)
    oracle.assert_product(out, x, w)
    exact = x.double() @ w.double().T
    assert ((out - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.06


@pytest.mark.gpu
def test_real_tensors_cast_to_the_reference_bits(block):
    for each in block.values():
        oracle.assert_same_bits(fusedfp8.quantize(each["input"].cuda()), oracle.cast_tokens(each["input"]))
        oracle.assert_same_bits(fusedfp8.quantize_weight(each["weight"].cuda()), oracle.cast_weights(each["weight"]))
