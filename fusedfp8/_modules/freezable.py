"""What every module with FP8 weights shares: freezing, and keeping frozen weights intact."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeGuard

import torch
from torch import nn

from .._calls.checks import MAX_EXPERTS, MAX_WIDTH
from .._formats.recipe import DEFAULT, Recipe
from .._frozen.forms import frozen_shard, guarded, is_sharded, local, raw_form, transparent_part, with_parts
from .._frozen.layout import SCALE_SUFFIX, VALUE_DTYPES, Layout, Parts
from .._frozen.masters import cast_again
from .._frozen.reload import Reload
from .._frozen.transparent import DTYPES, TransparentWeight, values_for_forward, wrap

USE_TRANSPARENT = "freeze() it with transparent=True, which is the default"
# `_integrations` prepares other libraries only once one of our layers exists.
ON_NEW_LAYER: list[Callable[[], None]] = []


def announce_layer() -> None:
    for prepare in ON_NEW_LAYER:
        prepare()


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive int, not {size!r}")
    check_limits(**sizes)


def check_limits(**sizes: int) -> None:
    for name, size in sizes.items():
        if size > (limit := MAX_EXPERTS if name == "experts" else MAX_WIDTH):
            raise ValueError(f"{name} may be at most {limit}, not {size}")


def check_flags(**flags: bool) -> None:
    for name, flag in flags.items():
        if flag not in (True, False):
            raise TypeError(f"{name} must be True or False, not {flag!r}")


class Freezable(nn.Module):
    """A module whose `_weight_names` are float parameters until `freeze`, and FP8 ones with scales after it.

    A frozen parameter is a `TransparentWeight`, or else raw: the FP8 values themselves, with their scales in a buffer.

    A transparent weight brings its own scales, so code that copies or averages a model's parameters and then its
    buffers must not meet them again. Their buffer is therefore None, and an attribute of its name stands in for it.
    """

    _weight_names: ClassVar[tuple[str, ...]]
    recipe: Recipe = DEFAULT
    _transparent = False
    _float_dtype: torch.dtype | None = None  # that the frozen weights stand for
    # The keys that must be loaded before the module runs, each with the values or scales that wait for it.
    # Not `{}`: compiled code would check at every call that all layers share it, and copy the class's dict for each.
    _unpaired: Mapping[str, torch.Tensor | None] | None = None
    _former_scales: Mapping[str, torch.Tensor] = {}  # of weights that were unfrozen, and so lie on their grid

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        announce_layer()  # not in `__init__`, which unpickling skips
        return super().__new__(cls)

    @property
    def frozen(self) -> bool:
        return any(self._is_frozen(name) for name in self._weight_names)

    @property
    def weight_grad_into(self) -> Any:
        """Modules that honour it override this. On the others it must not pass for an ordinary attribute."""
        return None

    @weight_grad_into.setter
    def weight_grad_into(self, buffer: Any) -> None:
        if buffer is not None:
            raise TypeError(f"weight_grad_into is for FusedFP8Linear and FusedFP8MLP, not for {type(self).__name__}")

    def freeze(self, transparent: bool = True) -> Self:
        """Cast the weights once and keep only FP8. They stop training, and stop being shared with other modules.

        On a frozen module, it releases the floats that writes have left on the host.

        Args:
            transparent: make each weight look like the float one to other code. Otherwise it is the FP8 values,
                without their scales.
        """
        check_flags(transparent=transparent)
        floats = {name: getattr(self, name) for name in self._weight_names if not self._is_frozen(name)}
        for name, weight in floats.items():
            if not isinstance(weight, nn.Parameter):
                raise TypeError(f"{name} must be a plain Parameter: remove its pruning or parametrization first")
        with torch.inference_mode(False):  # or the weights could be reloaded only in inference mode
            if floats:
                dtype = next(iter(floats.values())).dtype
                parts = {
                    name: cast_again(each, self._layout(name), self._last_scale(name)) for name, each in floats.items()
                }
                self._keep(parts, dtype)
            self._set_transparent(transparent)
        self._release_masters(self._weight_names)
        return self

    def unfreeze(self) -> Self:
        """Go back to float weights that train. They keep FP8's rounding, and stop being shared with other modules."""
        names = [name for name in self._weight_names if self._is_frozen(name)]
        if any(is_sharded(self._parameters.get(name)) for name in names):
            raise TypeError("the weights are sharded: call unfreeze() before sharding the model")
        with torch.inference_mode(False), torch.no_grad():
            floats = {name: nn.Parameter(self._dequantized(name)) for name in names}
        grids = {name: self._weight_parts(name)[1] for name in names}
        grids = {
            **self._former_scales,
            **{name: each.cpu() for name, each in grids.items() if each is not None and not each.is_meta},
        }
        self._set_at_once(floats, dict.fromkeys(self._weight_names), _transparent=False, _former_scales=grids)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._link_scales()
        self._pad_rows()

    def _state_in_words(self) -> str:
        words = [f"frozen={self.frozen}"]
        if self._transparent:
            words.append("transparent=True")
        if self.recipe != DEFAULT:
            words.append(f"recipe={self.recipe}")
        return ", ".join(words)

    @property
    def _input_width(self) -> int:
        return self._weight_parts(self._weight_names[0])[0].shape[-1]

    def _layout(self, name: str) -> Layout:
        return Layout(self.recipe)

    def _adopted(self) -> None:
        """Stands in for the constructor just before another library's module takes this class."""

    def _is_frozen(self, name: str) -> bool:
        """Floats may have taken a transparent weight's place. They then count, and its scales do not."""
        if name + SCALE_SUFFIX not in self._buffers:
            return False
        weight = self._parameters.get(name)
        if not self._transparent or weight is None:
            return True
        return weight.dtype in VALUE_DTYPES or transparent_part(weight) is not None

    def _dtype_of_floats(self) -> torch.dtype:
        """A module that an older version pickled has no note of it, so its other parameters tell."""
        transparent = [each.dtype for each in self._transparent_weights().values()]
        dtypes = *transparent, self._float_dtype, *(each.dtype for each in self.parameters())
        return next((each for each in dtypes if each in DTYPES), torch.bfloat16)

    def _dequantized(self, name: str) -> torch.Tensor:
        data, scale = self._weight_parts(name)
        return data if scale is None else self._layout(name).dequantize(data, scale, self._dtype_of_floats())

    def _set_at_once(self, weights: dict[str, Any], scales: dict[str, Any], **attributes: Any) -> None:
        """In one step, so that an interrupt cannot part values from their scales. A scale of None is removed."""
        buffers = self._buffers | {name + SCALE_SUFFIX: scale for name, scale in scales.items()}
        for name in (name for name, scale in scales.items() if scale is None):
            del buffers[name + SCALE_SUFFIX]
        kept = {key: each for key, each in vars(self).items() if key not in [name + SCALE_SUFFIX for name in scales]}
        self.__dict__ = kept | attributes | {"_parameters": self._parameters | weights, "_buffers": buffers}

    def _keep(self, parts: dict[str, Parts], dtype: torch.dtype) -> None:
        """As raw weights that stand for floats of this dtype."""
        weights, scales = {}, {}
        for name, pair in parts.items():
            data, scales[name] = map(self._layout(name).for_kernels, pair)
            weights[name] = nn.Parameter(data, requires_grad=False)
        self._set_at_once(weights, scales, _float_dtype=dtype)

    def _pad_rows(self, are_new: bool = False) -> None:
        """A copy or a move makes values contiguous. The tensors stay the same objects, and so stay tied.

        Values that `are_new` also lose padding that they should not have. Others keep it, as a graph may read them.
        """
        for name in self._weight_names:
            weight, layout = self._parameters.get(name), self._layout(name)
            values = weight.fp8_data if isinstance(weight, TransparentWeight) else weight
            if _are_raw(values) and (layout.lacks_padded_rows(values) or (are_new and layout.has_padded_rows(values))):
                with torch.inference_mode(values.is_inference()):
                    values.data = layout.for_kernels(values.data)

    def _set_transparent(self, transparent: bool) -> None:
        """For a frozen module. No values are copied."""
        self._link_scales()
        dtype = self._dtype_of_floats()
        weights: dict[str, torch.Tensor] = {}
        scales = {name: self._scale(name) for name in self._weight_names}
        for name, scale in scales.items():
            weight = getattr(self, name)
            if transparent and weight.dtype in VALUE_DTYPES:
                if is_sharded(weight):
                    raise TypeError(f"{name} is raw and sharded: before sharding it, {USE_TRANSPARENT}")
                weights[name] = nn.Parameter(wrap(weight.detach(), scale, self._layout(name), dtype), False)
            elif not transparent and transparent_part(weight) is not None:
                weights[name], scales[name] = raw_form(weight)
        self._set_at_once(weights, scales, _transparent=transparent, _float_dtype=dtype)
        self._link_scales()

    def _share_frozen_weights(self, owner: "Freezable") -> None:
        weights = {name: owner._parameters[name] for name in self._weight_names}
        scales = {name: owner._scale(name) for name in self._weight_names}
        self._set_at_once(weights, scales, _transparent=owner._transparent, _float_dtype=owner._float_dtype)
        self._link_scales()

    def _release_masters(self, names: Iterable[str]) -> None:
        for name in names:
            if isinstance(weight := local(self._parameters.get(name)), TransparentWeight):
                weight.fp8_masters.clear()

    def _scale(self, name: str) -> torch.Tensor:
        """Of a frozen weight. Some libraries load a buffer by writing to `_buffers`, so that comes first."""
        scale = self._buffers[name + SCALE_SUFFIX]
        return getattr(self, name + SCALE_SUFFIX) if scale is None else scale

    def _last_scale(self, name: str) -> torch.Tensor | None:
        """Of a float weight that was frozen before."""
        return self._scale(name) if name + SCALE_SUFFIX in self._buffers else self._former_scales.get(name)

    def _parameter(self, name: str) -> Any:
        """`getattr` finds one only after a failed lookup, which takes a twentieth of a small call's host time."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _weight_parts(self, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """What a forward pass multiplies by: floats and None, or stored values and their scales."""
        if self._unpaired:
            raise RuntimeError(
                f"{type(self).__name__} was given values without their scales, or scales without their values: "
                f"load {', '.join(self._unpaired)} before running it"
            )
        weight: Any = self._parameters[name] if name in self._parameters else getattr(self, name)  # as `_parameter`
        if type(weight) is TransparentWeight:
            scale = weight.fp8_scale
            return values_for_forward(weight), self._scale(name).to(weight.device) if scale is None else scale
        if name + SCALE_SUFFIX not in self._buffers:
            return weight, None
        if weight.dtype in VALUE_DTYPES:
            return weight, self._scale(name)
        if self._transparent:
            return self._layout(name).padded(weight), None
        raise TypeError(f"other code has turned the raw frozen {name} into {weight.dtype}: {USE_TRANSPARENT}")

    def _transparent_weights(self) -> dict[str, Any]:
        weights = {name: self._parameters.get(name) for name in self._weight_names}
        return {name: each for name, each in weights.items() if transparent_part(each) is not None}

    def _link_scales(self) -> None:
        """Makes each transparent weight's scales and its attribute one tensor, as other code may move them apart."""
        for name, weight in self._transparent_weights().items():
            part, key = local(weight), name + SCALE_SUFFIX
            if part.fp8_scale is None:  # accelerate has rebuilt it, and knows no recipe
                part.fp8_layout = self._layout(name)._replace(padding=part.fp8_layout.padding)
            if part.fp8_scale is None or part.is_meta:
                scale = self._scale(name)
                part.fp8_scale = scale if part.is_meta or scale.is_meta else scale.to(part.device)
            vars(self)[key] = part.fp8_scale
            self._buffers[key] = None

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        """An assignment to a buffer comes here."""
        super().register_buffer(name, tensor, persistent)
        if (part := transparent_part(self._parameters.get(name.removesuffix(SCALE_SUFFIX)))) is not None:
            part.fp8_scale = tensor
            self._link_scales()

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Checkpointers ask each module for its own, and expect every key of its state dict among them."""
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        for name in () if recurse else self._transparent_weights():
            if self._buffers[name + SCALE_SUFFIX] is None:
                yield f"{prefix}.{name}{SCALE_SUFFIX}".lstrip("."), self._scale(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Tensor parallelism hands back a weight as sharded floats. It stays frozen."""
        weight: Any = self._parameters.get(name)
        is_cut = type(weight) is TransparentWeight and is_sharded(param) and type(local(param)) is torch.Tensor
        if is_cut and param is not None and param.dtype == weight.dtype and not param.requires_grad:
            param = frozen_shard(weight, param) if weight.fp8_layout.is_plain else param
        super().register_parameter(name, param)
        if is_cut:
            self._link_scales()

    def _run_on_raw(self, action: Callable[[], object], dtype: torch.dtype | None = None) -> None:
        """Lets `nn.Module`'s own code load and move the stored bytes. `dtype` is the floats' afterwards.

        It is no context manager, because an interrupted one would finish at any later time, when it is collected.
        """
        if self._transparent and any(_are_raw(self._parameters.get(name)) for name in self._weight_names):
            self._set_transparent(True)  # an interrupt has left it raw
        self._link_scales()
        weights = self._transparent_weights()
        try:
            for name, weight in weights.items():
                self._parameters[name], self._buffers[name + SCALE_SUFFIX] = raw_form(weight)  # type: ignore[assignment]
            action()
        finally:
            for name, weight in weights.items():
                data, scale = self._parameters[name], self._buffers[name + SCALE_SUFFIX]
                if data is weight:  # interrupted before its turn
                    continue
                self._parameters[name] = with_parts(weight, data, scale, dtype or weight.dtype)  # type: ignore[assignment, arg-type]
                self._buffers[name + SCALE_SUFFIX] = local(scale)
            self._link_scales()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to(dtype)` would convert FP8 values and round their scales. They follow only a change of device."""
        names = [name for name in self._weight_names if self._is_frozen(name)]
        if not names:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        self._link_scales()
        dtype = fn(local(self._scale(names[0])).new_empty(0, dtype=self._dtype_of_floats())).dtype
        # Refusing one here would leave the model half converted.
        dtype = dtype if dtype in DTYPES else self._dtype_of_floats()

        def apply(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is self._parameters.get(name) or tensor is self._scale(name) for name in names):
                return fn(tensor)
            probe = fn(local(tensor).new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        with torch.inference_mode(False):
            self._run_on_raw(functools.partial(super()._apply, apply, recurse), dtype)
        self._pad_rows()
        self._float_dtype = dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._weight_names:
            key = prefix + name
            if not self._is_frozen(name):
                destination.pop(key + SCALE_SUFFIX, None)
            elif keep_vars or key not in destination:
                destination[key + SCALE_SUFFIX] = self._scale(name)
            else:
                values, scale = self._stored_parts(name)
                destination[key], destination[key + SCALE_SUFFIX] = guarded(values), scale.detach()

    def _stored_parts(self, name: str) -> Parts:
        """A frozen weight's values and scales, whichever form it has."""
        self._link_scales()
        weight, scale = getattr(self, name), self._scale(name)
        if transparent_part(weight) is not None:
            weight, scale = raw_form(weight)
        return weight.detach(), scale

    def _pieces_in(self, keys: list[str]) -> dict[str, tuple[str, Any]]:
        """Of these keys below the module, those that name a part of a weight: that weight's name, and the `Piece`."""
        return {}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """A plain copy between FP8 and floats would drop the scales. A module that refuses is left unchanged."""
        try:
            reload = Reload(self, state_dict, prefix)
        except (TypeError, ValueError) as error:
            errors.append(str(error))
            return
        lacking: list[str] = []
        # Should the copy be interrupted, these weights count as half loaded.
        self._unpaired = {**reload.unpaired, **dict.fromkeys(reload.whole_weights)}
        arguments = reload.entries, prefix, metadata, strict, lacking, unexpected, errors
        self._run_on_raw(functools.partial(super()._load_from_state_dict, *arguments))
        reload.write_pieces()
        if metadata.get("assign_to_params_buffers") and reload.whole_weights:
            self._pad_rows(are_new=True)
        self._release_masters(reload.whole_weights)
        if reload.unpaired:
            self._unpaired = reload.unpaired
        else:
            del self._unpaired  # compiled code counts on its absence
        missing.extend(key for key in lacking if key not in reload.taken)


def _are_raw(values: Any) -> TypeGuard[torch.Tensor]:
    return type(values) in (torch.Tensor, nn.Parameter) and values.dtype in VALUE_DTYPES
