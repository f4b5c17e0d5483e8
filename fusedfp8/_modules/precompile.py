"""`precompile`: fill the cache ahead of time."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.blocks import BLOCK, FLOAT_DTYPES, FP8, weight_scale_shape
from .._base.call import LinearCall
from .._base.chain import Chain, flatten, is_gated
from .._base.contract import BoundOp, Kind
from .._base.fp8_tensor import FP8Tensor
from .._jit.parallel import compile_all
from .._jit.render import Source
from .._kernels.choice import menu
from .._kernels.problem import Problem
from .._kernels.source import gemm_source, quantize_source
from .._torch.functional import Ops, as_list, linear_of_parts
from .freezable import Freezable
from .linear import FusedFP8Linear


class Precompiled(NamedTuple):
    kernels: int  # that the layers can need
    compiled: int  # of those, the ones that were not in the cache yet


def precompile(
    layers: nn.Module | Iterable[tuple[int, int]],
    *,
    dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype = FP8,
    bias: bool = False,
    prologue: Ops = (),
    epilogue: Ops = (),
    accumulate: bool = False,
    workers: int | None = None,
    progress: bool = True,
) -> Precompiled:
    """Compile every kernel that any token count, SM limit or batch-invariant call can need. It needs no GPU.

    Args:
        layers: a model, on any device, whose fusedfp8 modules are taken as they are, frozen or not; or the
            weights' shapes as `(N, K)` pairs.
        dtype: of the activations: by default that of the model's parameters, or BF16. `torch.float8_e4m3fn`
            stands for an `FP8Tensor`.
        out_dtype: if it is not the activations', as under autocast.
        weight_dtype, bias, prologue, epilogue, accumulate: describe the `linear` calls on listed shapes. Weights
            are FP8 by default, and a bias has the activations' dtype. Of an op's tensors only the dtypes count.
        workers: compiles at a time; by default one for each core.
        progress: whether to draw a bar on standard error.
    """
    for name, value in (("dtype", dtype), ("out_dtype", out_dtype), ("weight_dtype", weight_dtype)):
        if value not in (None, FP8, *FLOAT_DTYPES):
            raise TypeError(f"{name} must be BF16, FP16, FP32 or {FP8}, not {value}")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise ValueError(f"workers must be a positive int, not {workers!r}")

    if isinstance(layers, nn.Module):
        if weight_dtype != FP8 or bias or prologue or epilogue or accumulate:
            raise TypeError("weight_dtype, bias, prologue, epilogue and accumulate go with shapes, not with a model")
        dtype = dtype or next((p.dtype for p in layers.parameters() if p.dtype in FLOAT_DTYPES), torch.bfloat16)
        problems = _problems_of_model(layers, dtype, out_dtype)
    else:
        dtype = dtype or torch.bfloat16
        ops = as_list("prologue", prologue), as_list("epilogue", epilogue)
        with _Recorder() as recorder:
            for n, k in _checked_shapes(layers):
                _call_on_meta(n, k, dtype, weight_dtype, out_dtype, bias, *ops, accumulate)
        problems = recorder.problems

    sources = [source for problem in dict.fromkeys(problems) for source in _sources(problem, dtype)]
    compiled = compile_all(sources, workers=workers, progress=progress)
    return Precompiled(len(compiled), sum(compiled))


def _sources(problem: Problem, dtype: torch.dtype) -> Iterator[Source]:
    yield from (gemm_source(problem, config) for config in menu(problem))
    # The casts that make an FP8 operand: `freeze` and `quantize`.
    floats = torch.bfloat16 if dtype == FP8 else dtype
    yield quantize_source(floats if problem.weight_dtype == FP8 else problem.weight_dtype, problem.k, BLOCK)
    if dtype == FP8:
        yield quantize_source(floats, problem.k, 1)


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
        if op in (torch.ops.fusedfp8.linear.default, torch.ops.fusedfp8.accumulate.default):
            output = (args[7], None) if isinstance(args[7], torch.dtype) else (torch.float32, args[7])
            x, x_scale, weight, weight_scale = args[:4]
            if weight.numel():
                self.problems.append(
                    Problem.of(LinearCall(x, x_scale, weight, weight_scale, Chain(*args[4:7]), *output))
                )
        return result


def _meta_operand(rows: int, width: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    data = torch.empty(rows, width, dtype=dtype, device="meta")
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
        x, scale = _meta_operand(1, getattr(module, module._weight_names[0]).shape[-1], dtype)
        with _Recorder() as recorder:
            twin.forward(x if scale is None else FP8Tensor(x, scale))
        chosen = out_dtype if isinstance(module, FusedFP8Linear) else None  # the others ignore autocast
        problems += [replace(each, out_dtype=chosen or each.out_dtype) for each in recorder.problems]
    return problems


def _checked_shapes(shapes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    if isinstance(shapes, str) or not isinstance(shapes, Iterable):
        raise TypeError(f"layers must be a model or a list of (N, K), not {type(shapes).__name__}")
    listed = list(shapes)
    for shape in listed:
        if not (
            isinstance(shape, (tuple, list))
            and len(shape) == 2
            and all(isinstance(size, int) and size > 0 for size in shape)
        ):
            raise ValueError(f"layers must list pairs of positive ints, (N, K), not {shape!r}")
    return listed


def _call_on_meta(
    n: int,
    k: int,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    out_dtype: torch.dtype | None,
    bias: bool,
    prologue: Sequence[BoundOp],
    epilogue: Sequence[BoundOp],
    accumulate: bool,
) -> None:
    x, x_scale = _meta_operand(1, k * (1 + is_gated(flatten(prologue, ()).steps())), dtype)
    out_width = n // (1 + is_gated(flatten((), epilogue).steps()))
    bias_dtype = next(each for each in (dtype, out_dtype, torch.bfloat16) if each in FLOAT_DTYPES)
    linear_of_parts(
        x,
        x_scale,
        *_meta_operand(n, k, weight_dtype),
        x.new_empty(n, dtype=bias_dtype) if bias else None,
        _with_meta_operands(prologue, x.shape[1]),
        _with_meta_operands(epilogue, n),
        out_dtype,
        x.new_empty(1, out_width, dtype=torch.float32) if accumulate else None,
    )


def _with_meta_operands(ops: Sequence[BoundOp], width: int) -> list[BoundOp]:
    """The same ops, for one token of this width."""
    rebound = []
    for entry in ops:
        width //= 1 + entry.op.gated
        shapes = {Kind.Scalar: (), Kind.PerRow: (1,), Kind.PerColumn: (width,), Kind.PerElement: (1, width)}
        operands = [
            value.new_empty(shapes[parameter.kind], device="meta") if isinstance(value, torch.Tensor) else value
            for parameter, value in zip(entry.op.parameters, entry.operands)
        ]
        rebound.append(BoundOp(entry.op, operands))
    return rebound
