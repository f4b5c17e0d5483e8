"""Gradients through prologues, epilogues and FP8 activations, against the same function in FP64."""

import copy

import oracle
import pytest
import torch
from oracle import FP8
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusedfp8
from fusedfp8 import FusedFP8MLP, epilogues, linear, prologues
from fusedfp8._ops.chain import flatten
from fusedfp8._ops.contract import Kind
from fusedfp8._reference.linear import apply_steps

M, N, K = 150, 512, 384


def assert_near(actual, expected, tolerance=0.09):
    """Two FP8 products lie between a leaf and the loss, and each may be 6% off. Rows are judged one by one."""
    assert actual.shape == expected.shape
    actual, expected = (each.double().reshape(-1, each.shape[-1] if each.ndim else 1) for each in (actual, expected))
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def bound(op, width, device):
    shapes = {Kind.Scalar: (), Kind.PerRow: (M,), Kind.PerColumn: (width,), Kind.PerElement: (M, width)}
    return op(*((torch.rand(shapes[each.kind], device=device) + 1).requires_grad_() for each in op.parameters))


@pytest.mark.parametrize("op", [*oracle.ops_in(prologues), *oracle.ops_in(epilogues)])
def test_every_built_in_op_passes_gradients_to_all_its_inputs(device, op):
    before = op.stage == "prologue"
    x, w = torch.randn(M, K * (1 + (before and op.gated)), device=device), torch.randn(N, K, device=device) / K**0.5
    bias = torch.rand(N, device=device) + 4 * (op.name == "relu")  # at the kink, FP8's error would flip the slope
    entry = bound(op, K if before else N // (1 + op.gated), device)
    if op.name in ("clamped_swiglu", "limited_swiglu"):  # likewise: columns lie well inside the limit, or well past it
        entry.operands[-1].data += 6
        bias[::3] += 14
    if op.name == "layer_norm_affine":  # a shift that all columns share would make some rows' sums cancel
        entry.operands[1].data -= 1.5
    leaves = [x.requires_grad_(), w.requires_grad_(), bias.requires_grad_(), *entry.operands]
    out = linear(x, w, bias, **{op.stage: entry})

    steps = flatten(*(([entry], []) if before else ([], [entry]))).steps()
    h, factor = apply_steps(steps if before else [], x.double())
    expected = apply_steps([] if before else steps, (h if factor is None else h * factor) @ w.double().T + bias)[0]
    dy = expected.detach() + torch.randn_like(expected)  # a Scalar's gradient must not be a sum that cancels
    for each in zip(torch.autograd.grad(out, leaves, dy.float()), torch.autograd.grad(expected, leaves, dy)):
        assert_near(*each)


def in_fp64(mlp, x):
    normed = functional.rms_norm(x.double(), (K,), mlp.norm_weight.double(), mlp.eps)
    gate, up = (normed @ mlp.gate_up.double().T).chunk(2, -1)
    return x + (functional.silu(gate) * up) @ mlp.down.double().T


def gradients(run, mlp, x, dy):
    mlp.zero_grad()
    leaves = [x.detach().requires_grad_(), *(each for each in mlp.parameters() if each.requires_grad)]
    out = run(leaves[0])
    out.backward(dy.to(out.dtype))
    return [leaf.grad for leaf in leaves]


def mlp_and_inputs(device, dtype=torch.bfloat16):
    # A small x, or the residual's gradient would hide the rest.
    x, dy = (torch.randn(2, M, K, device=device, dtype=dtype) for _ in range(2))
    return FusedFP8MLP(K, 200, device=device, dtype=dtype), x / 64, dy


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_mlp_trains(device, frozen, dtype):
    mlp, x, dy = mlp_and_inputs(device, dtype)
    expected = gradients(lambda x: in_fp64(mlp, x), mlp, x, dy)
    actual = gradients(mlp.freeze() if frozen else mlp, mlp, x, dy)
    assert len(actual) == (2 if frozen else 4)
    for each in zip(actual, expected):
        assert_near(*each, 0.06 * 3**0.5)


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "aot_eager", "inductor"])
def test_the_mlp_trains_checkpointed_and_compiled(device, how, fresh_compiler):
    mlp, x, dy = mlp_and_inputs(device)
    if "reentrant" in how:
        run, tolerance = lambda x: checkpoint(mlp, x, use_reentrant=how == "reentrant"), 0
    else:  # a compiler may round differently between the ops
        run, tolerance = torch.compile(mlp, fullgraph=True, dynamic=True, backend=how), 0.03
    for rows, stance in ((M, "default"), (9, "fail_on_recompile")):
        inputs = x[:, :rows].clone(), dy[:, :rows].clone()
        with torch.compiler.set_stance(stance):
            for each in zip(gradients(run, mlp, *inputs), gradients(mlp, mlp, *inputs)):
                assert_near(*each, tolerance)


