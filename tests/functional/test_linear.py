"""`linear` as a user calls it, on the reference and on the cost model's kernels."""

import oracle
import pytest
import torch

import fusedfp8
from fusedfp8 import linear, quantize, quantize_weight

N, K = 392, 640


@pytest.fixture
def w(device):
    return quantize_weight(oracle.weights(N, K, device))


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2048, 192), (4096, 1376), (50257, 768), (5, 10), (1, 1)])
@pytest.mark.parametrize("frozen", [True, False])
def test_ragged_shapes(device, n, k, frozen):
    w, bias = oracle.weights(n, k, device), torch.randn(n, device=device)
    w = quantize_weight(w) if frozen else w
    for m in (1, 103, 1100) if device == "cuda" else (3,):
        x = oracle.tokens(m, k, device)
        oracle.assert_product(linear(x, w, bias), x, w, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("k", range(128, 128 * 18, 128))
def test_short_k_at_every_small_token_count(k):
    x, w = oracle.tokens(260, k, "cuda"), quantize_weight(oracle.weights(N, k, "cuda"))
    expected, slack = oracle.product(x, w)
    rows = torch.cat([torch.arange(m) for m in range(1, 261)])
    oracle.poison_free_memory()
    oracle.assert_within(torch.cat([linear(x[:m], w) for m in range(1, 261)]), expected[rows], slack[rows])


@pytest.mark.parametrize("magnitude", [1, 1e-10, 1e-25, 1e30])
def test_each_row_is_near_the_unquantized_product(device, magnitude):
    x, w = (torch.randn(150, K, device=device) * magnitude).bfloat16(), torch.randn(N, K, device=device).bfloat16()
    expected = x.double() @ w.double().T
    assert ((linear(x, w) - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("m", [3, 600])
def test_small_integers_multiply_exactly(device, m):
    x, w = (torch.randint(-2, 3, (rows, K), device=device).bfloat16() for rows in (m, N))
    x[:, ::128], w[::128, 1::128] = 7, 7
    assert torch.equal(linear(x, w, out_dtype=torch.float32).double(), x.double() @ w.double().T)


@pytest.mark.parametrize("m", [4, 600])
def test_zero_nan_and_inf_stay_in_their_rows(device, w, m):
    x, bias = oracle.tokens(m, K, device), torch.randn(N, device=device).bfloat16()
    clean = linear(x, w, bias)
    x[0], x[1, 200], x[2, 639] = 0, float("nan"), float("inf")
    out = linear(x, w, bias)
    assert torch.equal(out[0], bias)
    assert not out[1:3].isfinite().any()
    oracle.assert_same_bits(out[3:], clean[3:])


def test_a_weight_that_is_zero_but_for_one_element(device):
    x, w = oracle.tokens(5, K, device), torch.zeros(N, K, device=device, dtype=torch.bfloat16)
    w[300, 300] = 3
    oracle.assert_product(linear(x, w), x, w)


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 5)])
def test_any_leading_dimensions(device, w, leading):
    x = torch.randn(*leading, K, device=device).bfloat16()
    expected = linear(x.view(-1, K), w).view(*leading, N)
    oracle.assert_same_bits(linear(x, w), expected)
    oracle.assert_product(linear(quantize(x), w).view(-1, N), x.view(-1, K), w)


@pytest.mark.parametrize("view", oracle.VIEWS.values(), ids=oracle.VIEWS)
@pytest.mark.parametrize("m", [7, 600])
def test_views_give_the_bits_of_a_contiguous_copy(device, view, m):
    x, w = view(oracle.tokens(m, K, device)), view(oracle.weights(N, K, device))
    oracle.assert_same_bits(linear(x, w), linear(x.contiguous(), w.contiguous()))

    viewed = [fusedfp8.FP8Tensor(view(t.data), view(t.scale)) for t in (quantize(x), quantize_weight(w))]
    copies = [fusedfp8.FP8Tensor(t.data.contiguous(), t.scale.contiguous()) for t in viewed]
    oracle.assert_same_bits(linear(*viewed), linear(*copies))


@pytest.mark.parametrize("m", [7, 600])
def test_a_result_may_go_into_its_own_input(device, m):
    fusedfp8.set_sm_limit(1)  # so that the first tile is written before the last is read
    x, w = oracle.tokens(m, K, device, torch.float32), quantize_weight(oracle.weights(K, K, device))
    expected = linear(x, w, accumulate_into=x.clone())
    assert linear(x, w, accumulate_into=x) is x
    oracle.assert_same_bits(x, expected)

    x, stack, counts = x[None], quantize_weight(oracle.stack(1, K, K, device)), torch.tensor([m - 2], device=device)
    expected = fusedfp8.masked_linear(x, stack, counts, out=x.clone())
    assert fusedfp8.masked_linear(x, stack, counts, out=x) is x
    oracle.assert_same_bits(x, expected)


def test_batch_invariant_rows_have_the_same_bits_in_any_batch(device):
    fusedfp8.set_batch_invariant(True)
    x, w = oracle.tokens(4096, 2048, device), quantize_weight(oracle.weights(N, 2048, device))
    norm = fusedfp8.prologues.rms_norm(torch.rand(2048, device=device))
    for options in ({}, {"prologue": norm}):
        whole = linear(x, w, out_dtype=torch.float32, **options)
        for m, limit in ((1, None), (33, None), (200, 7)):
            fusedfp8.set_sm_limit(limit)
            oracle.assert_same_bits(linear(x[5 : 5 + m], w, out_dtype=torch.float32, **options), whole[5 : 5 + m])


@pytest.mark.gpu
def test_offsets_past_32_bits():
    m, k = 2**21 + 1100, 1024
    x, w = torch.ones(m, k, device="cuda", dtype=torch.bfloat16), quantize_weight(oracle.weights(k, k, "cuda"))
    x[-300:] = oracle.tokens(300, k, "cuda")
    oracle.assert_product(linear(x, w)[-400:], x[-400:], w)
    del x
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_scratch_is_the_fp8_copies_and_nothing_grows():
    x, w = oracle.tokens(4096, K, "cuda"), oracle.weights(N, K, "cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for m in range(4096, 96, -4):
        linear(x[:m], w)
    assert torch.cuda.memory_allocated() == before
    copies, output = 1.04 * (x.numel() + w.numel()), 2 * 4096 * N
    assert torch.cuda.max_memory_allocated() - before <= copies + output + 2**21  # the allocator rounds up
