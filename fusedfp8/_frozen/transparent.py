"""`TransparentWeight`: a frozen weight that other code can treat as a float one."""

import copy
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._calls.call import Weight
from .._formats.blocks import FLOAT_DTYPES, FP8
from .._formats.recipe import Recipe
from .._formats.stored_values import are_unscaled, check_scaled, unguarded
from .._functional.dense import linear_of_parts
from .._torch_ops import library, schemas
from .layout import NO_FP4_CAST, Layout, Parts, overwrite
from .masters import Masters
from .no_memory import ADVICE, WithoutMemory, wrapper
from .shards import WeightShard

aten = torch.ops.aten
# Their callers go on to read memory directly, so they get a float copy.
NEED_MEMORY = (Tensor.contiguous, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__format__)
UNMARKED_VIEWS = (aten.unsafe_split, aten.unsafe_split_with_sizes, aten.unsafe_chunk)
# Writes that do not read what they overwrite.
OVERWRITES = (aten.copy_, aten._foreach_copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)
DTYPES = (*FLOAT_DTYPES, torch.float64)  # that a frozen weight can stand for


class Window(NamedTuple):
    """Where a view lies in the contiguous float weight."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class TransparentWeight(WithoutMemory):
    """It has the float weight's dtype and shape, and holds only FP8 values and their scales.

    `F.linear` runs on those. Any other read sees the floats that they stand for. A write is cast back in place, and
    `Masters` keeps its floats for the next. One that holds MXFP4 instead refuses any write that would change it.
    """

    fp8_data: Tensor
    fp8_scale: Tensor | None  # None while only the module has the scales, as when accelerate offloads it
    fp8_layout: Layout
    fp8_masters: Masters
    window: Window | None = None  # of a view
    writable = True
    # `requires_grad`, which costs a forward pass a microsecond to read through `__torch_function__`.
    wants_gradient = False

    @staticmethod
    def __new__(cls: Any, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate rebuilds a parameter as `type(parameter)(data)`, from a moved one or from the state dict."""
        if isinstance(data, TransparentWeight):
            if data.is_meta:  # offloaded, so it must have the shape that the state dict has
                data = wrap(data.fp8_data, None, data.fp8_layout._replace(padding=None), data.dtype)
            return nn.Parameter(data, requires_grad)
        if not (data.is_meta or data.dtype == FP8 or are_unscaled(data) or not data.any()):
            raise ValueError("a frozen weight cannot be replaced by floats this way: use load_state_dict")
        return nn.Parameter(wrap(unguarded(data).to(FP8), None, Layout(), data.dtype), requires_grad)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def like(self, data: Tensor, scale: Tensor | None, dtype: torch.dtype | None = None) -> "TransparentWeight":
        return wrap(data, scale, self.fp8_layout, dtype or self.dtype, masters=self.fp8_masters)

    def parts(self) -> Parts:
        if self.fp8_scale is None:
            raise RuntimeError("this frozen weight was loaded apart from its scales: call freeze() on its module")
        return self.fp8_data, self.fp8_scale

    def stored_values(self) -> Tensor:
        """For `FP8Tensor`."""
        return self.fp8_data

    def whole_floats(self) -> Tensor:
        if self.fp8_data.is_meta:
            return self.fp8_data.new_empty(self.fp8_layout.float_shape(self.fp8_data.shape), dtype=self.dtype)
        return self.fp8_masters.read(self.parts(), self.fp8_layout, self.dtype)

    def part_of(self, whole: Tensor) -> Tensor:
        return whole

    def dequantize(self) -> Tensor:
        return self.part_of(self.whole_floats())

    def rounded(self) -> Tensor:
        """The floats of its FP8, whatever was written. Unlike a master's, they lose no update in another cast."""
        return self.part_of(self.fp8_layout.dequantize(*self.parts(), self.dtype))

    def store(self, floats: Tensor, may_replace: bool = True) -> None:
        """Casts them into the same memory, so that captured graphs see them."""
        if self.fp8_data.is_meta:
            return
        old = self.whole_floats()
        if torch.equal(self.part_of(old), floats):
            return
        self._check_writable()
        if self.fp8_layout.bits == 4:
            raise RuntimeError(NO_FP4_CAST)
        check_scaled("the value", floats)
        may_replace &= self.numel() == old.numel()
        old = old.float() if old.dtype == torch.float64 else old
        new = old.clone()
        self.part_of(new).copy_(floats)
        overwrite(self.parts(), self.fp8_masters.cast(self.parts(), self.fp8_layout, old, new, may_replace))

    def _check_writable(self) -> None:
        if not self.writable:
            raise RuntimeError("a weight that FSDP has gathered cannot be changed: use load_state_dict")

    def share_memory_(self) -> Any:
        for part in self.parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.fp8_data.is_shared())

    def data_ptr(self) -> int:
        """accelerate tells tied weights by it. It is no address, since a kernel would read the values as floats."""
        return -self.fp8_data.data_ptr()

    def element_size(self) -> int:
        """Libraries count a model's memory by it."""
        return 1

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        """Compiled code's guards call it twice for each weight, at every call."""
        metadata = self.fp8_layout, self.dtype, self.window, self.fp8_masters, self.wants_gradient
        return ["fp8_data"] if self.fp8_scale is None else ["fp8_data", "fp8_scale"], metadata

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], metadata: tuple[Any, ...], shape: Any, strides: Any) -> Tensor:
        layout, dtype, window, masters, wants_gradient = metadata
        weight = wrap(inner["fp8_data"], inner.get("fp8_scale"), layout, dtype, window, masters=masters)
        weight.wants_gradient = wants_gradient
        return weight

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        described = self.fp8_layout, self.dtype, self.window
        return restore, (self.fp8_data, self.fp8_scale, *described, isinstance(self, nn.Parameter), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = restore(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))
        twin.fp8_masters = self.fp8_masters.copy()
        return twin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear:
            return _linear(*args, **kwargs)
        if func in NEED_MEMORY:
            return _read_only(func(args[0].clone(), *args[1:], **kwargs))
        if func in (Tensor.__dlpack__, Tensor.set_):
            raise RuntimeError(f"a frozen weight has no float memory for {func.__name__}: {ADVICE}")
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return _plainly(_assign_data, args, kwargs)
        result = _plainly(func, args, kwargs)
        if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            args[0].wants_gradient = args[0].requires_grad
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if WeightShard in types:
            return NotImplemented
        # In inference mode, composite ops arrive whole.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func in (aten.record_stream.default, aten.is_pinned.default):  # they are about its memory
            data, scale = args[0].parts()
            func(scale, *args[1:], **kwargs)
            return func(data, *args[1:], **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"a frozen weight cannot take {func}: call unfreeze() on its module first")
        if func.is_view or func.overloadpacket in UNMARKED_VIEWS:
            return _view(func, *args, **kwargs)
        if func is aten.copy_.default and _have_one_form(*args[:2]):
            return _copy(*args[:2])
        if func.namespace == "fusedfp8":
            return _multiply(func, args, kwargs)
        if func._schema.is_mutable or func.namespace == "c10d":
            return _write(func, args, kwargs)
        if func in (aten._to_copy.default, aten._pin_memory.default) and _is_a_move(args[0], kwargs):
            return _move(func, args[0], kwargs)
        args, kwargs = tree_map_only(TransparentWeight, lambda each: each.dequantize(), (args, kwargs))
        return func(*args, **kwargs)


