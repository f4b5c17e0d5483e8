"""Learns a PyTorch function's formula by running it on a few numbers."""

import concurrent.futures
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .activations import with_fast_activations
from .aten import lower, name_of
from .formula import CannotLower, Formula, apply, constant, variable

ROWS, COLUMNS = 3, 5
MAX_STEPS = 1000
ROW_SUM = "row_sum"  # not among the functions: a caller takes it out, or refuses it
WIDTH = variable("width")
STATISTICS = "sum", "mean", "var"

# What Python does with these answers would be fixed at what the trace saw.
VALUE_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
SHAPE_READS = {"shape", "size", "numel", "__len__", "ndim", "dim", "stride", "nelement", "nbytes"}
Result = TypeVar("Result")
Lower = Callable[..., Formula]


def row_statistic(name: str, x: Formula, correction: float) -> Formula:
    """A variance is a sum over the centred row, so it does not cancel where the mean is large."""
    if name != "var":
        return apply(ROW_SUM, x) if name == "sum" else apply(ROW_SUM, x) / WIDTH
    centred = x - row_statistic("mean", x, 0)
    return apply(ROW_SUM, centred * centred) / (apply("maximum", WIDTH - correction, 0) if correction else WIDTH)


def correction_of(op: Any, args: Any, kwargs: Mapping[str, Any]) -> float:
    """Of a variance, whichever overload it is."""
    given = dict(zip((each.name for each in op._schema.arguments), args)) | dict(kwargs)
    correction = given.get("correction", given.get("unbiased"))
    if not isinstance(correction, int | float | None):
        raise CannotLower("a correction that changes")
    return 1 if correction is None else float(correction)


def outside_all_modes(function: Callable[..., Result], *arguments: Any) -> Result:
    """A new thread has none of the caller's modes and hooks, such as a compiler's or checkpointing's."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def trace(function: Callable[..., Any], shapes: Mapping[str, tuple[int, ...]]) -> list[Formula]:
    """A formula for each result, in the variables that `shapes` names."""
    return [with_fast_activations(each) for each in trace_as_written(function, shapes, lower)]


def trace_as_written(
    function: Callable[..., Any], shapes: Mapping[str, tuple[int, ...]], lower: Lower
) -> list[Formula]:
    first, second = (_trace(function, shapes, _Tracer(mark, lower)) for mark in (0.318309886, 0.367879441))
    if first != second:
        raise CannotLower("a result that changes from one call to the next")
    return first


def _trace(function: Callable[..., Any], shapes: Mapping[str, tuple[int, ...]], tracer: "_Tracer") -> list[Formula]:
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        inputs = [tracer.note(torch.ones(shape, dtype=torch.float32), variable(name)) for name, shape in shapes.items()]
        with _NoReads(), tracer:
            result = function(*inputs)
    results = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(each, torch.Tensor) for each in results):
        raise CannotLower(f"a result that is a {type(result).__name__}")
    return [tracer.read(each) for each in results]


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if name in VALUE_READS:
            raise CannotLower(f"a tensor's value in Python ({name}); for a branch, use torch.where")
        if name in SHAPE_READS:
            raise CannotLower(f"a tensor's {name.strip('_')}; pass it as a Scalar")
        # On the trace's few columns, PyTorch would take `x[..., :64]` for all of them.
        if name in ("__getitem__", "__setitem__") and not _takes_everything(args[1]):
            raise CannotLower("a slice or an index")
        return function(*args, **(kwargs or {}))


def _takes_everything(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in parts)


class _Tracer(TorchDispatchMode):
    def __init__(self, mark: float, lower: Lower) -> None:
        super().__init__()
        self.lower, self.steps = lower, 0
        # By storage, so that an op in place reaches the aliases too.
        self.formulas: dict[torch.UntypedStorage, Formula] = {}
        # Some ops take only a number, and so read a Scalar's value. They get a mark, by which it is known again.
        self.mark, self.marked = mark, dict[float, Formula]()

    def note(self, tensor: torch.Tensor, formula: Formula) -> torch.Tensor:
        self.formulas[tensor.untyped_storage()] = formula
        return tensor

    def read(self, value: torch.Tensor | float) -> Formula:
        if not isinstance(value, torch.Tensor):
            return self.marked.get(value) or constant(value)
        if value.untyped_storage() not in self.formulas:
            raise CannotLower("a tensor from outside the function; pass it as an operand")
        return self.formulas[value.untyped_storage()]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(op), kwargs or {}
        if name == "_local_scalar_dense" and args[0].is_floating_point():
            number = self.mark * (1 + len(self.marked))
            self.marked[number] = self.read(args[0])
            return number
        if name == "lift_fresh" and args[0].ndim == 0:
            return self.note(args[0], constant(args[0].item()))
        # A derivative's own ops have no rules, but PyTorch can spell them in ops that do.
        decompose = decomposition_table.get(op) if name.endswith("_backward") else None
        if decompose or name == "to":
            with self:
                return (decompose or op.decompose)(*args, **kwargs)
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise CannotLower(f"more than {MAX_STEPS} steps")
        result = op(*args, **kwargs)
        if op is torch.ops.aten.promote_types.default:
            return result
        out = result[0] if isinstance(result, (tuple, list)) else result
        if name in STATISTICS and args[0].shape == (ROWS, COLUMNS) and out.shape == (ROWS, 1):
            formula = row_statistic(name, self.read(args[0]), correction_of(op, args, kwargs))
        else:
            formula = self.lower(op, args, kwargs, getattr(out, "dtype", torch.bool), self.read)
        if out.dtype not in (torch.bool, torch.bfloat16, torch.float32):
            raise CannotLower(f"{op} with a result in {out.dtype}")
        self.note(out, apply("bfloat16", formula) if out.dtype == torch.bfloat16 else formula)
        return result
