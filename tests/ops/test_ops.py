"""Every file in `prologues/` and `epilogues/` against its own PyTorch meaning, and the kinds of output."""

import inspect

import oracle
import pytest
import torch
from forcing import on_every_kernel, one_of_each_family
from oracle import ops_in

import fusedfp8
from fusedfp8 import epilogues, linear, prologues
from fusedfp8._jit.compiler import compile_source
from fusedfp8._ops.contract import Kind
from fusedfp8._planning.choice import menu
from fusedfp8._planning.problem import Problem, TypedOp
from fusedfp8._planning.source import gemm_source

M, N, K = 150, 400, 328


def random_operands(op, rows, width, device):
    shapes = {Kind.PerRow: (rows,), Kind.PerColumn: (width,), Kind.PerElement: (rows, width)}
    return [
        1.5 if each.kind is Kind.Scalar else torch.randn(shapes[each.kind], device=device).bfloat16()
        for each in op.parameters
    ]


def meaning(op, x, operands):
    """In FP64, with no help from the reference."""
    values = [
        value if each.kind is Kind.Scalar else value.double()[..., None] if each.kind is Kind.PerRow else value.double()
        for each, value in zip(op.parameters, operands)
    ]
    return op.meaning(*(x.double().chunk(2, -1) if op.gated else [x.double()]), *values)


def everywhere(device, run, select=one_of_each_family):
    """`(name, run())` on the reference, or on kernels of each family."""
    if device == "cpu":
        return [("reference", run())]
    return ((f"{config.name}, split {split}", out) for config, split, out in on_every_kernel(run, select))


def one_for_each_path(configs):
    """An op sees only the tile's orientation and where its tokens are cast."""
    return list({(config.swap_ab, config.token_source): config for config in configs}.values())


