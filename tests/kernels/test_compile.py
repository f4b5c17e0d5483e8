"""Every kernel family compiles for sm_90a, and ptxas takes none of its slow ways out. No GPU is needed.

Kernels that differ only in their tile are nearly alike, so the largest stands for them. `ALL_KERNELS=1` compiles all.
"""

import os
import re

import pytest
import torch
from forcing import largest_of_each_family
from oracle import FP8

from fusedfp8 import Recipe, epilogues, prologues
from fusedfp8._formats.blocks import FP4
from fusedfp8._jit.compiler import compile_source, nvrtc_version
from fusedfp8._launch.expert_gradient import config_of
from fusedfp8._ops.chain import flatten
from fusedfp8._ops.contract import INTERLEAVED
from fusedfp8._ops.derivatives import derivative_of
from fusedfp8._ops.formula_ops import doubling_prologue
from fusedfp8._ops.keys import find_op
from fusedfp8._planning.cast_apart import cast_program
from fusedfp8._planning.chain import TILE_TOKENS, chain_kernels
from fusedfp8._planning.choice import menu
from fusedfp8._planning.config import legal_configs
from fusedfp8._planning.problem import Problem, TypedOp
from fusedfp8._planning.source import (
    cast_columns_source,
    chain_source,
    combine_source,
    decode_weight_source,
    gemm_source,
    place_source,
    quantize_source,
    sort_source,
    swiglu_gradient_source,
)

BF16 = torch.bfloat16
NORM_AND_GATE = TypedOp(prologues.rms_norm, (BF16, None)), TypedOp(epilogues.swiglu, ())
RESIDUAL = TypedOp(epilogues.residual, (BF16,))
SWIGLU = flatten((), [epilogues.swiglu()]).steps()
DERIVATIVE = (TypedOp(doubling_prologue(*derivative_of(SWIGLU).formulas), (BF16, BF16)),)
BIAS = TypedOp(epilogues.bias, (BF16,))
GPT_OSS_GATE = BIAS, TypedOp(find_op(epilogues.clamped_swiglu.key + INTERLEAVED), (None, None))
PROBLEMS = {
    "frozen": Problem(4096, 7168),
    "float_weights": Problem(4096, 7168, weight_dtype=BF16),
    "fp8_tokens": Problem(4096, 7168, x_dtype=FP8),
    "mlp_gate_up": Problem(2 * 14336, 4096, out_dtype=FP8, ops=NORM_AND_GATE),
    "mlp_down": Problem(4096, 14336, x_dtype=FP8, ops=(RESIDUAL,)),
    "residual": Problem(4096, 4096, ops=(TypedOp(epilogues.bias, (BF16,)), RESIDUAL)),
    "long_k": Problem(512, 131072),
    "short_k": Problem(6144, 256, FP8, experts=256),
    "short_k_gate": Problem(1536, 1024, FP8, FP8, FP8, NORM_AND_GATE[1:], experts=128, gathered=True),
    "short_k_joint": Problem(3072, 1024, joint_heights=(1024, 1024, 1024), joint_biases=(BF16, None, BF16)),
    "short_k_training": Problem(4096, 1024, BF16, BF16, copies_transposed=True),
    "joint_qkv": Problem(6144, 4096, joint_heights=(4096, 1024, 1024), joint_biases=(BF16, None, BF16)),
    "joint_gate_up": Problem(2 * 14336, 4096, FP8, FP8, FP8, NORM_AND_GATE[1:], joint_heights=(14336, 14336)),
    "moe_gate_up": Problem(4096, 7168, FP8, FP8, FP8, NORM_AND_GATE[1:], experts=32, gathered=True),
    "moe_placed": Problem(4096, 7168, FP8, FP8, FP8, NORM_AND_GATE[1:], experts=32),
    "moe_keeping": Problem(1536, 2048, FP8, BF16, FP8, NORM_AND_GATE[1:], experts=128, gathered=True, keeps_sums=True),
    "moe_few_gate_up": Problem(512, 6144, out_dtype=FP8, ops=NORM_AND_GATE[1:], experts=256, shares_tokens=True),
    "moe_few_down": Problem(6144, 256, FP8, experts=256, combines=True),
    "moe_input_gradient": Problem(768, 2048, FP8, BF16, experts=128, gathered=True, weight_transposed=True),
    "moe_down": Problem(2048, 768, x_dtype=FP8, experts=128),
    "fp4": Problem(4096, 7168, weight_dtype=FP4),
    "fp4_gate_up": Problem(5760, 2880, FP8, FP4, FP8, GPT_OSS_GATE, experts=32, gathered=True),
    "fp4_few_gate_up": Problem(5760, 2880, BF16, FP4, FP8, GPT_OSS_GATE, experts=32, shares_tokens=True),
    "fp4_down": Problem(2880, 2880, FP8, FP4, ops=(BIAS,), experts=32),
    "masked": Problem(4096, 7168, experts=4, masked=True),
    "grouped_float_weights": Problem(4096, 7168, weight_dtype=BF16, experts=256),
    "training_qkv": Problem(6144, 4096, BF16, BF16, joint_heights=(4096, 1024, 1024), copies_transposed=True),
    "training_residual": Problem(4096, 4096, BF16, BF16, ops=(RESIDUAL,), copies_transposed=True),
    "training_down": Problem(
        4096, 14336, BF16, BF16, ops=(TypedOp(prologues.swiglu, ()), RESIDUAL), copies_transposed=True
    ),
    "input_gradient": Problem(7168, 4096, weight_dtype=BF16, weight_transposed=True, copies_transposed=True),
    "mlp_keeping": Problem(2 * 14336, 4096, BF16, BF16, FP8, NORM_AND_GATE, keeps_sums=True),
    "mlp_derivative": Problem(4096, 2 * 14336, weight_dtype=BF16, ops=DERIVATIVE, weight_transposed=True),
    "frozen_input_gradient": Problem(7168, 4096, weight_transposed=True),
    "weight_gradient": Problem(7168, 0, FP8, fixed_m=4096, bias_gradient_dtype=BF16),
    "weight_gradient_alone": Problem(7168, 0, out_dtype=torch.float32, x_transposed=True, fixed_m=4096),
    "whole_rows": Problem(4096, 7168, recipe=Recipe("token", "channel")),
    "wide_blocks": Problem(4096, 7168, recipe=Recipe(block_k=256, power_of_two=True)),
}


