"""`grouped_linear` and `masked_linear`: every expert's rows against the oracle, and no other row touched."""

import oracle
import pytest
import torch
from forcing import on_every_kernel, one_of_each_family
from oracle import FP8, assert_same_bits
from sorted_rows import SIZES, integers, offsets_of, runs

import fusedfp8
from fusedfp8 import FP8Tensor, epilogues, grouped_linear, linear, masked_linear, prologues

EXPERTS, N, K = len(SIZES), 416, 648


def assert_sorted_product(out, x, w, sizes, bias=None):
    for expert, rows in enumerate(runs(sizes)):
        oracle.assert_product(out[rows], x[rows], w[expert], None if bias is None else bias[expert])
    assert not out[sum(sizes) :].any()


def assert_masked_product(out, x, w, counts, untouched):
    for expert, count in enumerate(counts):
        oracle.assert_product(out[expert, :count], x[expert, :count], w[expert])
        assert (out[expert, count:] == untouched).all()


@pytest.fixture
def w(device):
    return oracle.stack(EXPERTS, N, K, device)


@pytest.mark.parametrize("fp8_tokens", [False, True])
@pytest.mark.parametrize("fp8_weights", [False, True])
def test_sorted_rows(device, w, fp8_tokens, fp8_weights):
    x, bias = oracle.tokens(sum(SIZES) + 21, K, device), torch.randn(EXPERTS, N, device=device)
    operands = fusedfp8.quantize(x) if fp8_tokens else x, fusedfp8.quantize_weight(w) if fp8_weights else w
    assert_sorted_product(grouped_linear(*operands, offsets_of(SIZES, device), bias), x, w, SIZES, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fp8_tokens", "fp8_weights", "n"), [(False, True, N), (True, True, N), (False, False, N), (False, False, 384)]
)
@pytest.mark.parametrize("masked", [False, True])
def test_every_kernel_family(fp8_tokens, fp8_weights, n, masked):
    w, x = oracle.stack(EXPERTS, n, K, "cuda"), oracle.tokens(EXPERTS * 300 if masked else sum(SIZES) + 21, K, "cuda")
    x = x.view(EXPERTS, -1, K) if masked else x
    operands = oracle.cast_tokens(x) if fp8_tokens else x, oracle.cast_weights(w) if fp8_weights else w

    def run():
        oracle.poison_free_memory()
        if masked:
            return masked_linear(*operands, integers(SIZES, "cuda"), out=x.new_full((EXPERTS, 300, n), 5))
        return grouped_linear(*operands, offsets_of(SIZES, "cuda"))

    by_split = {}
    for sm_limit in (None, 8):  # some CTAs have no tile; each has many
        fusedfp8.set_sm_limit(sm_limit)
        for config, split, out in on_every_kernel(run, one_of_each_family):
            with oracle.naming(f"{config.name}, split {split}"):
                if split not in by_split:
                    assert_masked_product(out, x, w, SIZES, 5) if masked else assert_sorted_product(out, x, w, SIZES)
                assert_same_bits(out, by_split.setdefault(split, out))