@pytest.mark.parametrize("op", ops_in(epilogues))
def test_epilogue_matches_its_meaning(device, op):
    # Small integers make the product exact, so the op's own error is all that is left.
    x, w = (torch.randint(-1, 2, (rows, K), device=device).bfloat16() for rows in (M, N))
    x[:, ::128], w[::128, 1::128] = 7, 7
    x = x * 2.0 ** torch.randint(-5, -1, (M, 1), device=device).bfloat16()
    operands, frozen = random_operands(op, M, N // (1 + op.gated), device), oracle.cast_weights(w)
    expected = meaning(op, x.double() @ w.double().T, operands)

    def run():
        return linear(x, frozen, epilogue=[op(*operands)], out_dtype=torch.float32)

    for name, out in everywhere(device, run, one_for_each_path):
        torch.testing.assert_close(out.double(), expected, rtol=2e-5, atol=2e-5, msg=lambda text: f"{name}: {text}")  # noqa: B023


@pytest.mark.parametrize("op", ops_in(prologues))
def test_prologue_matches_its_meaning(device, op):
    x, operands = oracle.tokens(M, K * (1 + op.gated), device), random_operands(op, M, K, device)
    result = meaning(op, x, operands)
    values, factor = result if op.term else (result, 1)
    # An identity weight shows the cast values themselves.
    identity = fusedfp8.FP8Tensor(torch.eye(K, device=device).to(oracle.FP8), torch.ones(3, 3, device=device))
    cast = oracle.cast_tokens(values.float())
    expected = cast.dequantize().double() * factor
    step = expected.abs() / 8 + cast.scale.repeat_interleave(128, 1)[:, :K] * factor / 512

    def run():
        return linear(x, identity, prologue=[op(*operands)], out_dtype=torch.float32)

    for name, out in everywhere(device, run, one_for_each_path):
        error = (out - expected).abs()
        # The op's last bit may tip a value over a rounding boundary, by one step and rarely.
        assert (error <= 1.001 * step).all(), name
        assert (error > 1e-4 * expected.abs()).double().mean() < 0.005, name


@pytest.mark.parametrize("intermediate", [256, 176, 200, 77])
@pytest.mark.parametrize("frozen", [True, False])
def test_gated_epilogue_of_any_width(device, intermediate, frozen):
    x, w = oracle.tokens(M, K, device), oracle.weights(2 * intermediate, K, device)
    bias = torch.randn(2 * intermediate, device=device)
    product, slack = oracle.product(x, w)
    (gate, up), (gate_slack, up_slack) = (product + bias).chunk(2, 1), slack.chunk(2, 1)
    gated = torch.nn.functional.silu(gate)
    slack = 1.1 * gate_slack * (up.abs() + up_slack) + gated.abs() * up_slack + 1e-6
    w = oracle.cast_weights(w) if frozen else w
    for _, out in everywhere(device, lambda: linear(x, w, bias, epilogue=epilogues.swiglu()), one_for_each_path):
        oracle.assert_within(out, gated * up, slack)


def test_ops_chain_in_order_in_every_family(device):
    x, w = oracle.tokens(M, K, device), oracle.cast_weights(oracle.weights(N, K, device))
    smooth, gamma = (2.0 ** torch.randint(-2, 3, (K,), device=device) for _ in range(2))
    bias, rows, rest = (torch.randn(shape, device=device) for shape in (N, M, (M, N)))
    product, slack = oracle.product(x * smooth * gamma, w)
    factor = ((x * smooth).double().square().mean(1, keepdim=True) + 0.5).rsqrt()
    expected = (product * factor + bias).relu() * rows[:, None] + rest
    before = [prologues.channel_scale(smooth), prologues.rms_norm(gamma, 0.5)]
    after = [epilogues.relu(), epilogues.row_scale(rows), epilogues.residual(rest)]
    for _, out in everywhere(device, lambda: linear(x, w, bias, prologue=before, epilogue=after)):
        oracle.assert_within(out, expected, slack * factor * rows.abs()[:, None] + 1e-6)


@pytest.mark.parametrize(("n", "gated"), [(512, False), (N, False), (261, False), (512, True), (N, True)])
def test_fp8_output_is_the_cast_of_the_bf16_output(device, n, gated):
    fusedfp8.set_batch_invariant(True)
    x, w = oracle.tokens(M, K, device), oracle.cast_weights(oracle.weights(n, K, device))
    bias, ops = torch.randn(n, device=device) + 3, [epilogues.swiglu()] * gated

    def run():
        # Both on one kernel, so that both add K in one order.
        return linear(x, w, bias, epilogue=ops, out_dtype=oracle.FP8), linear(x, w, bias, epilogue=ops)

    for _, (fp8, bf16) in everywhere(device, run, one_for_each_path):
        oracle.assert_same_bits(fp8, oracle.cast_tokens(bf16))
    following = oracle.cast_weights(oracle.weights(64, fp8.shape[1], device))
    oracle.assert_product(linear(fp8, following), fp8, following)


def test_accumulation_adds_and_stays_inside_its_tensor(device):
    x, w = oracle.tokens(M, K, device), oracle.cast_weights(oracle.weights(N, K, device))
    before = torch.randn(M + 16, N + 16, device=device)
    product, slack = oracle.product(x, w)

    def run():
        framed = before.clone()
        inner = framed[8:-8, 8:-8]
        assert linear(x, w, accumulate_into=inner) is inner
        return framed

    for name, framed in everywhere(device, run):
        oracle.assert_within(framed[8:-8, 8:-8], before[8:-8, 8:-8] + product, slack)
        framed[8:-8, 8:-8] = before[8:-8, 8:-8]
        assert torch.equal(framed, before), name


def test_a_new_operand_value_counts_and_compiles_nothing(device, monkeypatch, tmp_path):
    x, w = oracle.tokens(4, K, device) * 64, oracle.cast_weights(oracle.weights(N, K, device))
    assert linear(x, w, epilogue=epilogues.softcap(2.0)).abs().max() == 2
    monkeypatch.setenv("FUSEDFP8_STRICT", "1")
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path))
    assert linear(x, w, epilogue=epilogues.softcap(3)).abs().max() == 3


def test_a_typo_in_an_op_is_reported_at_its_line():
    line = inspect.currentframe().f_lineno + 5

    @fusedfp8.epilogue(
        cuda="""
        float twice = 2 * x;
        return twise;
        """
    )
    def double(x):
        return 2 * x

    problem = Problem(N, K, ops=(TypedOp(double, ()),))
    with pytest.raises(fusedfp8.CompileError, match=rf"test_ops\.py\({line}\).*twise"):
        compile_source(gemm_source(problem, menu(problem)[0]))
