"""Every kernel that the cost model could pick, against the oracle and against each other."""

import oracle
import pytest
import torch
from forcing import forced, on_every_kernel, one_of_each_family, problem_of

import fusedfp8
from fusedfp8._jit.parallel import compile_all
from fusedfp8._planning.card import MENU_CARD
from fusedfp8._planning.config import MAX_CLUSTER, Config, Source, legal_configs, splits_of
from fusedfp8._planning.source import gemm_source
from fusedfp8._planning.tiling import tile

pytestmark = pytest.mark.gpu


def check_every_kernel(x, w, select, bias=None, **options):
    def run():
        oracle.poison_free_memory()
        return fusedfp8.linear(x, w, bias, **options)

    by_split = {}
    for config, split, out in on_every_kernel(run, select):
        with oracle.naming(f"{config.name}, split {split}"):
            oracle.assert_product(out, x, w, bias)
            # The split alone sets the order of the sum.
            oracle.assert_same_bits(out, by_split.setdefault(split, out))


def test_every_tile_shape():
    # Odd tile counts both ways, a ragged last block, and more blocks than any ring has stages.
    w = oracle.cast_weights(oracle.weights(1096, 2232, "cuda"))
    for m in (1, 37, 601):
        check_every_kernel(oracle.tokens(m, 2232, "cuda"), w, list)


@pytest.mark.parametrize("fp8_tokens", [False, True])
@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("sm_limit", [None, 8])
def test_every_source_of_operands(fp8_tokens, fp8_weights, sm_limit):
    fusedfp8.set_sm_limit(sm_limit)  # with few SMs each CTA has many tiles
    w, bias = oracle.weights(1096, 1232, "cuda"), torch.randn(1096, device="cuda")
    for m in (3, 777):
        x = oracle.tokens(m, 1232, "cuda")
        check_every_kernel(
            oracle.cast_tokens(x) if fp8_tokens else x,
            oracle.cast_weights(w) if fp8_weights else w,
            one_of_each_family,
            bias,
        )


@pytest.mark.parametrize(
    ("dtype", "n", "k"), [(torch.float16, 264, 520), (torch.float32, 264, 520), (torch.bfloat16, 261, 523)]
)
def test_other_dtypes_and_unaligned_rows(dtype, n, k):
    check_every_kernel(oracle.tokens(300, k, "cuda", dtype), oracle.weights(n, k, "cuda", dtype), one_of_each_family)


def test_bits_repeat_with_alternating_inputs():
    # A stage that is released too early gives the other input's values, or scales, in a few runs of many.
    w = oracle.cast_weights(oracle.weights(2048, 2048, "cuda"))
    inputs = [oracle.tokens(2048, 2048, "cuda") for _ in range(2)]

    def run():
        first = [fusedfp8.linear(x, w) for x in inputs]
        return sum((fusedfp8.linear(inputs[i % 2], w) != first[i % 2]).sum() for i in range(60))

    for config, split, differing in on_every_kernel(run, one_of_each_family):
        assert differing == 0, f"{config.name}, split {split}"


def test_k_can_be_split_whichever_operand_is_a():
    x, w = oracle.tokens(300, 1232, "cuda"), oracle.cast_weights(oracle.weights(520, 1232, "cuda"))
    norm = fusedfp8.prologues.rms_norm(torch.rand(1232, device="cuda"))

    def run():
        return fusedfp8.linear(x, w, prologue=norm)

    problem = problem_of(run)
    for split in (1, 3):
        results = []
        for m, swap_ab in ((64, True), (128, False)):
            with forced(problem, Config(m, 128, Source.SHARED_PASS, Source.FP8, swap_ab, split_k=True), split):
                results.append(run())
        oracle.assert_same_bits(*results)


