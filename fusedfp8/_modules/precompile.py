"""`precompile`: fill the cache ahead of time."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.blocks import BLOCK, FLOAT_DTYPES, FP8, weight_scale_shape
from .._base.call import Groups, LinearCall, Result, Routing
from .._base.chain import flatten, is_gated
from .._base.contract import BoundOp, Kind
from .._base.fp8_tensor import FP8Tensor
from .._jit.parallel import compile_all
from .._jit.render import Source
from .._kernels.choice import menu
from .._kernels.problem import Problem
from .._kernels.source import combine_source, gemm_source, quantize_source, sort_source
from .._torch import library
from .._torch.functional import Ops, as_list, linear_of_parts
from .experts import FusedFP8Experts
from .freezable import Freezable
from .mlp import FusedFP8MLP


class Precompiled(NamedTuple):
    kernels: int  # that the layers can need
    compiled: int  # of those, the ones that were not in the cache yet


def precompile(
    layers: nn.Module | Iterable[tuple[int, ...]],
    *,
    dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype = FP8,
    bias: bool = False,
    prologue: Ops = (),
    epilogue: Ops = (),
    accumulate: bool = False,
    masked: bool = False,
    workers: int | None = None,
    progress: bool = True,
) -> Precompiled:
    """Compile every kernel that any token count, SM limit or batch-invariant call can need. It needs no GPU.

    Args:
        layers: a model, on any device, whose fusedfp8 modules are taken as they are, frozen or not; or the
            weights' shapes: `(N, K)` for `linear`, and `(E, N, K)` for `grouped_linear`.
        dtype: of the activations: by default that of the model's parameters, or BF16. `torch.float8_e4m3fn`
            stands for an `FP8Tensor`.
        out_dtype: if it is not the activations', as under autocast.
        weight_dtype, bias, prologue, epilogue, accumulate: describe the `linear` calls on listed shapes. Weights
            are FP8 by default, and a bias has the activations' dtype. Of an op's tensors only the dtypes count.
        masked: the `(E, N, K)` shapes are for `masked_linear`.
        workers: compiles at a time; by default one for each core.
        progress: whether to draw a bar on standard error.
    """
    for name, value in (("dtype", dtype), ("out_dtype", out_dtype), ("weight_dtype", weight_dtype)):
        if value not in (None, FP8, *FLOAT_DTYPES):
            raise TypeError(f"{name} must be BF16, FP16, FP32 or {FP8}, not {value}")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise ValueError(f"workers must be a positive int, not {workers!r}")

    if isinstance(layers, nn.Module):
        if weight_dtype != FP8 or bias or prologue or epilogue or accumulate or masked:
            raise TypeError("weight_dtype, bias, the ops, accumulate and masked go with shapes, not with a model")
        dtype = dtype or next((p.dtype for p in layers.parameters() if p.dtype in FLOAT_DTYPES), torch.bfloat16)
        problems = _problems_of_model(layers, dtype, out_dtype)
    else:
        dtype = dtype or torch.bfloat16
        ops = as_list("prologue", prologue), as_list("epilogue", epilogue)
        with _Recorder() as recorder:
            for shape in _checked_shapes(layers):
                _call_on_meta(shape, dtype, weight_dtype, out_dtype, bias, *ops, accumulate, masked)
        problems = recorder.problems

    sources = [source for problem in dict.fromkeys(problems) for source in _sources(problem, dtype)]
    sources += _routing_sources(problems)
    compiled = compile_all(sources, workers=workers, progress=progress)
    return Precompiled(len(compiled), sum(compiled))


def _sources(problem: Problem, dtype: torch.dtype) -> Iterator[Source]:
    yield from (gemm_source(problem, config) for config in menu(problem))
    # The casts that make an FP8 operand: `freeze` and `quantize`.
    floats = torch.bfloat16 if dtype == FP8 else dtype
    yield quantize_source(floats if problem.weight_dtype == FP8 else problem.weight_dtype, problem.k, BLOCK)
    if dtype == FP8:
        yield quantize_source(floats, problem.k, 1)


def _routing_sources(problems: list[Problem]) -> Iterator[Source]:
    """Only `moe` gathers, and its second GEMM follows its first."""
    for gate_up, down in itertools.pairwise(problems):
        if gate_up.gathered:
            yield sort_source(down.experts)
            yield from (combine_source(down.out_dtype, weight_dtype, down.n) for weight_dtype in FLOAT_DTYPES)


class _Recorder(TorchDispatchMode):
    """Learns the problems from the calls themselves, so that it cannot disagree with them."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[Problem] = []

    def __enter__(self) -> "_Recorder":
        super().__enter__()
        return self

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in (torch.ops.fusedfp8.linear.default, torch.ops.fusedfp8.linear_into.default):
            self._record(library.linear_call(*args))
        elif op is torch.ops.fusedfp8.moe.default:
            call = library.moe_call(*args)
            call.expert_rows(Routing(call.ids, call.ids.flatten(), call.ids), self._record)
        return result

    def _record(self, call: LinearCall) -> Result:
        if call.weight.numel():
            self.problems.append(Problem.of(call))
        return [call.x.new_empty(call.out_shape, dtype=call.out_dtype), call.x.new_empty(0)]