class TransparentView(TransparentWeight):
    """A slice, transpose or reshape. Were it a float copy, a write to it would be lost."""

    window: Window

    def part_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(*self.window)

    def stored_values(self) -> Tensor:
        raise TypeError("data cannot be a view of a frozen weight: take the view of its entry in the state dict")


def wrap(
    data: Tensor,
    scale: Tensor | None,
    layout: Layout,
    dtype: torch.dtype,
    window: Window | None = None,
    writable: bool = True,
    masters: Masters | None = None,
) -> TransparentWeight:
    cls = TransparentWeight if window is None else TransparentView
    shape, strides, offset = window or (layout.float_shape(data.shape), None, None)
    weight: Any = wrapper(cls, shape, strides, offset, dtype, data.device)
    weight.fp8_data, weight.fp8_scale, weight.fp8_layout, weight.writable = data, scale, layout, writable
    weight.fp8_masters = masters or Masters()
    if window:
        weight.window = window
    return weight  # type: ignore[no-any-return]


def restore(*arguments: Any) -> Tensor:
    """Pickles name this function."""
    *described, is_parameter, requires_grad = arguments
    weight = wrap(*described)
    return nn.Parameter(weight, requires_grad) if is_parameter else weight


def values_for_forward(weight: TransparentWeight) -> Tensor:
    """Values that need a gradient are refused in the backward pass, so a wish for one must reach them."""
    if not weight.wants_gradient:
        return weight.fp8_data
    if weight.fp8_layout.bits == 8:
        return weight.fp8_data.detach().requires_grad_()
    if torch.is_grad_enabled():  # bytes cannot carry the wish
        raise RuntimeError(
            "an MXFP4 weight cannot train: call requires_grad_(False) on it, or unfreeze() on its module"
        )
    return weight.fp8_data


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if type(weight) is TransparentWeight and weight.fp8_layout.is_plain and weight.fp8_scale is not None:
        values, recipe = values_for_forward(weight), weight.fp8_layout.recipe
        return linear_of_parts(input, values, weight.fp8_scale, bias, recipe=recipe, name="input")
    return _plainly(nn.functional.linear, (input, weight, bias), {})


