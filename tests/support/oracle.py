"""Inputs on which a wrong kernel cannot hide, and element-by-element checks."""

import contextlib
import importlib
import io
import pkgutil

import pytest
import torch

from fusedfp8 import FP4Tensor, FP8Tensor, Recipe
from fusedfp8._ops.contract import Op
from fusedfp8._reference import cast as reference

FP8 = torch.float8_e4m3fn
# Half a unit in the last place, relative; and FP16's smallest step.
ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-23}
UNDERFLOW = {torch.float16: 2.0**-24}


def _varied(rows, width, block_rows, device, dtype):
    """Every scale block has its own magnitude, so a wrong scale index shows."""
    exponents = torch.rand(-(-rows // block_rows), -(-width // 128), device=device) * 6 - 4
    magnitude = (2**exponents).repeat_interleave(block_rows, 0)[:rows].repeat_interleave(128, 1)[:, :width]
    return (torch.randn(rows, width, device=device) * magnitude).to(dtype)


def tokens(m, k, device, dtype=torch.bfloat16):
    return _varied(m, k, 1, device, dtype)


def weights(n, k, device, dtype=torch.bfloat16):
    return _varied(n, k, 128, device, dtype) / 16


def stack(experts, n, k, device):
    return torch.stack([weights(n, k, device) for _ in range(experts)])


def fp4(*shape, device, exponents=(116, 124), interleaved=False):
    """Every group has its own magnitude."""
    *rows, k = shape
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    scale = torch.randint(*exponents, (*rows, k // 32), dtype=torch.uint8, device=device)
    return FP4Tensor(data, scale, interleaved=interleaved)


def gradients(m, n, device, dtype=torch.bfloat16):
    """For a tensor that is cast both ways, so its columns differ too."""
    return (_varied(m, n, 1, device, torch.float32) * _varied(n, m, 1, device, torch.float32).T.abs().sqrt()).to(dtype)


VIEWS = {
    "column slice": lambda t: torch.cat([t, t], 1)[:, t.shape[1] :],
    "odd row stride": lambda t: torch.cat([t, t[:, :1]], 1)[:, :-1],
    "transpose": lambda t: t.T.contiguous().T,
    "expand": lambda t: t[:1].expand_as(t),
    "offset of one": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t),
}


def ops_in(package):
    modules = [importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__)]
    stage = package.__name__.split(".")[1][:-1]
    found = {m: [op for op in vars(m).values() if isinstance(op, Op) and op.stage == stage] for m in modules}
    assert all(found.values()), "every file defines an op"
    return [pytest.param(op, id=op.name) for op in dict.fromkeys(op for ops in found.values() for op in ops)]


def pickled(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def cast_tokens(x, recipe=None):
    return x if isinstance(x, FP8Tensor) else FP8Tensor(*reference.quantize(x, recipe or Recipe()), recipe)


def cast_weights(w, recipe=None):
    return w if isinstance(w, FP8Tensor) else FP8Tensor(*reference.quantize_weight(w, recipe or Recipe()), recipe)


def product(x, w):
    """The FP64 product of the dequantized operands, and how far the tensor cores' sums may be from it."""
    w = w if isinstance(w, FP4Tensor) else cast_weights(w)
    x, w = cast_tokens(x, getattr(w, "recipe", None)).dequantize().double(), w.dequantize().double()
    return x @ w.T, 2.0**-9 * (x.abs() @ w.abs().T)


def assert_within(out, expected, slack):
    assert out.shape == expected.shape
    limit = slack + ROUNDING[out.dtype] * (expected.abs() + slack) + UNDERFLOW.get(out.dtype, 0)
    wrong = ~((out.double() - expected).abs() <= limit)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}"


def assert_product(out, x, w, bias=None):
    expected, slack = product(x, w)
    assert_within(out, expected if bias is None else expected + bias.double(), slack)


def assert_step(results, x, w, bias, dy, recipe=None):
    """The output and the gradients of x, the weight and the bias, any of which may be None."""
    out, dx, dw, db = results
    w = cast_weights(w, recipe)
    with naming("output"):
        assert_product(out, x, w, bias)
    if dx is not None:
        with naming("dx"):
            assert_product(dx, dy, FP8Tensor(w.data.T, w.scale.T, w.recipe))
    if dw is not None:
        with naming("dw"):
            assert_product(dw, dy.T, cast_tokens(x.T, recipe))
    if db is not None:
        with naming("db"):
            assert_within(db, dy.double().sum(0), 2.0**-20 * dy.double().abs().sum(0))


def assert_same_bits(a, b):
    """NaNs count as equal, whatever their sign and payload."""
    if isinstance(a, FP8Tensor):
        assert_same_bits(a.scale, b.scale)
        a, b = a.data, b.data
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    a, b = a.float(), b.to(a.device).float()
    differ = (a.view(torch.int32) != b.view(torch.int32)) & ~(a.isnan() & b.isnan())
    assert not differ.any(), f"{int(differ.sum())} of {differ.numel()} differ, first at {differ.nonzero()[0].tolist()}"


@contextlib.contextmanager
def naming(case):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


def poison_free_memory(device="cuda"):
    """The next outputs and workspaces start as NaN, in every dtype, so an element that is not written shows."""
    if torch.device(device).type != "cuda":
        return
    blocks = [
        torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in [1 << 26, 1 << 22] + [1 << 19] * 8
    ]
    del blocks