@pytest.mark.parametrize("out_dtype", [torch.float32, FP8])
def test_ops_give_the_bits_of_linear_on_each_expert(device, w, out_dtype):
    fusedfp8.set_batch_invariant(True)
    m, frozen = sum(SIZES), fusedfp8.quantize_weight(w)
    x = oracle.tokens(m, K, device)
    gamma, bias, rows, shortcut, shared = (
        torch.randn(shape, device=device) for shape in [(EXPERTS, K), (EXPERTS, N), m, (m, N // 2), N // 2]
    )

    def options(expert, run):
        after = [epilogues.swiglu(), epilogues.row_scale(rows[run]), epilogues.residual(shortcut[run])]
        return {
            "bias": bias[expert],
            "prologue": prologues.rms_norm(gamma[expert]),
            "epilogue": [*after, epilogues.column_scale(shared)],
            "out_dtype": out_dtype,
        }

    def floats(out):
        return out.dequantize() if out_dtype == FP8 else out

    each = [
        floats(linear(x[run], FP8Tensor(frozen.data[e], frozen.scale[e]), **options(e, run)))
        for e, run in enumerate(runs(SIZES))
    ]

    def run():
        return floats(grouped_linear(x, frozen, offsets_of(SIZES, device), **options(..., ...)))

    kernels = on_every_kernel(run, one_of_each_family) if device == "cuda" else [(None, 1, run())]
    for config, split, out in kernels:
        with oracle.naming(config):
            if split == 1:
                # The CPU's vectorized exp and its scalar tail differ in the last place.
                torch.testing.assert_close(
                    out, torch.cat(each), rtol=0.0 if config else 1e-5, atol=0.0 if config else 1e-5
                )


def test_accumulation_leaves_rows_of_no_expert_alone(device, w):
    x, offsets = oracle.tokens(sum(SIZES) + 21, K, device), offsets_of(SIZES, device)
    total = torch.randn(len(x), N, device=device)
    fusedfp8.set_batch_invariant(True)
    expected = total + grouped_linear(x, w, offsets, out_dtype=torch.float32)
    assert grouped_linear(x, w, offsets, accumulate_into=total) is total
    assert_same_bits(total, expected)


@pytest.mark.parametrize("max_m", [8, 65, 96, 200])
@pytest.mark.parametrize("n", [N, 261])
def test_no_tile_spills_into_the_next_expert(device, max_m, n):
    counts, w = [max_m, 0, max_m, 0], oracle.stack(4, n, K, device)
    x, out = oracle.tokens(4 * max_m, K, device).view(4, max_m, K), w.new_full((4, max_m, n), 5)
    assert masked_linear(x, oracle.cast_weights(w), integers(counts, device), out=out) is out
    assert_masked_product(out, x, w, counts, 5)


@pytest.mark.parametrize("expected_m", [None, 4])
@pytest.mark.parametrize("out_dtype", [None, FP8])
def test_garbage_padding_changes_no_bit(device, expected_m, out_dtype):
    counts, w = integers([1, 0, 127, 33], device), oracle.cast_weights(oracle.stack(4, N, K, device))
    x, real = oracle.tokens(4 * 130, K, device).view(4, 130, K), torch.arange(130, device=device) < counts[:, None]

    def run(filler):
        out = masked_linear(x.where(real[..., None], filler), w, counts, expected_m=expected_m, out_dtype=out_dtype)
        return (out.dequantize() if out_dtype else out)[real]

    assert run(0).isfinite().all()
    for filler in (torch.nan, torch.inf, 3e38):
        assert_same_bits(run(filler), run(0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_wild_bounds_are_clamped(device, dtype):
    w, x, huge = oracle.stack(4, N, K, device), oracle.tokens(4 * 65, K, device), torch.iinfo(dtype).max
    out = grouped_linear(x, w, integers([-huge, 100, 40, huge], device, dtype))
    assert_sorted_product(out, x, w, [0, 100, 0, 160])
    x, out = x.view(4, 65, K), x.new_full((4, 65, N), 5)
    masked_linear(x, w, integers([66, -huge, 3, huge], device, dtype), out=out)
    assert_masked_product(out, x, w, [65, 0, 3, 65], 5)


def test_no_rows_at_all(device):
    w, x, zeros = oracle.stack(4, N, K, device), oracle.tokens(4 * 65, K, device), integers([0] * 4, device)
    assert grouped_linear(x[:0], w, zeros).shape == (0, N)
    for _ in range(2):  # the second launch finds the counters as the first left them
        assert not grouped_linear(x, w, zeros).any()
        assert not grouped_linear(x, w, zeros, out_dtype=FP8).dequantize().any()
        assert (masked_linear(x.view(4, 65, K), w, zeros, out=x.new_full((4, 65, N), 5)) == 5).all()


def test_views_give_the_bits_of_contiguous_copies(device):
    w, x = oracle.stack(4, 2 * N, K, device)[:, N:], oracle.tokens(4 * 80, K + 8, device).view(4, 80, -1)[:, :65, 8:]
    counts, memory = integers([[65, 0], [0, 0], [7, 0], [64, 0]], device)[:, 0], x.new_full((4, N, 70), 5)
    masked_linear(x, w, counts, out=memory.mT[:, :65])
    expected = masked_linear(x.contiguous(), w.contiguous(), counts.contiguous(), out=x.new_full((4, 65, N), 5))
    assert_same_bits(memory.mT[:, :65], expected)
    assert (memory.mT[:, 65:] == 5).all()


def test_the_most_experts(device):
    sizes = [*(torch.rand(1023) < 0.05).mul(torch.randint(40, (1023,))).tolist(), 3]
    w, x = oracle.stack(1024, 16, 136, device), oracle.tokens(sum(sizes), 136, device)
    assert_sorted_product(grouped_linear(x, w, offsets_of(sizes, device)), x, w, sizes)


@pytest.mark.gpu
def test_a_stack_past_32_bits():
    last = oracle.cast_weights(oracle.weights(4096, 4096, "cuda"))
    w = FP8Tensor(torch.empty(130, 4096, 4096, dtype=FP8, device="cuda"), torch.ones(130, 32, 32, device="cuda"))
    w.data[-1], w.scale[-1] = last.data, last.scale
    x = oracle.tokens(77, 4096, "cuda")
    oracle.assert_product(grouped_linear(x, w, offsets_of([0] * 129 + [77], "cuda")), x, last)


@pytest.mark.gpu
def test_a_graph_follows_new_bounds():
    w, x = oracle.stack(4, N, K, "cuda"), oracle.tokens(4 * 65, K, "cuda")
    counts, offsets, out = integers([0] * 4, "cuda"), integers([0] * 4, "cuda"), x.new_empty(4, 65, N)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        masked_linear(x.view(4, 65, K), w, counts, out=out.fill_(5))
        rows = grouped_linear(x, w, offsets)
    for sizes in ([65, 0, 1, 64], [0, 0, 0, 0], [2, 65, 65, 0]):
        counts.copy_(integers(sizes, "cuda")), offsets.copy_(offsets_of(sizes, "cuda"))
        graph.replay()
        assert_masked_product(out, x.view(4, 65, K), w, sizes, 5)
        assert_sorted_product(rows, x, w, sizes)


def test_compiled_calls_match(device):
    def function(x, w, counts, out):
        masked_linear(x.detach(), w, counts, out=out, expected_m=4)
        return grouped_linear(x.flatten(0, 1), w, counts.cumsum(0))

    w, counts = oracle.stack(4, N, K, device), integers([65, 0, 1, 64], device)
    x = oracle.tokens(4 * 65, K, device).view(4, 65, K).requires_grad_()
    outs = [w.new_full((4, 65, N), 5) for _ in range(2)]
    rows = torch.compile(function, fullgraph=True, backend="aot_eager")(x, w, counts, outs[0])
    assert_same_bits(rows, expected := function(x, w, counts, outs[1]))
    assert_same_bits(*outs)
    assert_same_bits(*(torch.autograd.grad(each.sum(), x)[0] for each in (rows, expected)))


X, W, BOUNDS = torch.zeros(4, 2, 8), torch.zeros(4, 6, 8), integers([0] * 4, "cpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: grouped_linear(X, W, BOUNDS), ValueError, r"x must be \[M, K\]"),
        (lambda: grouped_linear(X[0], W[0], BOUNDS), ValueError, r"weight must be \[E, N, K\]"),
        (lambda: grouped_linear(X[0], torch.zeros(1025, 6, 8), BOUNDS), ValueError, "1 to 1024 experts"),
        (lambda: grouped_linear(X[0], W, [0] * 4), TypeError, "offsets must be a tensor"),
        (lambda: grouped_linear(X[0], W, BOUNDS[:3]), ValueError, r"offsets must be \[4\]"),
        (lambda: grouped_linear(X[0], W, BOUNDS.float()), TypeError, "offsets must be int32 or int64"),
        (lambda: grouped_linear(X[0], W, BOUNDS.to("meta")), ValueError, "offsets must be on x's device"),
        (lambda: grouped_linear(X[0], W, BOUNDS, torch.zeros(3, 6)), ValueError, r"bias .* must be \[4, 6\]"),
        (lambda: masked_linear(X[:3], W, BOUNDS), ValueError, r"x must be \[E, max_m, K\]"),
        (lambda: masked_linear(X, W, BOUNDS[:3]), ValueError, r"counts must be \[4\]"),
        (lambda: masked_linear(X, W, BOUNDS, out=X), ValueError, "out must have the output's shape"),
        (lambda: masked_linear(X, W, BOUNDS, out=X.to(FP8)), TypeError, "out must be BF16"),
        (lambda: masked_linear(X, W, BOUNDS, out=X, out_dtype=FP8), TypeError, "out_dtype must be out's"),
        (lambda: masked_linear(X, W, BOUNDS, out=X, accumulate_into=X), ValueError, "cannot both"),
        (lambda: masked_linear(X, W, BOUNDS, expected_m=0), ValueError, "expected_m must be a positive int"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("n", [N, 200])
def test_rows_past_a_count_are_zeros_whatever_the_allocator_left(device, n, out_dtype):
    w, x, counts = oracle.stack(4, n, K, device), oracle.tokens(4 * 65, K, device).view(4, 65, K), [65, 0, 3, 64]
    for _ in range(2):
        [x.new_full((4, 65, n), torch.nan).to(out_dtype) for _ in range(8)]
        out = masked_linear(x, w, integers(counts, device), out_dtype=out_dtype)
        out = out.dequantize() if isinstance(out, FP8Tensor) else out
        assert all(rows[:count].any(1).all() and not rows[count:].any() for rows, count in zip(out, counts))