def _meta_operand(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    data = torch.empty(shape, dtype=dtype, device="meta")
    return data, data.new_empty(weight_scale_shape(data.shape), dtype=torch.float32) if dtype == FP8 else None


def _problems_of_model(model: nn.Module, dtype: torch.dtype, out_dtype: torch.dtype | None) -> list[Problem]:
    modules = [module for module in model.modules() if isinstance(module, Freezable)]
    if not modules:
        raise ValueError("layers must hold a fusedfp8 module, such as a FusedFP8Linear; this model has none")
    problems = []
    for module in modules:
        twin = copy.copy(module)
        for table in ("_parameters", "_buffers"):
            tensors = getattr(module, table).items()
            vars(twin)[table] = {name: t if t is None else torch.empty_like(t, device="meta") for name, t in tensors}
        x, scale = _meta_operand((1, module._input_width), dtype)
        routing: tuple[torch.Tensor, ...] = ()
        if isinstance(twin, FusedFP8Experts):
            routing = (x.new_empty(1, 1, dtype=torch.int32), x.new_empty(1, 1))
            twin.activation = _with_meta_operands(as_list("activation", twin.activation or ()), 2 * twin.intermediate)
        with _Recorder() as recorder:
            type(twin).forward(twin, x if scale is None else FP8Tensor(x, scale), *routing)
        problems += recorder.problems
        if out_dtype and recorder.problems and not isinstance(module, FusedFP8MLP):  # which ignores autocast
            problems[-1] = replace(problems[-1], out_dtype=out_dtype)
    return problems


def _checked_shapes(shapes: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    if isinstance(shapes, str) or not isinstance(shapes, Iterable):
        raise TypeError(f"layers must be a model or a list of (N, K), not {type(shapes).__name__}")
    listed = list(shapes)
    for shape in listed:
        if not (
            isinstance(shape, (tuple, list))
            and len(shape) in (2, 3)
            and all(isinstance(size, int) and size > 0 for size in shape)
        ):
            raise ValueError(f"layers must list shapes of positive ints, (N, K) or (E, N, K), not {shape!r}")
    return listed


def _call_on_meta(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    out_dtype: torch.dtype | None,
    bias: bool,
    prologue: Sequence[BoundOp],
    epilogue: Sequence[BoundOp],
    accumulate: bool,
    masked: bool,
) -> None:
    *experts, n, k = shape
    rows = (*experts, 1) if masked else (1,)
    x, x_scale = _meta_operand((*rows, k * (1 + is_gated(flatten(prologue, ()).steps()))), dtype)
    out_width = n // (1 + is_gated(flatten((), epilogue).steps()))
    bias_dtype = next(each for each in (dtype, out_dtype, torch.bfloat16) if each in FLOAT_DTYPES)
    linear_of_parts(
        x,
        x_scale,
        *_meta_operand(tuple(shape), weight_dtype),
        x.new_empty(n, dtype=bias_dtype) if bias else None,
        _with_meta_operands(prologue, x.shape[-1], rows),
        _with_meta_operands(epilogue, n, rows),
        out_dtype,
        x.new_empty((*rows, out_width), dtype=torch.float32) if accumulate else None,
        Groups(x.new_empty(experts, dtype=torch.int32), masked) if experts else None,
    )


def _with_meta_operands(ops: Sequence[BoundOp], width: int, rows: tuple[int, ...] = (1,)) -> list[BoundOp]:
    """The same ops, for tokens of this shape."""
    rebound = []
    for entry in ops:
        width //= 1 + entry.op.gated
        shapes = {Kind.Scalar: (), Kind.PerRow: rows, Kind.PerColumn: (width,), Kind.PerElement: (*rows, width)}
        operands = [
            value.new_empty(shapes[parameter.kind], device="meta") if isinstance(value, torch.Tensor) else value
            for parameter, value in zip(entry.op.parameters, entry.operands)
        ]
        rebound.append(BoundOp(entry.op, operands))
    return rebound
