"""Learns which kernels a layer needs, by calling it on meta tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._autograd.cast_weights import CastWeight
from .._calls.call import Groups, LinearCall
from .._calls.chain_call import one_by_one
from .._calls.outputs import Outputs, empty_outputs
from .._formats.blocks import FLOAT_DTYPES, FP4, FP4_GROUP, FP8, width_of
from .._formats.fp8_tensor import FP8Tensor
from .._formats.recipe import Recipe, key_of, recipe_of, token_scale_shape, weight_scale_shape
from .._frozen.layout import SCALE_SUFFIX
from .._functional.dense import as_list, linear_of_parts
from .._jit.render import Program
from .._launch import columns, row_pass
from .._launch.expert_gradient import config_of, problem_of
from .._launch.expert_steps import Layer
from .._modules.cast_once import own_weights_to_cast
from .._modules.experts import FusedFP8Experts
from .._modules.freezable import Freezable
from .._modules.linear import FusedFP8Linear
from .._modules.mlp import FusedFP8MLP
from .._ops.chain import flatten, is_gated
from .._ops.contract import BoundOp, Kind
from .._planning.cast_apart import after_the_cast, cast_program, may_cast_apart
from .._planning.chain import chain_kernels
from .._planning.problem import Problem
from .._planning.source import (
    chain_source,
    combine_source,
    decode_weight_source,
    gemm_source,
    quantize_source,
    swiglu_gradient_source,
    weight_copies_source,
)
from .._torch_ops import expert_ops, library, schemas

Tokens = torch.Tensor | FP8Tensor


class Recorder(TorchDispatchMode):
    """Learns the problems from the calls themselves, so that it cannot disagree with them."""

    def __init__(self, training: bool) -> None:
        super().__init__()
        self.training = training
        self.problems: list[Problem] = []
        self.casts: list[Program] = []
        self.experts_dtype: torch.dtype | None = None  # autocast's, which an expert layer's output is given

    def record(self, run: Callable[[Tokens], Tokens], x: Tokens, autocast: torch.dtype | None = None) -> None:
        """Autocast does not work on meta, so its dtype is written into the problems afterwards."""
        # Under autograd a forward kernel may keep its sums, even if no backward pass follows. A first layer's input
        # needs no gradient, which changes the weight gradient's kernel.
        for autograd, x_needs_gradient in (False, False), (True, False), (True, True):
            floats = x.dequantize().bfloat16() if isinstance(x, FP8Tensor) else x
            floats = floats.detach().requires_grad_(x_needs_gradient)
            if isinstance(x, FP8Tensor):
                x._anchor = floats
            with self, torch.set_grad_enabled(autograd):
                first, out = len(self.problems), run(x if isinstance(x, FP8Tensor) else floats)
                if autocast and len(self.problems) > first:
                    self.problems[-1] = replace(self.problems[-1], out_dtype=autocast)
                first, out = len(self.problems), out.dequantize() if isinstance(out, FP8Tensor) else out
                if self.training and out.requires_grad:
                    out.sum().backward()
            if autocast:
                self.problems[first:] = [
                    each if each.x_dtype == FP8 else replace(each, x_dtype=autocast) for each in self.problems[first:]
                ]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layer = op in (torch.ops.fusedfp8.moe.default, expert_ops.moe_keeping)
        if is_layer and self.experts_dtype:
            args = schemas.moe_arguments(schemas.moe_call(*args)._replace(out_dtype=self.experts_dtype))
        result = op(*args, **(kwargs or {}))
        if op in library.GEMMS:
            self._record(schemas.gemm_call(*args))
        elif op is library.gemm_chain:
            self._record_chain(schemas.chain_steps(*args))
        elif is_layer:
            layer = Layer.of(schemas.moe_call(*args), op is expert_ops.moe_keeping)
            self.problems += *layer[:2], *layer.for_few_tokens(), *layer.for_placed_tokens()
            self.casts += layer.small_kernels()
        elif op is expert_ops.weight_gradient:
            dy, _, x, _, offsets, dtype, recipe = args
            problem = problem_of(dy, x, len(offsets), dtype, recipe_of(recipe))
            self.casts.append(gemm_source(problem, config_of(problem)))
        elif op is expert_ops.swiglu_gradient:
            self.casts.append(swiglu_gradient_source(args[1].shape[1], args[4] and recipe_of(args[4])))
        elif op is expert_ops.combine:
            self.casts.append(combine_source(args[0].dtype, args[2].dtype, args[0].shape[1]))
        elif op is library.quantize:
            self.casts.append(quantize_source(args[0].dtype, args[0].shape[-1], 1, recipe_of(args[1])))
        elif op is library.decode_weight:
            self.casts.append(decode_weight_source(width_of(args[0])))
        elif op is library.row_pass_op:
            self.casts.append(row_pass.program_of(schemas.row_call(*args)))
        elif op is library.cast_columns:
            self.casts.append(columns.program_of(schemas.columns_call(*args)))
        return result

    def _record(self, call: LinearCall) -> Outputs:
        if call.weight.numel():
            self.problems.append(problem := Problem.of(call))
            if call.may_cast_apart:
                self.add_cast_apart(problem)
        return empty_outputs(call)

    def _record_chain(self, steps: Sequence[LinearCall]) -> list[Outputs]:
        problems = []

        def record(call: LinearCall) -> Outputs:
            problems.append(Problem.of(call))
            return self._record(call)

        outputs = one_by_one(steps, record)
        self.casts += map(chain_source, chain_kernels(tuple(problems)))
        return outputs

    def add_cast_apart(self, problem: Problem) -> None:
        if may_cast_apart(problem, in_fused_model=True):
            self.problems.append(after_the_cast(problem))
            self.casts.append(cast_program(problem))


def _meta_tokens(shape: tuple[int, ...], dtype: torch.dtype, recipe: Recipe) -> Tokens:
    data = torch.empty(shape, dtype=dtype, device="meta")
    return (
        FP8Tensor(data, data.new_empty(token_scale_shape(shape, recipe), dtype=torch.float32), recipe)
        if dtype == FP8
        else data
    )


def on_meta(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return (
        None
        if tensor is None
        else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    )


def input_dtypes(dtype: torch.dtype, autocast: torch.dtype | None) -> list[torch.dtype]:
    """Under autocast, a layer's input is in either dtype, by what came before it."""
    return [dtype, autocast] if autocast and autocast != dtype and FP8 not in (dtype, autocast) else [dtype]