def _read_only(result: Any) -> Any:
    """A write to a NumPy array would be lost."""
    if hasattr(result, "setflags"):
        result.setflags(write=False)
    return result


def _plainly(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls it without `__torch_function__`. Were that left off by an interrupt, `data = floats` would be lost."""
    if not torch.compiler.is_dynamo_compiling():
        return torch._C._disabled_torch_function_impl(func, (), args, kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _multiply(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of our own ops. A GEMM takes the stored values where it can."""
    if op in library.GEMMS:
        call = schemas.gemm_call(*args)
        if any(isinstance(each, TransparentWeight) for each in call.targets):
            raise TypeError("out and accumulate_into cannot be frozen weights: call unfreeze() on their module first")
        if all(_fits(each.data, call.recipe) for each in call.weights):
            weights = [Weight(*cast(TransparentWeight, data).parts(), bias) for data, _, bias in call.weights]
            args = *schemas.gemm_arguments(call._replace(weights=weights)), *([call.targets] if call.targets else [])
    args, kwargs = tree_map_only(TransparentWeight, lambda each: each.rounded(), (args, kwargs))
    return op(*args, **kwargs)


def _fits(weight: Tensor, recipe: Recipe) -> bool:
    return type(weight) is TransparentWeight and weight.fp8_layout.is_plain and weight.fp8_layout.recipe == recipe


def _view(func: Any, weight: TransparentWeight, *args: Any, **kwargs: Any) -> Any:
    data, scale, layout, masters = weight.fp8_data, weight.fp8_scale, weight.fp8_layout, weight.fp8_masters
    is_one_expert = func is aten.select.int and type(weight) is TransparentWeight and data.ndim == 3 and args[0] == 0
    if is_one_expert and scale is not None:  # so that a read of it dequantizes no other
        data, scale, masters = data[args[1]], scale[args[1]], masters.of_matrix(args[1] % len(data))
    elif scale is not None:  # an assignment to the base's `data` must not reach it
        data, scale = data.detach(), scale.detach()
    whole = torch.empty(layout.float_shape(data.shape), dtype=weight.dtype, device="meta")

    def of(view: Tensor) -> TransparentWeight:
        if view.dtype != weight.dtype:
            raise RuntimeError(f"a frozen weight has no float memory to view as {view.dtype}: {ADVICE}")
        is_whole = view.shape == whole.shape and view.is_contiguous()
        window = None if is_whole else Window(tuple(view.shape), view.stride(), view.storage_offset())  # type: ignore[arg-type]
        return wrap(data, scale, layout, weight.dtype, window, weight.writable, masters)

    views = whole if is_one_expert and scale is not None else func(weight.part_of(whole), *args, **kwargs)
    # A view shares its base's version counter, which a tensor made in inference mode lacks.
    with torch.inference_mode(weight.is_inference()):
        return tree_map_only(Tensor, of, views)


def _is_a_move(weight: TransparentWeight, options: dict[str, Any]) -> bool:
    """A copy on the same device, or in another dtype, is a read."""
    if type(weight) is not TransparentWeight or options.get("dtype") not in (None, weight.dtype):
        return False
    return not options or options.get("device") not in (None, weight.device)


def _move(func: Any, weight: TransparentWeight, options: dict[str, Any]) -> TransparentWeight:
    options = {key: value for key, value in options.items() if key != "dtype"}
    data = func(weight.fp8_data, **options)
    return weight.like(data, None if weight.fp8_scale is None or data.is_meta else func(weight.fp8_scale, **options))


def _have_one_form(target: Tensor, source: Tensor) -> bool:
    if not (type(target) is TransparentWeight and type(source) is TransparentWeight and target.shape == source.shape):
        return False
    return target.fp8_layout == source.fp8_layout and not (target.is_meta or source.is_meta)


def _copy(target: TransparentWeight, source: TransparentWeight) -> TransparentWeight:
    """Bit for bit."""
    target._check_writable()
    overwrite(target.parts(), source.parts())
    target.fp8_masters.take_from(source.fp8_masters, target.shape[:-2].numel())
    return target


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op on float copies, and stores those that it writes. A collective does not declare which those are."""
    if any(isinstance(each, Tensor) and each.dtype == FP8 for each in tree_leaves((args, kwargs))):
        raise TypeError("FP8 values mean nothing without their scales: give both to load_state_dict")
    is_collective, schema = func.namespace == "c10d", func._schema.arguments
    given = dict(zip((each.name for each in schema), args)) | kwargs
    written = tree_leaves([given.get(each.name) for each in schema if each.is_write or is_collective])
    weights = {id(each): each for each in tree_leaves(given) if isinstance(each, TransparentWeight)}
    copies = {key: each.dequantize() for key, each in weights.items()}

    args, kwargs = tree_map_only(TransparentWeight, lambda each: copies[id(each)], (args, kwargs))
    result = func(*args, **kwargs)
    if is_collective:
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for weight in written:
        if isinstance(weight, TransparentWeight):
            weight.store(copies[id(weight)], is_collective or func.overloadpacket in OVERWRITES)
    originals = {id(copies[key]): each for key, each in weights.items()}
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)


def _assign_data(target: Tensor, new: Any) -> None:
    """`target.data = new`, by which peft merges, and other libraries move a parameter or change its dtype."""
    if not isinstance(target, TransparentWeight):
        target.data = new.dequantize()
        return
    if type(target) is not TransparentWeight or new.shape != target.shape or new.dtype not in DTYPES:
        raise RuntimeError(
            f"a frozen weight takes only floats of its shape, {list(target.shape)}, not {new.dtype} "
            f"{list(new.shape)}: call unfreeze() on its module first"
        )
    if type(new) is not TransparentWeight or new.fp8_layout != target.fp8_layout:
        floats = new.dequantize() if isinstance(new, TransparentWeight) else new.detach()
        # As with floats, whoever kept the old `data` keeps the old values.
        data, scale = (each.to(floats.device, copy=True) for each in target.parts())
        data = target.fp8_layout.for_kernels(data)
        kept = wrap(data, scale, target.fp8_layout, target.dtype, None, target.writable, target.fp8_masters.copy())
        kept.store(floats)
        new = kept.like(data, scale, floats.dtype)
    target.data, linked = new, target.fp8_scale
    vars(target).update(fp8_data=new.fp8_data, fp8_scale=new.fp8_scale, fp8_masters=new.fp8_masters)
    if linked is not None and new.fp8_scale is not None:  # it stays one object with the module's
        linked.data = new.fp8_scale
        target.fp8_scale = linked