def test_an_mlp_that_was_frozen_in_inference_mode_passes_gradients(device):
    mlp, x, dy = mlp_and_inputs(device)
    twin = copy.deepcopy(mlp).freeze()
    with torch.inference_mode():
        mlp.freeze()
    for each in zip(gradients(mlp, mlp, x, dy), gradients(twin, twin, x, dy)):
        oracle.assert_same_bits(*each)


def test_the_mlp_takes_no_tokens(device):
    mlp, x, dy = mlp_and_inputs(device)
    assert not any(each.any() for each in gradients(mlp, mlp, x[:, :0], dy[:, :0]))


@pytest.mark.parametrize("use", ["linear", "dequantize", "compiled", "across a graph break"])
def test_an_fp8_output_carries_its_gradient(device, use, fresh_compiler):
    x, w = torch.randn(M, K, device=device, requires_grad=True), torch.randn(K, K, device=device, requires_grad=True)
    dy = torch.randn(M, K, device=device)

    def run(x):
        inner = linear(x, w, out_dtype=FP8)
        if use == "across a graph break":
            torch._dynamo.graph_break()
        return inner.to(device).dequantize() @ w.T if use == "dequantize" else linear(inner, w, out_dtype=x.dtype)

    out = (run if use in ("linear", "dequantize") else torch.compile(run, backend="aot_eager"))(x)
    for each in zip(torch.autograd.grad(out, (x, w), dy), torch.autograd.grad(x @ w.T @ w.T, (x, w), dy)):
        assert_near(*each)


def test_fp8_tokens_give_the_weight_its_gradient(device):
    x, w = fusedfp8.quantize(torch.randn(M, K, device=device)), torch.randn(N, K, device=device, requires_grad=True)
    dy = torch.randn(M, N, device=device).bfloat16()
    assert_near(torch.autograd.grad(linear(x, w), w, dy)[0], dy.float().T @ x.dequantize(), 0.06)


def test_a_scale_that_needs_a_gradient_raises():
    w = fusedfp8.quantize_weight(torch.randn(N, K))
    w.scale.requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass for an FP8Tensor's scale"):
        linear(torch.randn(M, K), w).sum().backward()


def test_a_chain_accumulates_into_the_buffer(device):
    x, w = torch.randn(M, K, device=device), torch.randn(N, K, device=device, requires_grad=True)
    total = torch.zeros_like(w)
    linear(x, w, epilogue=epilogues.silu(), weight_grad_into=total).sum().backward()
    assert w.grad is None
    linear(x, w, epilogue=epilogues.silu()).sum().backward()
    assert torch.equal(total, w.grad)


@pytest.mark.gpu
def test_the_mlp_s_step_replays_from_a_graph():
    mlp, x, dy = mlp_and_inputs("cuda")
    twin = copy.deepcopy(mlp)
    gradients(twin, twin, x, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = gradients(mlp, mlp, x, dy)
    x.neg_()
    graph.replay()
    for each in zip(captured, gradients(twin, twin, x, dy)):
        oracle.assert_same_bits(*each)