def record_model(
    model: nn.Module, dtype: torch.dtype, out_dtype: torch.dtype | None, training: bool, cast_ahead: bool = False
) -> Recorder:
    modules = [module for module in model.modules() if isinstance(module, Freezable)]
    if not modules:
        raise ValueError("layers must hold a fusedfp8 module, such as a FusedFP8Linear; this model has none")
    recorder = Recorder(training)
    recorder.experts_dtype = out_dtype
    twins = [_meta_twin(module) for module in modules]
    if cast_ahead:
        twins += (_cast_twin(module, recorder, copies) for module in modules for copies in (False, True))
    for twin in twins:
        run: Callable[[Tokens], Tokens] = functools.partial(type(twin).forward, twin)
        if isinstance(twin, FusedFP8Linear):
            twin.weight_grad_into = on_meta(twin.weight_grad_into)
        elif isinstance(twin, FusedFP8MLP) and twin.weight_grad_into:
            twin.weight_grad_into = {name: each.to("meta") for name, each in twin.weight_grad_into.items()}
        elif isinstance(twin, FusedFP8Experts):
            ids, weights = (torch.empty(1, 1, dtype=each, device="meta") for each in (torch.int32, dtype))
            run = functools.partial(twin._layer, ids=ids, weights=weights.requires_grad_(training))
            height = twin._stack(twin._weight_names[0])[0].shape[1]
            twin.activation = _with_meta_operands(as_list("activation", twin.activation or ()), height)
        for x_dtype in input_dtypes(dtype, out_dtype):
            recorder.record(
                run,
                _meta_tokens((1, twin._input_width), x_dtype, twin.recipe),
                None if isinstance(twin, (FusedFP8MLP, FusedFP8Experts)) else out_dtype,  # an MLP ignores autocast
            )
    return recorder


