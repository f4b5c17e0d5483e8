"""`precompile`: fill the cache ahead of time."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.blocks import FLOAT_DTYPES, FP8
from .._base.call import Groups, LinearCall, Result, Routing
from .._base.chain import flatten, is_gated
from .._base.contract import BoundOp, Kind
from .._base.fp8_tensor import FP8Tensor
from .._base.recipe import Recipe, recipe_of, token_scale_shape, weight_scale_rows, weight_scale_shape
from .._jit.parallel import compile_all
from .._jit.render import Source
from .._kernels.choice import menu
from .._kernels.problem import Problem
from .._kernels.source import combine_source, gemm_source, quantize_columns_source, quantize_source, sort_source
from .._torch import library
from .._torch.functional import Ops, as_list, linear_of_parts, recipe_for
from .experts import FusedFP8Experts
from .freezable import Freezable
from .linear import FusedFP8Linear
from .mlp import FusedFP8MLP

Tokens = torch.Tensor | FP8Tensor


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
    recipe: Recipe | None = None,
    training: bool = False,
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
        weight_dtype, bias, prologue, epilogue, accumulate, recipe: describe the `linear` calls on listed shapes.
            Weights are FP8 by default, and a bias has the activations' dtype. Of an op's tensors only the dtypes count.
        masked: the `(E, N, K)` shapes are for `masked_linear`.
        training: also the backward pass, to the input and to every parameter that needs a gradient. For listed
            shapes, those are the float ones.
        workers: compiles at a time; by default one for each core.
        progress: whether to draw a bar on standard error.
    """
    for name, value in (("dtype", dtype), ("out_dtype", out_dtype), ("weight_dtype", weight_dtype)):
        if value not in (None, FP8, *FLOAT_DTYPES):
            raise TypeError(f"{name} must be BF16, FP16, FP32 or {FP8}, not {value}")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise ValueError(f"workers must be a positive int, not {workers!r}")

    if isinstance(layers, nn.Module):
        if weight_dtype != FP8 or bias or prologue or epilogue or accumulate or masked or recipe:
            raise TypeError(
                "weight_dtype, bias, the ops, accumulate, masked and recipe go with shapes, not with a model"
            )
        dtype = dtype or next((p.dtype for p in layers.parameters() if p.dtype in FLOAT_DTYPES), torch.bfloat16)
        recorder = _record_model(layers, dtype, out_dtype, training)
    else:
        dtype, recorder = dtype or torch.bfloat16, _Recorder(training)
        ops = as_list("prologue", prologue), as_list("epilogue", epilogue)
        for shape in _checked_shapes(layers):
            described = shape, dtype, weight_dtype, out_dtype, bias, *ops, accumulate, masked, recipe_for(recipe)
            recorder.record(*_call_on_meta(*described))

    sources = [source for problem in dict.fromkeys(recorder.problems) for source in _sources(problem, dtype)]
    sources += *_routing_sources(recorder.problems), *recorder.casts
    compiled = compile_all(sources, workers=workers, progress=progress)
    return Precompiled(len(compiled), sum(compiled))


def _sources(problem: Problem, dtype: torch.dtype) -> Iterator[Source]:
    yield from (gemm_source(problem, config) for config in menu(problem))
    # The casts that make an FP8 operand: `freeze` and `quantize`.
    if problem.gradient:
        return
    floats, recipe = torch.bfloat16 if dtype == FP8 else dtype, problem.recipe
    of_weight = floats if problem.weight_dtype == FP8 else problem.weight_dtype
    yield quantize_source(of_weight, problem.k, weight_scale_rows(recipe), recipe)
    if dtype == FP8:
        yield quantize_source(floats, problem.k, 1, recipe)


def _routing_sources(problems: list[Problem]) -> Iterator[Source]:
    """Only `moe` gathers, and its second GEMM follows its first."""
    for gate_up, down in itertools.pairwise(problems):
        if gate_up.gathered:
            yield sort_source(down.experts)
            yield from (combine_source(down.out_dtype, weight_dtype, down.n) for weight_dtype in FLOAT_DTYPES)


