"""Learns which kernels a fused model needs beyond its layers' own."""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from .._calls.chain_call import flatten_returned
from .._formats.blocks import FLOAT_DTYPES, empty_transposed_copy
from .._launch import row_pass
from .._launch.columns import program_of
from .._modules.freezable import Freezable
from .._modules.fuse import fused_layers
from .._modules.inputs import copy_of
from .._torch_ops import library, schemas
from .recording import Recorder

Examples = torch.Tensor | Sequence[Any] | Mapping[str, Any]


class _WithoutKernels(Recorder):
    """The model runs on its own device, where a GEMM would be slow or would need a kernel. So each gives zeros."""

    supports_higher_order_operators = True  # such as flex attention

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.fusedfp8.moe.default:  # its kernels are its module's
            return torch.zeros_like(args[0], dtype=schemas.moe_call(*args).out_dtype)
        if op is library.cast_columns:
            columns = schemas.columns_call(*args)
            self.casts.append(program_of(columns))
            return [each.zero_() for each in empty_transposed_copy(columns.x, len(columns.x), columns.width)]
        if op is library.row_pass_op:
            rows = schemas.row_call(*args)
            self.casts.append(row_pass.program_of(rows))
            return [each.zero_() for each in rows.empty_outputs()]
        if op is library.gemm_chain:
            steps = schemas.chain_steps(*args)
            return [each.zero_() for each in flatten_returned(steps, self._record_chain(steps))]
        if op not in library.GEMMS:
            return op(*args, **(kwargs or {}))
        call = schemas.gemm_call(*args)
        outputs = self._record(call)
        if call.targets:
            return call.x.new_zeros(0) if outputs.bias_gradient is None else outputs.bias_gradient.zero_()
        return [each.zero_() for each in outputs.flatten()]


def record_fusions(
    recorder: Recorder, model: nn.Module, dtype: torch.dtype, autocast: torch.dtype | None, examples: Examples | None
) -> None:
    """`recorder` has the layers' own problems already."""
    if not fused_layers(model):
        return
    # Another call may give a value one more reader, such as a cache, which leaves a layer by itself.
    for problem in dict.fromkeys(recorder.problems):
        recorder.add_cast_apart(problem)
    for each in model if type(model) is nn.ModuleList else [model]:
        _record_graphs(recorder, getattr(each, "_orig_mod", each), dtype, autocast, examples)


def _record_graphs(
    recorder: Recorder, model: nn.Module, dtype: torch.dtype, autocast: torch.dtype | None, examples: Examples | None
) -> None:
    layers = list(fused_layers(model).values())
    if not layers or isinstance(model, Freezable):
        return
    device = layers[0]._weight_parts("weight")[0].device
    if autocast and device.type == "meta":
        return _warn("autocast changes what is fused, and does not work on the meta device: use a model on the CPU")
    try:
        inputs = _guess_inputs(model, layers[0], dtype, device) if examples is None else examples
        found = _trace(model, inputs, device, autocast, recorder.training)
    except Exception as error:  # the forward is the user's code
        if examples is not None:
            raise
        return _warn(
            f"they depend on its graph, and its inputs could not be guessed ({error!r:.200}): pass example_inputs"
        )
    recorder.problems += found.problems
    recorder.casts += found.casts


def _warn(reason: str) -> None:
    """A model that is never compiled needs none of them."""
    warnings.warn(f"precompile left out the kernels that torch.compile would fuse, as {reason}", stacklevel=6)


def _guess_inputs(model: nn.Module, first_layer: Freezable, dtype: torch.dtype, device: torch.device) -> Examples:
    if getattr(model, "main_input_name", None) == "input_ids":  # transformers
        inputs = {name: each.to(device) for name, each in model.dummy_inputs.items()}  # type: ignore[operator, union-attr]
        return inputs | {"use_cache": False}  # Dynamo cannot start a cache on the meta device
    x = torch.zeros(2, 3, first_layer._input_width, dtype=dtype, device=device)
    inspect.signature(model.forward).bind(x)
    return x


def _trace(
    model: nn.Module, inputs: Examples, device: torch.device, autocast: torch.dtype | None, training: bool
) -> Recorder:
    from .._fusion.dry_run import run_fused  # Inductor takes seconds to import

    args = [inputs] if isinstance(inputs, torch.Tensor) else [] if isinstance(inputs, Mapping) else inputs
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    recorder = _WithoutKernels(training)
    precision = torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext()
    # With dynamic shapes a norm's epsilon is a tensor. With gradients, the backward pass reads more values.
    calls = [(False, args, kwargs), *([(True, *each) for each in _with_gradients(args, kwargs)] if training else [])]
    for dynamic, (gradients, *given) in itertools.product((False, True), calls):
        args, kwargs = copy_of(given)
        with _unchanged(model, device), recorder, torch.set_grad_enabled(gradients):
            with precision:
                result = run_fused(model, args, kwargs, dynamic=dynamic)
            if (outputs := _needing_gradients(result)) and (
                leaves := _needing_gradients([args, kwargs, list(model.parameters())])
            ):
                torch.autograd.grad(outputs, leaves, [*map(torch.zeros_like, outputs)], allow_unused=True)
    return recorder


def _with_gradients(*inputs: Any) -> list[Any]:
    """The inputs, and again with a gradient for the first float one, as any block but a model's first needs."""

    def lacks_one(each: Any) -> bool:
        return isinstance(each, torch.Tensor) and each.dtype in FLOAT_DTYPES and not each.requires_grad

    first = next(filter(lacks_one, _pytree.tree_leaves(inputs)), None)
    if first is None:
        return [inputs]
    leaf = first.clone().requires_grad_()
    return [inputs, _pytree.tree_map(lambda each: leaf if each is first else each, inputs)]


def _needing_gradients(values: Any) -> list[torch.Tensor]:
    return [each for each in _pytree.tree_leaves(values) if isinstance(each, torch.Tensor) and each.requires_grad]


@contextlib.contextmanager
def _unchanged(model: nn.Module, device: torch.device) -> Iterator[None]:
    """In training mode, a forward pass draws random numbers and updates running statistics."""
    learners = [module for module in model.modules() if module.training and not isinstance(module, Freezable)]
    saved = [(buffer, buffer.clone()) for module in learners for buffer in module.buffers(recurse=False)]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)
