"""The op contract: how a prologue or an epilogue is defined, and given its operands."""

import enum
import inspect
import linecache
import re
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, NoReturn

import torch

from .._lowering.formula import CannotLower, Formula, parts_of, substitute, to_cuda, variable, variables_of
from .._lowering.tracing import COLUMNS, ROW_SUM, ROWS, outside_all_modes, trace
from .fingerprint import Fingerprint, fingerprint, with_present_values


class Kind(enum.Enum):
    """What an operand varies with."""

    Scalar = enum.auto()
    PerRow = enum.auto()
    PerColumn = enum.auto()
    PerElement = enum.auto()
    PerBatch = enum.auto()


Scalar = Annotated[float | torch.Tensor, Kind.Scalar]
PerRow = Annotated[torch.Tensor, Kind.PerRow]
PerColumn = Annotated[torch.Tensor, Kind.PerColumn]
PerElement = Annotated[torch.Tensor, Kind.PerElement]
PerBatch = Annotated[torch.Tensor, Kind.PerBatch]

Meaning = Callable[..., Any]
ROW_PASS = "row_pass"  # in the place of the stage, in the key of an op that needs one
INTERLEAVED = "/interleaved"  # ends the key of a gated epilogue's twin: see `Op.interleaved`
WITH_COLUMNS = Kind.PerColumn, Kind.PerElement, Kind.PerBatch


def shape_in_meaning(kind: Kind, rows: int, width: int) -> tuple[int, ...]:
    """In which an op's function gets an operand. A sample's row is repeated for each of its tokens."""
    return {Kind.Scalar: (), Kind.PerRow: (rows, 1), Kind.PerColumn: (width,)}.get(kind, (rows, width))


TRACED_SHAPES = {kind: shape_in_meaning(kind, ROWS, COLUMNS) for kind in Kind}


@dataclass(frozen=True)
class Cuda:
    """The body of a device function, and where its author wrote it."""

    text: str
    file: str = field(compare=False, repr=False)
    line: int = field(compare=False, repr=False)


class Bodies(NamedTuple):
    """An op's CUDA."""

    body: Cuda
    term: Cuda | None = None
    factor: Cuda | None = None
    sums: tuple[Cuda, ...] = ()


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: float | None = field(compare=False, repr=False)


@dataclass(frozen=True)
class Op:
    """A prologue or an epilogue. Calling it with its operands makes an entry for a `linear` call's list."""

    name: str
    stage: str
    gated: bool
    parameters: tuple[Parameter, ...]
    body: Cuda
    term: Cuda | None
    factor: Cuda | None
    meaning: Meaning = field(compare=False, repr=False)
    key: str = ""  # see `_register`
    second: Cuda | None = None  # see `doubling_prologue`
    is_derived: bool = field(default=False, compare=False, repr=False)
    sums: tuple[Cuda, ...] = ()  # the terms of those along the row that its body reads: see `prologue`
    interleaved: bool = False  # its gate and up are the even and the odd columns, and not the halves

    def __call__(self, *values: float | torch.Tensor, **named: float | torch.Tensor) -> "BoundOp":
        # `inspect.Signature.bind` would do, but torch.compile cannot trace it.
        if len(values) > len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} operands, not {len(values)}")
        operands = list(values)
        for parameter in self.parameters[len(values) :]:
            value = named.pop(parameter.name, parameter.default)
            if value is None:
                raise TypeError(f"{self.name} needs its operand {parameter.name}")
            operands.append(value)
        if named:
            raise TypeError(f"{self.name} got an unknown or repeated operand: {', '.join(named)}")
        for parameter, value in zip(self.parameters, operands):
            is_scalar = parameter.kind is Kind.Scalar
            if not isinstance(value, (torch.Tensor, int, float) if is_scalar else torch.Tensor):
                wanted = "a number or a tensor" if is_scalar else "a tensor"
                raise TypeError(f"{self.name}'s {parameter.name} must be {wanted}, not {type(value).__name__}")
        return BoundOp(self, operands)

    def as_prologue(self) -> "Op":
        """The same function, applied to the input before its cast."""
        return _register(replace(self, stage="prologue"))


class BoundOp:
    """An op with its operands."""

    def __init__(self, op: Op, operands: list[float | torch.Tensor]) -> None:
        self.op = op
        self.operands = operands

    def __repr__(self) -> str:
        return f"<{self.op.stage} {self.op.name}>"


def epilogue(*, cuda: str | None = None) -> Callable[[Meaning], Op]:
    """Define an op on the product, from its meaning in PyTorch and, if you like, the body of an FP32 device function.

    The decorated function takes `x`, or `gate, up`, and then operands annotated `Scalar`, `PerRow`, `PerColumn`,
    `PerElement` or `PerBatch`. The CUDA body sees each of these names as a `float`, and returns one. Without `cuda`,
    it is derived from the function, which must then be made of pointwise ops.
    """
    _check_bodies(cuda=cuda)
    return lambda meaning: _define("epilogue", meaning, None if cuda is None else Bodies(_locate(cuda, meaning)))


