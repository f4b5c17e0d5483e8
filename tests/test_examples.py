"""The scripts in `examples/`. `test_real_model.py` runs the capture."""

import re
import runpy

import pytest
import torch
from processes import RANKS_ON_EACH_DEVICE, ROOT, run_python, run_ranks

from fusedfp8._jit.compiler import compile_source
from fusedfp8._planning.choice import menu
from fusedfp8._planning.problem import Problem, TypedOp
from fusedfp8._planning.source import gemm_source

CUSTOM_OP = str(ROOT / "examples" / "custom_op.py")
TRAIN = ROOT / "examples" / "train.py"


def test_custom_ops_are_near_the_unfused_result(device, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    runpy.run_path(CUSTOM_OP, run_name="__main__")
    assert 0 < float(re.search(rf"on {device}: ([\d.]+)%", capsys.readouterr().out)[1]) < 6


def test_custom_ops_compile_into_the_kernel():
    example = runpy.run_path(CUSTOM_OP)
    ops = TypedOp(example["modulate"], (torch.float32, torch.float32)), TypedOp(example["leaky_relu"], (None,))
    problem = Problem(256, 512, ops=ops)
    source = gemm_source(problem, menu(problem)[0])
    assert all(op.body.text in source.text for op, _ in ops)
    assert compile_source(source).cubin.startswith(b"\x7fELF")


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", output)]


@RANKS_ON_EACH_DEVICE
def test_expert_parallelism_gives_one_rank_s_bits(device, ranks):
    output = run_ranks(ranks, ROOT / "examples" / "expert_parallel.py", on=device)
    assert re.findall(r"by at most ([\d.e-]+|nan)", output) == ["0.0"] * ranks


@pytest.mark.parametrize(
    "model", [["--steps=30"], pytest.param(["--steps=40", "--experts=4"], marks=pytest.mark.slow)], ids=["dense", "moe"]
)
def test_the_training_example_learns_under_torchrun(tmp_path, model):
    sizes = [*model, "--width=128", "--layers=1", "--batch=2", "--length=64", "--held-out-batches=2"]
    output = run_ranks(2, TRAIN, *sizes, "--plot", tmp_path / "losses.png", on="cpu")
    in_bf16, in_fp8 = held_out_losses(output)
    assert in_fp8 < float(re.search(r"first loss ([\d.]+)", output)[1]) - 0.2 and 0 < abs(in_fp8 / in_bf16 - 1) < 0.01
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.parametrize(("option", "fp8_runs"), [("--fuse", 2), ("--experts=8", 1)], ids=["dense", "moe"])
def test_a_thousand_fp8_steps_end_within_one_percent_of_bf16(tmp_path, option, fp8_runs):
    print(output := run_python(TRAIN, option, "--plot", tmp_path / "losses.png"))
    in_bf16, *in_fp8 = held_out_losses(output)
    assert in_bf16 < 2 and len(in_fp8) == fp8_runs
    assert all(0 < abs(loss / in_bf16 - 1) < 0.01 for loss in in_fp8)
