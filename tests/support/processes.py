"""Runs Python in a process of its own, which a time limit can end even while a kernel hangs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RANKS_ON_EACH_DEVICE = pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 2), *(pytest.param("cuda", count, marks=pytest.mark.gpu) for count in (1, 2))]
)


def run_python(*arguments, seconds=300, **environment):
    """Its standard output."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path} | environment
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=seconds, env=environment
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def run_ranks(count, *arguments, on="cuda", **environment):
    if on == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"
    return run_python(*launcher, *arguments, **environment)
