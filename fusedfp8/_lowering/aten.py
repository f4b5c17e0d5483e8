"""What each pointwise ATen op is, as a formula. Rules take their op's arguments, with numbers made formulas."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .formula import ONE, ZERO, CannotLower, Formula, Value, apply, constant
from .functions import FUNCTIONS

Rule = Callable[..., Formula]

where, less, maximum, minimum = (functools.partial(apply, name) for name in ("where", "lt", "maximum", "minimum"))
SOFTPLUS_THRESHOLD, HALF = constant(20), constant(0.5)


def _truth(x: Formula) -> Formula:
    return x if x.function in ("lt", "le", "eq", "ne") else apply("ne", x, 0)


def _clamp(x: Formula, min: Value | None = None, max: Value | None = None) -> Formula:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _divide(a: Formula, b: Formula, rounding_mode: str | None = None) -> Formula:
    if rounding_mode == "floor":
        rest = apply("fmod", a, b)
        return where(b, apply("round", (a - rest) / b - _lies_below(rest, b)), a / b)
    if rounding_mode == "trunc":
        return apply("trunc", a / b)
    is_exact = b.number is not None and abs(math.frexp(b.number)[0]) == 0.5 and 2**-100 < abs(b.number) < 2**100
    return a * (1 / b.number) if is_exact and b.number else a / b


def _remainder(a: Formula, b: Formula) -> Formula:
    rest = apply("fmod", a, b)
    return where(_lies_below(rest, b), rest + b, rest)


def _lies_below(rest: Formula, divisor: Formula) -> Formula:
    """Whether a quotient's floor lies below its whole part, given `fmod`'s rest."""
    return _truth(rest) * apply("ne", less(rest, 0), less(divisor, 0))


def _lerp(a: Formula, b: Formula, weight: Formula) -> Formula:
    """From the nearer end, so that it gives each end exactly."""
    from_a, from_b = a + (b - a) * weight, b - (b - a) * (ONE - weight)
    if weight.number is not None:
        return from_a if abs(weight.number) < 0.5 else from_b
    return where(less(apply("abs", weight), 0.5), from_a, from_b)


def _power(x: Formula, exponent: Formula) -> Formula:
    root, inverse_root = apply("sqrt", x), apply("rsqrt", x)
    short = {1: x, 2: x * x, 3: x * x * x, 0.5: root, -0.5: inverse_root, -1: ONE / x, -2: ONE / (x * x)}
    return short.get(exponent.number or 0, apply("pow", x, exponent))


def _elu(x: Formula, alpha: Formula = ONE, scale: Formula = ONE, input_scale: Formula = ONE) -> Formula:
    return where(less(0, x), x, apply("expm1", x * input_scale) * alpha) * scale


def _softplus(x: Formula, beta: Formula = ONE, threshold: Formula = SOFTPLUS_THRESHOLD) -> Formula:
    return where(less(threshold, x * beta), x, _divide(apply("log1p", apply("exp", x * beta)), beta))


def _logit(x: Formula, eps: Formula | None = None) -> Formula:
    if eps is not None and not 0 <= (eps.number or 0) <= 0.5:
        raise CannotLower("logit with an eps outside 0 to 0.5")
    x = x if eps is None else _clamp(x, eps, ONE - eps)
    return apply("log", x / (ONE - x))


def _nan_to_num(
    x: Formula,
    nan: Formula | None = None,
    posinf: Formula | None = None,
    neginf: Formula | None = None,
    dtype: torch.dtype = torch.float32,
) -> Formula:
    largest = torch.finfo(dtype).max
    bounded = where(
        apply("eq", x, math.inf), posinf or largest, where(apply("eq", x, -math.inf), neginf or -largest, x)
    )
    return where(apply("ne", x, x), nan or ZERO, bounded)


def _hard_sigmoid(x: Formula) -> Formula:
    return _clamp(x + 3, 0, 6) * (1 / 6)


def _filled(position: int) -> Rule:
    return lambda *arguments, **options: arguments[position]


# Of truth values. Any other op must give floats, as integers would wrap and round.
LOGIC: dict[str, Rule] = {
    **{name: functools.partial(apply, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: apply("le", b, a),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: apply("eq", x, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and", "mul"), lambda a, b: _truth(a) * _truth(b)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: _truth(_truth(a) + _truth(b))),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: apply("ne", _truth(a), _truth(b))),
    **dict.fromkeys(("_to_copy", "convert_element_type"), lambda x, *dtype, **options: _truth(x)),
}

# They change no value, but for the rounding of a cast, which is the caller's business.
COPIES = ("_to_copy", "convert_element_type", "clone", "alias", "detach", "expand", "conj_physical")

ARITHMETIC: dict[str, Rule] = {
    **{name: functools.partial(apply, name) for name in FUNCTIONS},
    **dict.fromkeys(COPIES, _filled(0)),
    **dict.fromkeys(("full", "full_like", "fill"), _filled(1)),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda *like, **options: ZERO),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *like, **options: ONE),
    "scalar_tensor": _filled(0),
    "new_full": _filled(2),
    "add": lambda a, b, alpha=ONE: a + b * alpha,
    "sub": lambda a, b, alpha=ONE: a - b * alpha,
    "rsub": lambda a, b, alpha=ONE: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "reciprocal": lambda x: ONE / x,
    "pow": _power,
    "fma": lambda a, b, c: a * b + c,
    "addcmul": lambda x, a, b, value=ONE: x + a * value * b,
    "addcdiv": lambda x, a, b, value=ONE: x + a * value / b,
    "lerp": _lerp,
    "frac": lambda x: x - apply("trunc", x),
    **dict.fromkeys(("sign", "sgn"), lambda x: less(0, x) - less(x, 0)),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": _nan_to_num,
    "logit": _logit,
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: where(less(0, x), x, x * slope),
    "_prelu_kernel": lambda x, slope: where(less(0, x), x, x * slope),
    "threshold": lambda x, threshold, value: where(apply("le", x, threshold), value, x),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: x * _hard_sigmoid(x),
    "hardshrink": lambda x, limit=HALF: where(apply("le", apply("abs", x), limit), 0, x),
    "softshrink": lambda x, limit=HALF: x - _clamp(x, -limit, limit),
    "elu": _elu,
    "celu": lambda x, alpha=ONE: _elu(x, alpha, ONE, ONE / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "log_sigmoid_forward": lambda x: minimum(x, 0) - apply("log1p", apply("exp", -apply("abs", x))),
    "gelu": lambda x, approximate="none": apply("gelu" if approximate == "none" else "gelu_tanh", x),
}


# Their results jump, so it matters that PyTorch first rounds both arguments to the dtype that it computes in.
JUMPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "trunc", "frac", "fmod", "remainder"}
JUMPS |= {"floor_divide", "hardshrink"}


def name_of(op: object) -> str:
    """Without its overload, or the mark of an op that works in place. It is empty unless the op is PyTorch's own."""
    if isinstance(op, torch._ops.OpOverload) and op.namespace in ("aten", "prims"):
        return str(op.overloadpacket.__name__).removesuffix("_")
    return ""


