"""Lists the kernels that an engine's layer can need, by calling it on meta tensors."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..._formats.blocks import FP8
from ..._formats.fp8_tensor import FP8Tensor
from ..._formats.recipe import Recipe, weight_scale_rows, weight_scale_shape
from ..._functional.dense import linear_in_model, quantize
from ..._jit.render import Program
from ..._ops.contract import BoundOp
from ..._planning.problem import Problem
from ..._planning.source import quantize_source
from ..._precompile.precompile import recorded_kernels
from ..._precompile.recording import Recorder
from .dense import Dense
from .experts import Experts
from .startup import compile_ahead


def meta(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _recorded(run: Callable[[], object]) -> Recorder:
    recorder = Recorder(training=False)
    with recorder, torch.no_grad():
        run()
    return recorder


def kernels_of(run: Callable[[], object], dtype: torch.dtype) -> list[Program]:
    return recorded_kernels(_recorded(run), dtype)


def dense_kernels(dense: Dense, biased: bool, **fusion: Any) -> list[Program]:
    return kernels_of(_dense_call(dense, biased, **fusion), dense.dtype) + _casts(
        dense, [dense.shard.columns.span.whole]
    )


def dense_problem(dense: Dense, biased: bool, **fusion: Any) -> Problem:
    return _recorded(_dense_call(dense, biased, **fusion)).problems[0]


def _dense_call(
    dense: Dense,
    biased: bool,
    prologue: Sequence[BoundOp] = (),
    epilogue: Sequence[BoundOp] = (),
    takes_fp8: bool = False,
    gives_fp8: bool = False,
) -> Callable[[], object]:
    (n, k), dtype, recipe = dense.shard.shape, dense.dtype, dense.storage.recipe
    x: Any = meta(1, k, dtype=dtype)
    return functools.partial(
        linear_in_model,
        quantize(x, recipe) if takes_fp8 else x,
        _meta_weight((n, k), recipe),
        # Of ranks that split the columns, the first adds the bias.
        meta(n, dtype=dtype) if biased and not dense.kept_rows and not dense.shard.columns.span.start else None,
        prologue=prologue,
        epilogue=epilogue,
        out_dtype=FP8 if gives_fp8 else dtype,
    )


def expert_kernels(experts: Experts) -> list[Program]:
    with torch.device("meta"):
        experts.create_weights(layer := torch.nn.Module(), _load_nothing, _load_nothing)
    x, routing = meta(1, experts.hidden, dtype=experts.dtype), (torch.int32, torch.float32)
    ids, weights = (meta(1, 1, dtype=dtype) for dtype in routing)
    kernels = kernels_of(lambda: experts.apply(layer, x, ids, weights), experts.dtype)
    return kernels + _casts(experts, [experts.hidden, experts.intermediate])


def _load_nothing(*arguments: object) -> bool:
    return False


def compile_dense_ahead(dense: Dense, biased: bool) -> None:
    compile_ahead((dense.shard, dense.storage, dense.dtype, biased), lambda: dense_kernels(dense, biased))


def compile_experts_ahead(experts: Experts) -> None:
    key = *experts.shapes.values(), experts.gate.op, experts.storage, experts.dtype
    compile_ahead(key, lambda: expert_kernels(experts))


def compile_call_ahead(op: Any, arguments: Sequence[Any]) -> None:
    """For a GEMM or a chain in a graph, with fake arguments."""
    recorder = _recorded(lambda: op(*arguments))
    first = recorder.problems[0]
    floats = next(each for each in (first.x_dtype, first.out_dtype, torch.bfloat16) if each != FP8)
    compile_ahead((op, *recorder.problems), lambda: recorded_kernels(recorder, floats))


def _casts(layer: Dense | Experts, widths: Iterable[int]) -> list[Program]:
    """Of whole matrices, as they load."""
    recipe, dtype = layer.storage.recipe, layer.storage.dtype_to_cast(layer.dtype)
    return [quantize_source(dtype, k, weight_scale_rows(recipe), recipe) for k in widths if layer.storage.is_cast]


def _meta_weight(shape: tuple[int, ...], recipe: Recipe) -> FP8Tensor:
    return FP8Tensor(meta(*shape, dtype=FP8), meta(*weight_scale_shape(shape, recipe), dtype=torch.float32), recipe)
