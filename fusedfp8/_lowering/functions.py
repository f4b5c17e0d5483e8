"""The functions that a formula is made of. Every value is a float, and a truth value is 0 or 1."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Function(NamedTuple):
    cuda: str  # its arguments are names or literals, so they need no brackets
    meaning: Callable[..., Tensor]


def _test(cuda: str, test: Callable[..., Tensor]) -> Function:
    return Function(cuda + " ? 1.0f : 0.0f", lambda *values: test(*values).to(values[0].dtype))


_CUDA_MATH = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc floor ceil trunc"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_NEAREST_BF16 = "(__float_as_uint({0}) + 0x7fff + (__float_as_uint({0}) >> 16 & 1)) & 0xffff0000"

FUNCTIONS = {
    "add": Function("{0} + {1}", torch.add),
    "sub": Function("{0} - {1}", torch.sub),
    "mul": Function("{0} * {1}", torch.mul),
    "div": Function("{0} / {1}", torch.div),
    "neg": Function("- {0}", torch.neg),
    "abs": Function("fabsf({0})", torch.abs),
    "round": Function("rintf({0})", torch.round),
    **{name: Function(name + "f({0})", getattr(torch, name)) for name in f"{_CUDA_MATH} {_TRIGONOMETRY}".split()},
    **{name: Function(name + "f({0}, {1})", getattr(torch, name)) for name in ("pow", "fmod", "atan2", "copysign")},
    "fmax": Function("fmaxf({0}, {1})", torch.fmax),
    "fmin": Function("fminf({0}, {1})", torch.fmin),
    # Unlike those two, these pass a NaN on.
    "maximum": Function("{0} > {1} || {0} != {0} ? {0} : {1}", torch.maximum),
    "minimum": Function("{0} < {1} || {0} != {0} ? {0} : {1}", torch.minimum),
    "where": Function("{0} != 0 ? {1} : {2}", lambda test, a, b: torch.where(test != 0, a, b)),
    "lt": _test("{0} < {1}", torch.lt),
    "le": _test("{0} <= {1}", torch.le),
    "eq": _test("{0} == {1}", torch.eq),
    "ne": _test("{0} != {1}", torch.ne),
    "bfloat16": Function(f"{{0}} != {{0}} ? {{0}} : __uint_as_float({_NEAREST_BF16})", lambda x: x.bfloat16().to(x)),
    "sigmoid": Function("fast_sigmoid({0})", torch.sigmoid),
    "silu": Function("{0} * fast_sigmoid({0})", functional.silu),
    "gelu": Function("{0} * normal_cdf({0})", functional.gelu),
    "gelu_tanh": Function("{0} * tanh_normal_cdf({0})", functools.partial(functional.gelu, approximate="tanh")),
}
