"""Prologues that read sums along a row, and operands with a row for each sample, against FP64."""

import oracle
import pytest
import torch
from forcing import on_every_kernel, one_of_each_family
from torch.nn import functional as F

import fusedfp8
from fusedfp8 import PerBatch, PerColumn, PerElement, Recipe, epilogue, linear, prologue, prologues
from fusedfp8._calls.row_call import MAX_ROW_PASS_WIDTH, KeptRows, RowCall
from fusedfp8._jit.compiler import compile_source
from fusedfp8._launch.row_pass import program_of
from fusedfp8._ops.chain import flatten
from fusedfp8._torch_ops import library

RECIPES = Recipe(), Recipe(power_of_two=True), Recipe(block_k=256), Recipe("token", "channel")
DTYPES = torch.float32, torch.float16, torch.bfloat16


@prologue()
def modulate(x, scale: PerBatch, shift: PerBatch):
    return x * (1 + scale) + shift


@prologue()
def norm_and_add(x, weight: PerColumn, rest: PerElement):
    return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight + rest


@epilogue()
def gated_residual(x, gate: PerBatch, rest: PerElement):
    return rest + gate * x


def random(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def sandwich(k, device, recipe, dtype=torch.bfloat16):
    """The call, and what it should keep: the last is what it casts."""
    x, rest = (random(3, 11, k, device=device, dtype=dtype) for _ in range(2))
    gamma, weight, bias = (random(k, device=device) for _ in range(3))
    scale, shift = random(3, 1, 2 * k, device=device).chunk(2, -1)
    ops = [norm_and_add(gamma, rest), prologues.layer_norm(weight, bias), modulate(scale, shift)]
    stream = F.rms_norm(x.double(), [k], gamma.double(), 1e-6) + rest
    result = F.layer_norm(stream, [k], weight.double(), bias.double()) * (1 + scale.double()) + shift
    return RowCall(x, flatten(ops, []), recipe, [KeptRows(1, dtype), KeptRows(3, torch.float32)]), stream, result


@pytest.mark.parametrize(
    ("k", "recipe", "dtype"),
    [(k, RECIPES[0], torch.bfloat16) for k in (8, 77, 3072, 16512, MAX_ROW_PASS_WIDTH)]
    + [(k, recipe, dtype) for k in (328, 1280) for recipe, dtype in zip(RECIPES[1:], DTYPES)],
)
def test_kept_rows_are_right_and_the_cast_is_theirs(device, k, recipe, dtype):
    call, stream, result = sandwich(k, device, recipe, dtype)
    values, scale, kept, last = library.row_pass(call)
    torch.testing.assert_close(kept.double(), stream, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5)
    torch.testing.assert_close(last.double(), result, rtol=1e-4, atol=1e-4)
    oracle.assert_same_bits(fusedfp8.FP8Tensor(values, scale, recipe), fusedfp8.quantize(last.cpu(), recipe).to(device))


@pytest.mark.parametrize("recipe", RECIPES[::3], ids=["blocks", "whole rows"])
def test_its_kernel_stays_in_registers(recipe):
    log = compile_source(program_of(sandwich(5120, "meta", recipe)[0])).log
    assert " 0 bytes spill stores" in log and "warning" not in log


def normalized(x):
    return library.row_pass(RowCall(x, flatten([prologues.layer_norm()], []), Recipe(), [KeptRows(1, torch.float32)]))[
        2
    ]


def test_layer_norm_is_accurate_where_the_mean_dwarfs_the_spread(device):
    x = torch.randn(9, 3072, device=device) + 1e4
    torch.testing.assert_close(normalized(x).double(), F.layer_norm(x.double(), [3072]), rtol=0, atol=3e-3)
    assert not normalized(torch.full((2, 3072), 1000.0, device=device).bfloat16()).any()


def test_a_nan_stays_in_its_row_and_a_row_ignores_its_batch(device):
    x, w = random(300, 328, device=device), oracle.cast_weights(oracle.weights(64, 328, device))
    x[1, 327], x[2, 0] = torch.nan, torch.inf
    fusedfp8.set_batch_invariant(True)
    out = linear(x, w, prologue=prologues.layer_norm())
    assert out[1:3].isnan().all() and out[0].isfinite().all() and out[3:].isfinite().all()
    assert torch.equal(linear(x[7], w, prologue=prologues.layer_norm()), out[7])
    assert linear(x[:0], w, prologue=prologues.layer_norm()).shape == (0, 64)


def test_a_gate_may_come_before_a_layer_norm_and_an_rms_norm_after_it(device):
    x, gamma, w = random(40, 512, device=device), random(256, device=device), oracle.weights(64, 256, device)
    ops = [prologues.swiglu(), prologues.layer_norm(None, gamma), prologues.rms_norm(gamma)]
    gate, up = x.double().chunk(2, -1)
    expected = F.rms_norm(F.layer_norm(F.silu(gate) * up, [256]) + gamma, [256], gamma.double()) @ w.double().T
    assert (linear(x, w, prologue=ops) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("shape", [(3, 50), (150,), (1, 3, 50)], ids=str)
def test_each_sample_gets_its_own_row_in_every_family(device, shape):
    x, w = oracle.tokens(150, 328, device).view(*shape, 328), oracle.cast_weights(oracle.weights(400, 328, device))
    samples = (*shape[:-1], 1) if len(shape) > 1 else (3, 1)
    scale, shift, gate = (random(*samples, width, device=device) for width in (328, 328, 400))
    rest = random(*shape, 400, device=device)

    def for_each_token(operand):
        return operand.float().view(3, -1).repeat_interleave(50, 0)

    product, slack = oracle.product(x.view(150, 328) * (1 + for_each_token(scale)) + for_each_token(shift), w)
    expected, slack = rest.view(150, 400) + for_each_token(gate) * product, slack * for_each_token(gate).abs() + 1e-6

    def run():
        return linear(x, w, prologue=modulate(scale, shift), epilogue=gated_residual(gate, rest))

    outputs = [run()] if device == "cpu" else (out for *_, out in on_every_kernel(run, one_of_each_family))
    for out in outputs:
        oracle.assert_within(out.view(150, 400), expected, slack)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("has_norm", [False, True])
def test_gradients_reach_every_operand(device, has_norm, compiled, fresh_compiler):
    sizes = [(3, 50, 256), (128, 256), (256,), (256,), (3, 1, 256), (3, 1, 256), (3, 1, 128), (3, 50, 128)]
    leaves = [torch.randn(size, device=device, requires_grad=True) for size in sizes]

    def fused(x, w, weight, bias, scale, shift, gate, rest):
        before = [prologues.layer_norm(weight, bias)] * has_norm + [modulate(scale, shift)]
        return linear(x, w, prologue=before, epilogue=gated_residual(gate, rest))

    def exact(x, w, weight, bias, scale, shift, gate, rest):
        return rest + gate * (((F.layer_norm(x, [256], weight, bias) if has_norm else x) * (1 + scale) + shift) @ w.T)

    run, dy = (
        torch.compile(fused, backend="aot_eager", fullgraph=True) if compiled else fused,
        torch.randn_like(leaves[-1]),
    )
    wanted = leaves if has_norm else leaves[:2] + leaves[4:]
    out = run(*leaves)
    for found, expected in zip(*(torch.autograd.grad(each, wanted, dy) for each in (out, exact(*leaves)))):
        assert found.shape == expected.shape and (found - expected).norm() < 0.07 * expected.norm()
    with torch.no_grad():
        assert (out - fused(*leaves)).norm() <= 0.03 * (not has_norm) * out.norm() + 1e-3 * out.norm()


def test_an_exported_layer_norm_runs_at_any_batch_size():
    class Layer(torch.nn.Module):
        def forward(self, x, w, scale):
            return linear(x, w, prologue=[prologues.layer_norm(), modulate(scale, scale)])

    def inputs(samples):
        return torch.randn(samples, 5, 128), w, torch.randn(samples, 1, 128)

    w, batch = torch.randn(64, 128), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Layer(), inputs(2), dynamic_shapes=(batch, None, batch)).module()
    assert torch.equal(program(*(given := inputs(7))), Layer()(*given))


def test_bad_calls_name_their_rule(device):
    x, w, norm = random(4, 6, 128, device=device), random(64, 128, device=device), prologues.layer_norm()
    good = random(4, 1, 128, device=device)
    linear(x, w, prologue=modulate(good, good))
    for bad in (good[:2], good[:, 0], good.view(1, 4, 128), good[..., :64]):
        for before in ([], [norm]):
            with pytest.raises(ValueError, match=r"shift is PerBatch, so it must be \[4, 1, 128\]"):
                linear(x, w, prologue=[*before, modulate(good, bad)])
    with pytest.raises(ValueError, match="PerBatch"):
        linear(x.view(24, 128)[:22], w, prologue=modulate(good, good))
    with pytest.raises(ValueError, match="must come after the gated op"):
        linear(x, w[:, :64], prologue=[norm, prologues.swiglu()])
    with pytest.raises(ValueError, match="not an FP8Tensor"):
        linear(fusedfp8.quantize(x), w, prologue=norm)
    with pytest.raises(ValueError, match=f"at most {MAX_ROW_PASS_WIDTH} columns"):
        linear(*random(2, 1, MAX_ROW_PASS_WIDTH + 8, device=device), prologue=norm)
    offsets = torch.tensor([6], device=device)
    for op in (norm, modulate(good[:1], good[:1])):
        with pytest.raises(ValueError, match="expert"):
            fusedfp8.grouped_linear(x[0], w[None], offsets, prologue=op)