def prologue(
    *, cuda: str | None = None, term: str | None = None, factor: str | None = None, sums: Sequence[str] = ()
) -> Callable[[Meaning], Op]:
    """Define an op on the input, applied before the cast. See `epilogue`.

    An op may also scale each row by a function of a sum along it. `term` is the body that gives one element's
    term. `factor` is the body that turns `sum` and `width` into the row's factor, which is applied after the
    GEMM. The decorated function then returns `(values, factor)`.

    An op that needs such sums before the cast, as LayerNorm does, runs in a launch of its own. `sums` has a body for
    each one's term. `cuda` and the later terms see them as `sum0`, `sum1` and so on, and all see `width`.

    Without `cuda`, all of these are derived too.
    """
    if (term is None) != (factor is None):
        raise TypeError("term and factor must be given together")
    if not isinstance(sums, (list, tuple)) or None in sums or (sums and term is not None):
        raise TypeError("sums must be a list of CUDA bodies, and cannot go with term and factor")
    if cuda is None and (term is not None or sums):
        raise TypeError("term and factor need cuda, as sums do; leave them all out to have them derived")
    _check_bodies(cuda=cuda, term=term, factor=factor, **{f"sums[{index}]": each for index, each in enumerate(sums)})

    def define(meaning: Meaning) -> Op:
        body, *rest = (None if text is None else _locate(text, meaning) for text in (cuda, term, factor))
        terms = tuple(_locate(text, meaning) for text in sums)
        return _define("prologue", meaning, None if body is None else Bodies(body, rest[0], rest[1], terms))

    return define


def op_of_body(body: Cuda, names: list[str]) -> Op:
    """An epilogue that only a kernel can run, with these names as operands for each element."""
    operands = tuple(Parameter(name, Kind.PerElement, None) for name in names)
    return _register(Op("checked", "epilogue", False, operands, body, None, None, _without_meaning))


def _without_meaning(*values: torch.Tensor) -> NoReturn:
    raise NotImplementedError("this op has only a CUDA body")


def _check_bodies(**bodies: str | None) -> None:
    for argument, text in bodies.items():
        if text is not None and (not isinstance(text, str) or "return" not in text):
            raise TypeError(f"{argument} must be the body of a CUDA function that returns a float, not {text!r}")


def _place_of(meaning: Meaning) -> tuple[str, int]:
    """Its file, and the line of its first decorator."""
    code = getattr(inspect.unwrap(meaning), "__code__", _place_of.__code__)
    return code.co_filename, code.co_firstlineno


def _locate(text: str, meaning: Meaning) -> Cuda:
    file, decorator = _place_of(meaning)
    offset, opening = next((i, line.strip()) for i, line in enumerate(text.splitlines()) if line.strip())
    found = [number for number, line in enumerate(linecache.getlines(file), 1) if opening in line]
    # The text is usually in the decorator, but it may be a constant from further up.
    line = min(found, key=lambda number: (number < decorator, abs(number - decorator)), default=decorator + offset)
    return Cuda(text, file, max(1, line - offset))


def _define(stage: str, meaning: Meaning, bodies: Bodies | None) -> Op:
    name = meaning.__name__
    parameters = list(inspect.signature(meaning, eval_str=True).parameters.values())
    names = [parameter.name for parameter in parameters]
    gated = names[:2] == ["gate", "up"]
    if not gated and names[:1] != ["x"]:
        raise TypeError(f"{name} must take `x`, or `gate, up`, first")
    operands = tuple(_parameter(name, parameter) for parameter in parameters[1 + gated :])
    is_derived = bodies is None
    if bodies is None:
        try:
            bodies = derive(stage, meaning, gated, operands, trace)
        except CannotLower as obstacle:
            raise TypeError(f"{name} needs a `cuda` body, as none can be derived for {obstacle}") from None
    body, term, factor, sums = bodies
    if gated and (term or sums):
        raise TypeError(f"{name} cannot both be gated and sum along a row")
    if term and (taken := [each for each in names if each in ("sum", "width")]):
        raise TypeError(
            f"{name} sums along a row, so no operand of it can be named {taken[0]}: its factor has that name"
        )
    if sums and (taken := [each for each in names if re.fullmatch(r"sum\d+|width", each)]):
        raise TypeError(f"{name} sums along a row, so no operand of it can be named {taken[0]}: its CUDA has that name")
    meaning = with_present_values(meaning) if is_derived else meaning
    return _register(Op(name, stage, gated, operands, body, term, factor, meaning, is_derived=is_derived, sums=sums))