def assert_compiles_cleanly(source):
    log = compile_source(source).log
    assert f"'{source.name}' for 'sm_90a'" in log
    if nvrtc_version() in ("13.0", "13.2"):  # which torch's default builds bring; another may allocate differently
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, log
    assert not re.search("serialized|Performance Loss|warning", log), log


def kernels_of(name, problem):
    """The menu is what users run. Other shapes get other menus, so a few problems try every family."""
    families = largest_of_each_family(legal_configs(problem))
    if os.environ.get("ALL_KERNELS"):
        return dict.fromkeys((*families, *menu(problem)))
    return families if name in ("frozen", "float_weights", "fp8_tokens") else largest_of_each_family(menu(problem))


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        pytest.param(problem, config, id=f"{name}-{config.name}")
        for name, problem in PROBLEMS.items()
        for config in kernels_of(name, problem)
    ],
)
def test_a_gemm_has_no_spill_and_no_serialized_wgmma(problem, config):
    assert_compiles_cleanly(gemm_source(problem, config))


@pytest.mark.parametrize("place", range(len(TILE_TOKENS)) if os.environ.get("ALL_KERNELS") else [-1])
def test_a_chain_has_no_spill_and_no_serialized_wgmma(place):
    block = tuple(PROBLEMS[name] for name in ("residual", "mlp_gate_up", "mlp_down", "joint_qkv"))
    for problems in (block, block[1:3]):
        assert_compiles_cleanly(chain_source(chain_kernels(problems)[place]))


@pytest.mark.parametrize("scale_rows", [1, 128])
@pytest.mark.parametrize(("dtype", "k"), [(BF16, 7168), (torch.float32, 523)])
def test_a_cast_has_no_spill(dtype, k, scale_rows):
    assert_compiles_cleanly(quantize_source(dtype, k, scale_rows))


def test_a_weight_s_decoding_has_no_spill():
    assert_compiles_cleanly(decode_weight_source(2880))


def test_a_cast_apart_has_no_spill():
    for k in (576, 4096, 28672):
        assert_compiles_cleanly(cast_program(Problem(4096, k, ops=NORM_AND_GATE[:1])))
    assert_compiles_cleanly(cast_program(Problem(512, 131072)))


def test_a_transposed_copy_has_no_spill():
    for problem in (Problem(0, 14336, FP8), Problem(0, 523, torch.float32, ops=NORM_AND_GATE[:1])):
        assert_compiles_cleanly(cast_columns_source(problem))


def test_the_routing_kernels_have_no_spill():
    sums = combine_source(BF16, torch.float32, 7168), combine_source(BF16, BF16, 133)
    for source in (sort_source(256), place_source(BF16, 7168, Recipe()), *sums):
        assert_compiles_cleanly(source)
    for recipe in (None, Recipe()):
        assert_compiles_cleanly(swiglu_gradient_source(768, recipe))


@pytest.mark.parametrize(("n", "dtype"), [(2048, BF16), (2048, torch.float32), (256, BF16)])
def test_the_experts_weight_gradient_has_no_spill(n, dtype):
    problem = Problem(n, 0, BF16, dtype, dtype, experts=128, x_transposed=True, fixed_m=1536)
    assert_compiles_cleanly(gemm_source(problem, config_of(problem)))
