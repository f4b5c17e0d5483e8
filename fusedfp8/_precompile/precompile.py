"""`precompile`: fill the cache ahead of time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from .._formats.blocks import FLOAT_DTYPES, FP4, FP4_GROUP, FP8
from .._formats.recipe import Recipe, weight_scale_rows
from .._functional.dense import Ops, as_list, recipe_for
from .._jit.parallel import compile_all
from .._jit.render import Program
from .._planning.cast_apart import programs_of
from .._planning.problem import Grouping, Problem
from .._planning.source import quantize_source
from .fused_recording import Examples, record_fusions
from .recording import Recorder, call_on_meta, record_model


class Precompiled(NamedTuple):
    kernels: int  # that the layers can need
    compiled: int  # of those, the ones that were not in the cache yet


@torch.inference_mode(False)  # a backward pass is recorded by running it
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
    example_inputs: Examples | None = None,
    cast_ahead: bool = False,
) -> Precompiled:
    """Compile every kernel that any token count, SM limit or batch-invariant call can need. It needs no GPU.

    Args:
        layers: a model, on any device, whose fusedfp8 modules are taken as they are, frozen or not; or the
            weights' shapes: `(N, K)` for `linear`, and `(E, N, K)` for `grouped_linear`.
        dtype: of the activations: by default that of the model's parameters, or BF16. `torch.float8_e4m3fn`
            stands for an `FP8Tensor`.
        out_dtype: if it is not the activations', as under autocast. A model's layers then take either as input.
        weight_dtype, bias, prologue, epilogue, accumulate, recipe: describe the `linear` calls on listed shapes.
            Weights are FP8 by default, and `torch.float4_e2m1fn_x2` stands for an `FP4Tensor`. A bias has the
            activations' dtype. Of an op's tensors only the dtypes count.
        masked: the `(E, N, K)` shapes are for `masked_linear`.
        training: also the backward pass, to the input and to every parameter that needs a gradient. For listed
            shapes, those are the float ones.
        workers: compiles at a time; by default one for each core.
        progress: whether to draw a bar on standard error.
        example_inputs: a tensor, a tuple of arguments or a dict of keywords, with which a model is traced for
            what torch.compile fuses. A language model from transformers needs none, nor does a model of one `[..., K]`.
        cast_ahead: also the kernels that a model's layers need within `cast_once` and after `gather_in_fp8`.
    """
    for name, value in (("dtype", dtype), ("out_dtype", out_dtype)):
        if value not in (None, FP8, *FLOAT_DTYPES):
            raise TypeError(f"{name} must be BF16, FP16, FP32 or {FP8}, not {value}")
    if weight_dtype not in (FP8, torch.float4_e2m1fn_x2, *FLOAT_DTYPES):
        raise TypeError(f"weight_dtype must be BF16, FP16, FP32, {FP8} or {torch.float4_e2m1fn_x2}, not {weight_dtype}")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise ValueError(f"workers must be a positive int, not {workers!r}")

    if cast_ahead and not (training and isinstance(layers, nn.Module)):
        raise TypeError("cast_ahead goes with a model and training=True")

    if isinstance(layers, nn.Module):
        if weight_dtype != FP8 or bias or prologue or epilogue or accumulate or masked or recipe:
            raise TypeError(
                "weight_dtype, bias, the ops, accumulate, masked and recipe go with shapes, not with a model"
            )
        dtype = dtype or next((p.dtype for p in layers.parameters() if p.dtype in FLOAT_DTYPES), torch.bfloat16)
        recorder = record_model(layers, dtype, out_dtype, training, cast_ahead)
        record_fusions(recorder, layers, dtype, out_dtype, example_inputs)
    elif example_inputs is not None:
        raise TypeError("example_inputs go with a model, not with shapes")
    else:
        dtype, recorder = dtype or torch.bfloat16, Recorder(training)
        ops = as_list("prologue", prologue), as_list("epilogue", epilogue)
        weight_dtype = FP4 if weight_dtype == torch.float4_e2m1fn_x2 else weight_dtype
        for shape in _checked_shapes(layers):
            if weight_dtype == FP4 and shape[-1] % FP4_GROUP:
                raise ValueError(f"layers must have a K that is a multiple of {FP4_GROUP} for FP4, not {shape[-1]}")
            described = shape, dtype, weight_dtype, out_dtype, bias, *ops, accumulate, masked, recipe_for(recipe)
            run, x = call_on_meta(*described)
            recorder.record(torch.no_grad()(run) if accumulate and not training else run, x)

    compiled = compile_all(recorded_kernels(recorder, dtype), workers=workers, progress=progress)
    return Precompiled(len(compiled), sum(compiled))


def recorded_kernels(recorder: Recorder, dtype: torch.dtype) -> list[Program]:
    sources = [source for problem in dict.fromkeys(recorder.problems) for source in _sources(problem, dtype)]
    return [*sources, *recorder.casts]


def _sources(problem: Problem, dtype: torch.dtype) -> Iterator[Program]:
    yield from programs_of(problem)
    if problem.weight_transposed or problem.grouping is Grouping.K:  # a gradient
        return
    # The casts that make an FP8 operand: `freeze` and `quantize`.
    floats, recipe = torch.bfloat16 if dtype == FP8 else dtype, problem.recipe
    of_weight = floats if problem.weight_format.is_cast else problem.weight_format.dtype
    if not problem.weight_format.is_packed:
        yield quantize_source(of_weight, problem.k, weight_scale_rows(recipe), recipe)
    if dtype == FP8:
        yield quantize_source(floats, problem.k, 1, recipe)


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