class _Recorder(TorchDispatchMode):
    """Learns the problems from the calls themselves, so that it cannot disagree with them."""

    def __init__(self, training: bool) -> None:
        super().__init__()
        self.training = training
        self.problems: list[Problem] = []
        self.casts: list[Source] = []

    def record(self, run: Callable[[Tokens], Tokens], x: Tokens, autocast: torch.dtype | None = None) -> None:
        """Autocast does not work on meta, so its dtype is written into the problems afterwards."""
        # A first layer's input needs no gradient, which changes the weight gradient's kernel.
        for x_needs_gradient in (False, True)[: 1 + self.training]:
            floats = x.dequantize().bfloat16() if isinstance(x, FP8Tensor) else x
            floats = floats.detach().requires_grad_(x_needs_gradient)
            if isinstance(x, FP8Tensor):
                x._anchor = floats
            with self, torch.set_grad_enabled(self.training):
                first, out = len(self.problems), run(x if isinstance(x, FP8Tensor) else floats)
                if autocast and len(self.problems) > first:
                    self.problems[-1] = replace(self.problems[-1], out_dtype=autocast)
                first, out = len(self.problems), out.dequantize() if isinstance(out, FP8Tensor) else out
                if out.requires_grad:
                    out.sum().backward()
            if autocast:
                self.problems[first:] = [
                    each if each.x_dtype == FP8 else replace(each, x_dtype=autocast) for each in self.problems[first:]
                ]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in (torch.ops.fusedfp8.linear.default, torch.ops.fusedfp8.linear_into.default):
            self._record(library.linear_call(*args))
        elif op is torch.ops.fusedfp8.moe.default:
            call = library.moe_call(*args)
            call.expert_rows(Routing(call.ids, call.ids.flatten(), call.ids), self._record)
        elif op is torch.ops.fusedfp8.quantize_columns.default:
            self.casts.append(quantize_columns_source(args[0].dtype, args[0].shape[1], recipe_of(args[1])))
        return result

    def _record(self, call: LinearCall) -> Result:
        if call.weight.numel():
            self.problems.append(Problem.of(call))
        return [call.x.new_empty(call.out_shape, dtype=call.out_dtype), call.x.new_empty(0)]


def _meta_tokens(shape: tuple[int, ...], dtype: torch.dtype, recipe: Recipe) -> Tokens:
    data = torch.empty(shape, dtype=dtype, device="meta")
    return (
        FP8Tensor(data, data.new_empty(token_scale_shape(shape, recipe), dtype=torch.float32), recipe)
        if dtype == FP8
        else data
    )


def _on_meta(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return (
        None
        if tensor is None
        else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    )


def _record_model(model: nn.Module, dtype: torch.dtype, out_dtype: torch.dtype | None, training: bool) -> _Recorder:
    modules = [module for module in model.modules() if isinstance(module, Freezable)]
    if not modules:
        raise ValueError("layers must hold a fusedfp8 module, such as a FusedFP8Linear; this model has none")
    recorder = _Recorder(training)
    for module in modules:
        twin = copy.copy(module)
        for table in ("_parameters", "_buffers"):
            vars(twin)[table] = {name: _on_meta(tensor) for name, tensor in getattr(module, table).items()}
        routing: tuple[torch.Tensor, ...] = ()
        if isinstance(twin, FusedFP8Linear):
            twin.weight_grad_into = _on_meta(twin.weight_grad_into)
        elif isinstance(twin, FusedFP8Experts):
            routing = tuple(torch.empty(1, 1, dtype=each, device="meta") for each in (torch.int32, dtype))
            twin.activation = _with_meta_operands(as_list("activation", twin.activation or ()), 2 * twin.intermediate)
        recorder.record(
            lambda x, twin=twin, routing=routing: type(twin).forward(twin, x, *routing),  # type: ignore[misc]
            _meta_tokens((1, module._input_width), dtype, module.recipe),
            None if isinstance(module, FusedFP8MLP) else out_dtype,  # it ignores autocast
        )
    return recorder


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
    recipe: Recipe,
) -> tuple[Callable[[Tokens], Tokens], Tokens]:
    *experts, n, k = shape
    rows = (*experts, 1) if masked else (1,)
    x = _meta_tokens((*rows, k * (1 + is_gated(flatten(prologue, ()).steps()))), dtype, recipe)
    out_width = n // (1 + is_gated(flatten((), epilogue).steps()))
    bias_dtype = next(each for each in (dtype, out_dtype, torch.bfloat16) if each in FLOAT_DTYPES)
    with torch.device("meta"):
        arguments = (
            torch.empty(shape, dtype=weight_dtype, requires_grad=weight_dtype != FP8),
            torch.empty(weight_scale_shape(shape, recipe), dtype=torch.float32) if weight_dtype == FP8 else None,
            torch.empty(n, dtype=bias_dtype, requires_grad=True) if bias else None,
            _with_meta_operands(prologue, x.shape[-1], rows),
            _with_meta_operands(epilogue, n, rows),
            out_dtype,
            torch.empty((*rows, out_width), dtype=torch.float32) if accumulate else None,
            Groups(torch.empty(experts, dtype=torch.int32), masked) if experts else None,
        )
    return lambda x: linear_of_parts(x, *arguments, recipe), x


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