@pytest.mark.parametrize("gated", [False, True])
def test_a_long_k_is_sliced_over_clusters(gated):
    k = 122 * 128 + 72
    w, gamma = oracle.cast_weights(oracle.weights(240, k, "cuda")), torch.rand(k, device="cuda")
    ops = {"prologue": fusedfp8.prologues.rms_norm(gamma), "epilogue": fusedfp8.epilogues.swiglu()} if gated else {}
    for m in (3, 37):
        x = oracle.tokens(m, k, "cuda")

        def run(x=x):
            oracle.poison_free_memory()
            return fusedfp8.linear(x, w, out_dtype=torch.float32, **ops)

        problem, by_split = problem_of(run), {}
        configs = one_of_each_family([each for each in legal_configs(problem) if each.split_k])
        compile_all(gemm_source(problem, config) for config in configs)
        for config in configs:
            sliced = [split for split in splits_of(problem, config) if split > MAX_CLUSTER]
            for split in (1, *(each for each in sliced if tile(problem, m, config, each, MENU_CARD))):
                with oracle.naming(f"{config.name}, split {split}"), forced(problem, config, split):
                    out = run()
                    oracle.assert_same_bits(out, by_split.setdefault(split, out))
                    oracle.assert_same_bits(out, run())  # the counters were left zeroed
                    assert ((out - by_split[1]).norm(dim=1) <= 1e-5 * out.norm(dim=1)).all()
        assert {12, 28} < set(by_split)
        if not gated:
            oracle.assert_product(by_split[28], x, w)


@pytest.mark.parametrize("fp8_tokens", [False, True])
def test_a_residual_that_comes_through_the_pipeline(fp8_tokens):
    fusedfp8.set_sm_limit(8)  # so that the buffers are used again
    x, w = oracle.tokens(777, 2232, "cuda"), oracle.cast_weights(oracle.weights(1096, 2232, "cuda"))
    x = oracle.cast_tokens(x) if fp8_tokens else x
    residual = oracle.tokens(777, 1200, "cuda")[:, 8:1104]
    fusedfp8.set_batch_invariant(True)
    expected = (fusedfp8.linear(x, w, out_dtype=torch.float32) + residual).bfloat16()

    def run():
        oracle.poison_free_memory()
        return fusedfp8.linear(x, w, epilogue=fusedfp8.epilogues.residual(residual))

    def unswapped(configs):
        return [each for each in configs if not each.swap_ab and (each.multicast != "tokens" or each.tile_m == 256)]

    for config, _, out in on_every_kernel(run, unswapped):
        with oracle.naming(config.name):
            oracle.assert_same_bits(out, expected)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, oracle.FP8])
@pytest.mark.parametrize("k", [256, 712, 2232])  # the first two overlap their tiles' ends
def test_a_gate_in_every_unswapped_tile(k, out_dtype):
    fusedfp8.set_sm_limit(8)
    fusedfp8.set_batch_invariant(True)
    x = oracle.tokens(3 * 256 + 9, k, "cuda")
    x[300, 1] = float("nan")
    # The last block of outputs ends in the first tile of a pair.
    weights = [oracle.cast_weights(oracle.weights(5 * 128 + 40, k, "cuda")) for _ in range(2)]
    biases, norm = list(torch.randn(2, 680, device="cuda")), fusedfp8.prologues.rms_norm(torch.rand(k, device="cuda"))
    gate, up = fusedfp8.linear(x, weights, biases, prologue=norm, out_dtype=torch.float32)
    expected = (gate * up).bfloat16()
    expected = fusedfp8.quantize(expected).dequantize() if out_dtype == oracle.FP8 else expected

    @fusedfp8.epilogue(cuda="return gate * up;")
    def product(gate, up):
        return gate * up

    def run():
        oracle.poison_free_memory()
        out = fusedfp8.linear(x, weights, biases, prologue=norm, epilogue=product(), out_dtype=out_dtype)
        return out.dequantize() if out_dtype == oracle.FP8 else out

    tiles = set()
    for config, _, out in on_every_kernel(run, lambda configs: [each for each in configs if not each.swap_ab]):
        tiles.add((config.tile_m, config.tile_n))
        with oracle.naming(config.name):
            torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert tiles == {(128, 128), (128, 256), (256, 128)}
