"""Every hand-over between ordinary and asynchronous accesses has its proxy fence.

A missing one is a race that the hardware may hide in every run, so these tests read the PTX. No GPU is needed.
"""

import functools
import re

import pytest
import torch

from fusedfp8 import Recipe, epilogues, prologues
from fusedfp8._jit.compiler import compile_source
from fusedfp8._jit.render import Program
from fusedfp8._planning.chain import chain_kernels
from fusedfp8._planning.config import legal_configs
from fusedfp8._planning.problem import Problem, TypedOp
from fusedfp8._planning.source import chain_source, gemm_source

FROZEN, FLOAT = Problem(1024, 1024), Problem(1024, 1024, weight_dtype=torch.bfloat16)
RESIDUAL = Problem(1024, 1024, ops=(TypedOp(epilogues.residual, (torch.bfloat16,)),))
DERIVATIVE = Problem(1024, 1024, ops=(TypedOp(prologues.silu, ()),), weight_transposed=True)
KERNELS = {
    "many": (FROZEN, "many_128x128_x_shared_pass"),
    "pair": (FROZEN, "many_256x128_pair_tokens_x_shared_pass"),
    "tokens in stage": (FROZEN, "few_16x128_x_in_stage"),
    "weights in stage": (FLOAT, "few_32x128_x_shared_pass_w_in_stage"),
    "residual": (RESIDUAL, "many_128x128_x_shared_pass"),
    "both ways": (DERIVATIVE, "many_128x128_x_shared_pass_w_shared_pass_casters"),
    "gathered": (Problem(1024, 1024, torch.float8_e4m3fn, experts=4, gathered=True), "many_128x256"),
    "fp4": (Problem(1024, 1024, torch.float8_e4m3fn, torch.uint8, experts=4, gathered=True), "few_16x256_w_fp4"),
    "whole rows": (Problem(1024, 1024, recipe=Recipe("token", "channel")), "many_128x128_x_shared_pass"),
}
SHARED, GLOBAL, RELEASE = (
    r"fence\.proxy\.async\.shared",
    r"fence\.proxy\.async\.global",
    r"mbarrier\.arrive\.(shared|rel)",
)
TO_CLUSTER, FROM_CLUSTER = (rf"fence\.proxy\.async::generic\.{side}" for side in ("release", "acquire"))
# The kernel; an access; the next hand-over after it; and the fence that must lie between them.
RULES = {
    "a stage's scales, before TMA refills it": ("many", r"wgmma\.commit", RELEASE, SHARED),
    "the same in a pair": ("pair", r"wgmma\.commit(?=((?!wgmma\.commit).)*mbarrier\.arrive)", RELEASE, TO_CLUSTER),
    "a pair's release, before TMA": ("pair", r"try_wait\.parity\.relaxed", r"cp\.async\.bulk", FROM_CLUSTER),
    "whole rows' scales, before TMA refills their stage": ("whole rows", r"ld\.shared\.(v2\.)?f32", RELEASE, SHARED),
    "the output, before TMA reads it": ("many", "stmatrix", r"cp\.async\.bulk\.tensor\.2d\.global", SHARED),
    "a staged operand, before TMA uses its place": ("residual", "ldmatrix", r"cp\.async\.bulk\.tensor", SHARED),
    "the workspace, before TMA reads it": ("many", r"ld\.acquire", r"cp\.async\.bulk\.tensor\.2d\.shared", GLOBAL),
    "cast tokens, before wgmma reads them": ("tokens in stage", r"cvt\.rn\.satfinite", RELEASE, SHARED),
    "cast weights, before wgmma reads them": ("weights in stage", r"st\.shared\.v2", RELEASE, SHARED),
    "gathered tokens, before wgmma reads them": ("gathered", "try_wait", r"wgmma\.mma", SHARED),
    "packed weights, before TMA refills them": ("fp4", r"wgmma\.commit", RELEASE, SHARED),
    "reordered tokens, before wgmma reads them": ("fp4", "test_wait", r"wgmma\.wait", SHARED),
    "the stages that casters borrowed, before the GEMM's TMA": ("both ways", r"st\.shared\.v4", r"wgmma\.mma", SHARED),
    "a caster's slots, before TMA refills them": (
        "both ways",
        r"expect_tx\S* (cvt\S* )*barrier",
        r"cp\.async",
        SHARED,
    ),
    "a chain's hand-over, before TMA reads it": ("chain", r"fence\.acquire\.gpu", r"cp\.async\.bulk\.tensor", GLOBAL),
    "a chain's poll, before what it guards is read": ("chain", r"ld\.relaxed", r"cp\.async", r"fence\.acquire\.gpu"),
    "barriers, before TMA signals them": ("many", r"mbarrier\.init", r"bar\.sync", SHARED),
}


def program_of(kernel):
    if kernel == "chain":
        return chain_source(chain_kernels((FROZEN, RESIDUAL))[0])
    problem, name = KERNELS[kernel]
    (config,) = [each for each in legal_configs(problem) if each.name == name]
    return gemm_source(problem, config)


@functools.cache
def instructions(kernel):
    ptx = compile_source(program_of(kernel)).ptx.decode()
    return " ".join(
        re.findall(r"\b(?:fence|mbarrier|wgmma|cp|ld|st|stmatrix|ldmatrix|cvt|bar|barrier|red)\.[\w.:]+", ptx)
    )


@pytest.mark.parametrize("rule", RULES)
def test_a_fence_orders(rule):
    kernel, access, hand_over, fence = RULES[rule]
    text = instructions(kernel)
    spans = [re.split(hand_over, text[found.end() :], maxsplit=1) for found in re.finditer(access, text)]
    between = [span[0] for span in spans if len(span) > 1]
    assert between and all(re.search(fence, each) for each in between)


@pytest.mark.parametrize(
    ("macro", "form"), [("FOR_RACECHECK", "arrive.release.cluster"), ("FOR_SYNCCHECK", "wait_all")]
)
def test_a_sanitizer_s_macro_selects_its_forms(macro, form):
    program = program_of("pair")
    with_macro = Program(program.name, f"#define {macro} true\n{program.text}")
    assert form in compile_source(with_macro).ptx.decode() and form not in instructions("pair")
