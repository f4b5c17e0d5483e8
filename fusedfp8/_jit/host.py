"""Runs the body of an op on the CPU, as C++, so that it can be checked without a GPU."""

import ctypes
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping

import torch

from .._ops.contract import Cuda
from .compiler import CompileError, compile_source
from .render import Program, headers, render

# The two instructions behind ops/math.cuh.
INSTRUCTIONS = {"ex2": "x = exp2f(x);", "rcp": "x = 1 / x;"}


def run_on_host(body: Cuda, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The inputs are FP32, on the CPU, and of one shape. NVRTC sees the body first, so that errors are CUDA's."""
    math = headers()["ops/math.cuh"]
    math = re.sub(r'(?m)^#(include|pragma).*$|asm\("(\w+).*;', lambda found: INSTRUCTIONS.get(found[2], ""), math)

    def program(host_math: str) -> Program:
        values = {"body": body, "file": json.dumps(body.file), "inputs": list(inputs)}
        return render("ops/check.cu.j2", "fusedfp8_op_check", host_math=host_math, **values)

    compile_source(program(""))
    stacked = torch.stack(list(inputs.values()), dim=-1)
    out = stacked.new_empty(stacked.shape[:-1])
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "body.so")
        command = [*compiler, "-x", "c++", "-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", "-o", library, "-"]
        try:
            done = subprocess.run(command, input=program(math).text, capture_output=True, text=True)
        except FileNotFoundError:
            raise CompileError(f"check_op needs a Hopper GPU or a C++ compiler, and {compiler[0]} is missing") from None
        if done.returncode:
            raise CompileError(f"the body is valid CUDA, but only a GPU can run it; as C++ it gives:\n{done.stderr}")
        pointers = ctypes.c_void_p(stacked.data_ptr()), ctypes.c_void_p(out.data_ptr())
        ctypes.CDLL(library).fusedfp8_op_check(*pointers, out.numel())
    return out
