"""The parts of `fusedfp8 bench block` that need no GPU."""

import functools
import os
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from fusedfp8._bench import block, decoder, engine
from fusedfp8._bench.warming import run_in_processes
from fusedfp8._jit.compiler import compile_source

SHAPE = decoder.Shape(hidden=256, queries=384, keys=128, intermediate=512)


@torch.no_grad()
def test_the_block_has_the_bits_of_transformers_but_for_attention():
    sizes = dict(hidden_size=256, num_attention_heads=4, num_key_value_heads=1, head_dim=96, intermediate_size=512)
    ours = decoder.DecoderBlock(SHAPE._replace(keys=96)).bfloat16()
    theirs = LlamaDecoderLayer(LlamaConfig(**sizes, rms_norm_eps=decoder.EPS), 0).bfloat16()
    theirs.load_state_dict(ours.state_dict())
    attention = theirs.self_attn
    attention.forward = lambda hidden_states, **_: (attention.o_proj(attention.q_proj(hidden_states)), None)
    x = torch.randn(1, 5, 256).bfloat16()
    assert torch.equal(ours(x), theirs(x))


@torch.no_grad()
def test_a_compiler_cannot_drop_k_and_v():
    graph = make_fx(decoder.DecoderBlock(SHAPE))(torch.randn(5, 256)).graph
    graph.eliminate_dead_code()
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)) == 7


@pytest.mark.parametrize("function", ["add_norm_cast", "cast", "swiglu_cast"])
def test_the_engine_s_kernels_stay_in_registers(function):
    log = compile_source(engine.small_kernel(function)).log
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"} and "warning" not in log


def test_the_engine_takes_the_standard_blocks_and_no_ragged_one():
    assert all(engine.accepts(shape) for shape in block.STANDARD_BLOCKS)
    for change in ({"hidden": 384}, {"hidden": 8448}, {"keys": 64}, {"intermediate": 200}):
        assert not engine.accepts(SHAPE._replace(**change))


def test_a_job_that_fails_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    jobs = [functools.partial(os.mkdir, tmp_path / name) for name in ("missing/folder", "made")]
    with pytest.warns(UserWarning, match="compiling ahead failed: FileNotFoundError"):
        run_in_processes(jobs)
    assert (tmp_path / "made").is_dir()