def lower(
    op: object, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype, read: Callable[[Any], Formula]
) -> Formula:
    """`dtype` is the result's. `read` gives the formula of an argument that is a tensor or a number."""
    name, rule = name_of(op), rule_for(op, kwargs, dtype)
    if name == "nan_to_num":
        return apply_rule(rule, args, {**kwargs, "dtype": dtype}, read)
    if dtype == torch.bfloat16 and name in ("add", "sub", "rsub") and isinstance(args[0], torch.Tensor):
        return apply_rule(rule, args, kwargs, lambda each: _as_bfloat16(read(each)))  # numbers too, on the CPU
    if name in JUMPS or kwargs.get("rounding_mode"):
        values: list[Any] = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in args[:2]]
        formulas = [read(each) for each in args[:2]]
        inner = torch.result_type(*values) if dtype == torch.bool else dtype
        if inner.is_floating_point and inner.itemsize < 4 and not (dtype == torch.bool and ZERO in formulas):
            if inner != torch.bfloat16 or name in ("floor_divide", "div"):  # a quotient's steps round by the device
                raise CannotLower(f"{name} in {inner}")
            return apply_rule(rule, args, kwargs, lambda each: _as_bfloat16(read(each)))
    return apply_rule(rule, args, kwargs, read)


def _as_bfloat16(formula: Formula) -> Formula:
    return formula if formula.function == "bfloat16" else apply("bfloat16", formula)


def rule_for(op: object, kwargs: Mapping[str, Any], dtype: torch.dtype) -> Rule:
    name = name_of(op)
    rule = (LOGIC if dtype == torch.bool else ARITHMETIC).get(name)
    if rule is None or (name == "round" and kwargs) or "out" in kwargs:
        raise CannotLower(str(getattr(op, "overloadpacket", getattr(op, "__name__", op))))
    if dtype not in (torch.bool, torch.bfloat16, torch.float16, torch.float32):
        raise CannotLower(f"{op} with a result in {dtype}")
    return rule


def apply_rule(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], read: Callable[[Any], Formula]) -> Formula:
    def convert(value: Any) -> Any:
        is_option = isinstance(value, (str, list, tuple, torch.dtype, torch.device, torch.layout, torch.memory_format))
        return value if value is None or is_option else read(value)

    return rule(*map(convert, args), **{key: convert(value) for key, value in kwargs.items()})