def check_unchanged(op: Op) -> None:
    """Before a derived op's function is run. An object that it reads may have changed since its CUDA was derived."""
    if not (op.is_derived and FINGERPRINTS[op.key].may_change):
        return
    bodies = Bodies(op.body, op.term, op.factor, op.sums)
    if outside_all_modes(derive, op.stage, op.meaning, op.gated, op.parameters, trace) != bodies:
        raise RuntimeError(f"{op.name} reads a value that has changed since it was defined: pass that as a Scalar")


def derive(
    stage: str, meaning: Meaning, gated: bool, operands: tuple[Parameter, ...], trace: Callable[..., list[Formula]]
) -> Bodies:
    inputs = ["gate", "up"] if gated else ["x"]
    kinds = dict.fromkeys(inputs, Kind.PerElement) | {each.name: each.kind for each in operands}
    values, *factors = trace(meaning, {name: TRACED_SHAPES[kind] for name, kind in kinds.items()})
    if len(factors) > 1 or (factors and stage == "epilogue"):
        raise CannotLower(f"{1 + len(factors)} results")
    if _row_sums(values) and (factors or stage == "epilogue"):
        raise CannotLower("a sum or mean in an epilogue, or in the values of a prologue that returns (values, factor)")

    def located(formula: Formula) -> Cuda:
        return Cuda(to_cuda(formula), *_place_of(meaning))

    if not factors:
        body, *terms = map(located, with_named_sums(values))
        return Bodies(body, sums=tuple(terms))
    sums = _row_sums(factors[0])
    factor = substitute(factors[0], dict.fromkeys(sums, variable("sum")))
    if len(sums) != 1 or any(kinds.get(name) in WITH_COLUMNS for name in variables_of(factor)):
        raise CannotLower("a factor that is not a function of one sum or mean along the row")
    return Bodies(located(values), located(sums[0].arguments[0]), located(factor))


def with_named_sums(formula: Formula) -> list[Formula]:
    """The formula, and the term of each of its sums along a row. All read those as `sum0`, `sum1` and so on."""
    sums = _row_sums(formula)
    names = {each: variable(f"sum{index}") for index, each in enumerate(sums)}
    return [substitute(each, names) for each in (formula, *(total.arguments[0] for total in sums))]


def _row_sums(formula: Formula) -> list[Formula]:
    return [part for part in parts_of(formula) if part.function == ROW_SUM]


def _parameter(op_name: str, parameter: inspect.Parameter) -> Parameter:
    what = f"{op_name}'s {parameter.name}"
    kind = getattr(parameter.annotation, "__metadata__", [None])[0]
    if not isinstance(kind, Kind) or parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
        raise TypeError(f"{what} must be a plain parameter annotated Scalar, PerRow, PerColumn, PerElement or PerBatch")
    if not parameter.name.isascii():
        raise TypeError(f"{what} must have an ASCII name, as it also names a CUDA variable")
    if re.fullmatch(r"value_\d+_", parameter.name):
        raise TypeError(f"{what} must have another name, as derived CUDA has variables of that form")
    if parameter.default is parameter.empty:
        return Parameter(parameter.name, kind, None)
    if kind is not Kind.Scalar or not isinstance(parameter.default, (int, float)):
        raise TypeError(f"{what} may have a default only if it is a Scalar and the default is a number")
    return Parameter(parameter.name, kind, parameter.default)


# A torch op cannot take an object, so it takes keys into this table. Exported programs store them.
OPS: dict[str, Op] = {}
FINGERPRINTS: dict[str, Fingerprint] = {}
_registering = threading.Lock()


def _register(op: Op) -> Op:
    """A built-in op's key is `epilogue.swiglu`. Any other's ends in a digest of its CUDA and its PyTorch function."""
    found = fingerprint(op.meaning, declaration(op))
    key = (ROW_PASS if op.sums else op.stage) + "." + re.sub(r"\W", "", op.name)
    if not (op.meaning.__module__ or "").startswith(("fusedfp8.epilogues.", "fusedfp8.prologues.")):
        key += "." + found.digest
    with _registering:
        if not FINGERPRINTS.setdefault(key, found).stays_equal_to(found):
            key += "~" + uuid.uuid4().hex[:8]  # alike today, but each reads state of its own
            FINGERPRINTS[key] = found
        OPS[key] = op = replace(op, key=key)
        if op.gated and op.stage == "epilogue":
            twin = key + INTERLEAVED
            OPS[twin], FINGERPRINTS[twin] = replace(op, key=twin, interleaved=True), FINGERPRINTS[key]
    return op


def declaration(op: Op) -> str:
    """All but the PyTorch function. Stored keys hold digests of this very text, so it cannot change."""
    fields = ("name", "stage", "gated", "parameters", "body", "term", "factor", *["sums"] * bool(op.sums))
    return f"Op({', '.join(f'{name}={getattr(op, name)!r}' for name in fields)})"