def _cast_twin(module: Freezable, recorder: Recorder, has_transposed_copies: bool) -> Freezable:
    """As within `cast_once`; or, without the copies, as `gather_in_fp8` leaves it."""
    twin = _meta_twin(module)
    for _, weight, recipe in own_weights_to_cast(twin):
        (n, k), (values, scale) = weight.shape, library.quantize_weight(weight.detach(), key_of(recipe))
        transposed = values.new_empty(k, n) if has_transposed_copies else None
        vars(weight)["fp8_cast"] = CastWeight(values, scale, transposed, key_of(recipe))
        recorder.casts += (weight_copies_source(weight.dtype, n, k, each) for each in (recipe, None))
    return twin


def _meta_twin(module: Freezable) -> Freezable:
    twin = object.__new__(type(module))  # `copy.copy` refuses a parametrized module
    # A pruned or parametrized tensor is not among the parameters.
    names = {*module._parameters, *module._weight_names}
    if hasattr(module, "bias"):
        names.add("bias")
    parameters, buffers = {name: getattr(module, name) for name in names}, dict(module._buffers)
    for name in filter(module._is_frozen, module._weight_names):
        parameters[name], buffers[name + SCALE_SUFFIX] = module._stored_parts(name)
    vars(twin).update(
        vars(module),
        _parameters={name: on_meta(tensor) for name, tensor in parameters.items()},
        _buffers={name: on_meta(tensor) for name, tensor in buffers.items()},
    )
    return twin


def call_on_meta(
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
            *_empty_weight(shape, weight_dtype, recipe),
            torch.empty(n, dtype=bias_dtype, requires_grad=True) if bias else None,
            _with_meta_operands(prologue, x.shape[-1], rows),
            _with_meta_operands(epilogue, n, rows),
            out_dtype,
            torch.empty((*rows, out_width), dtype=torch.float32) if accumulate else None,
            Groups(torch.empty(experts, dtype=torch.int32), masked) if experts else None,
        )
    return lambda x: linear_of_parts(x, *arguments, recipe), x


def _empty_weight(
    shape: tuple[int, ...], dtype: torch.dtype, recipe: Recipe
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Its data and its scales."""
    if dtype == FP4:
        *rows, k = shape
        return torch.empty(*rows, k // 2, dtype=FP4), torch.empty(*rows, k // FP4_GROUP, dtype=torch.uint8)
    scale = torch.empty(weight_scale_shape(shape, recipe), dtype=torch.float32) if dtype == FP8 else None
    return torch.empty(shape, dtype=dtype, requires_grad=scale is None), scale


def _with_meta_operands(ops: Sequence[BoundOp], width: int, rows: tuple[int, ...] = (1,)) -> list[BoundOp]:
    """The same ops, for tokens of this shape."""
    rebound = []
    for entry in ops:
        width //= 1 + entry.op.gated
        shapes = {Kind.Scalar: (), Kind.PerRow: rows, Kind.PerColumn: (width,), Kind.PerElement: (*rows, width)}
        shapes[Kind.PerBatch] = 1, 1, width
        operands = [
            value.new_empty(shapes[parameter.kind], device="meta") if isinstance(value, torch.Tensor) else value
            for parameter, value in zip(entry.op.parameters, entry.operands)
        ]
        rebound.append(BoundOp(entry.op, operands))
    return rebound
