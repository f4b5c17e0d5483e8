"""The scripts in `examples/`. `test_real_model.py` runs the capture."""

import re
import runpy
from pathlib import Path

import torch

from fusedfp8._jit.compiler import compile_source
from fusedfp8._kernels.choice import menu
from fusedfp8._kernels.problem import Problem, TypedOp
from fusedfp8._kernels.source import gemm_source

CUSTOM_OP = str(Path(__file__).parents[1] / "examples" / "custom_op.py")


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
