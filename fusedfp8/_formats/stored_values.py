"""`StoredValues`: a frozen weight's FP8 in a state dict, which must never be mixed up with floats."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .blocks import FP8

# PyTorch has no arithmetic on FP8, so only these can take it for floats, or floats for it.
COPIES = {"copy_", "_foreach_copy_", "module_load", "__setitem__"}
FILLS = {"fill_", "index_fill_", "masked_fill_", "__setitem__"}
PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm"}  # under autocast
# After these, the values still lack their scales, whatever their dtype.
CONVERSIONS = {"to", "type", "float", "half", "bfloat16", "double", "type_as"}
CONVERSIONS |= {"cpu", "cuda", "clone", "contiguous", "detach"}
# By these, or by writing to their views, the caller scales its own float copy.
SCALINGS = {"mul_", "__imul__", "div_", "__itruediv__", "ldexp_", "copy_", "__setitem__"}
SCALINGS |= {"view", "reshape", "unflatten", "narrow", "chunk", "split", "__getitem__"}
SMALLEST_AMAX = 128  # a cast takes each block's largest value to 224 or more


class StoredValues(Tensor):
    """An ordinary alias of the weight's memory, which refuses a copy to or from floats. It is saved as a plain one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            _check_write(name, args, kwargs)
            if name in PRODUCTS and any(type(each) is cls and each.dtype == FP8 for each in args):
                _refuse_as_floats()
            result = func(*args, **kwargs)
            if name in SCALINGS and isinstance(args[0], cls) and args[0].dtype != FP8:
                args[0].__class__ = Tensor  # type: ignore[assignment]
            if func == Tensor._base.__get__:  # type: ignore[union-attr]
                return result

            def guarded(each: Tensor) -> Tensor:
                is_unscaled = each.dtype == FP8 or (name in CONVERSIONS and isinstance(args[0], cls))
                return stored_values(each) if is_unscaled and type(each) is Tensor else each

            return tree_map_only(Tensor, guarded, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unguarded(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Parameter(values)` marks a new alias so. One that trains may be a float layer's, and stays guarded."""
        if name == "_is_param" and self.dtype != FP8:
            _refuse_as_floats()
        if name == "_is_param" and not self.requires_grad:
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)


def stored_values(values: Tensor) -> Tensor:
    return Tensor._make_subclass(StoredValues, values)


def unguarded(tensor: Any) -> Any:
    return Tensor._make_subclass(Tensor, tensor) if type(tensor) is StoredValues else tensor


def are_unscaled(floats: Tensor) -> bool:
    """Whether they are FP8 values that other code has converted, as loaders do. No trained weight looks like that."""
    if type(floats) is StoredValues:
        return True
    if floats.is_meta or not floats.numel():
        return False
    first_row = floats[(0,) * (floats.ndim - 1)]  # it settles nearly every case
    is_exact = all(torch.equal(each.to(FP8).to(each.dtype), each) for each in (first_row, floats))
    return is_exact and bool(floats.abs().max() >= SMALLEST_AMAX)


def check_scaled(name: str, floats: Tensor) -> None:
    """A distributed checkpoint, for one, is copied into the state dict's tensors whatever their dtype."""
    if are_unscaled(floats if type(floats) is StoredValues else floats.detach()):
        raise ValueError(
            f"{name} holds a frozen weight's FP8 values as floats, without their scales: call freeze() on the module, "
            "and give load_state_dict both"
        )


def _check_write(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if "out" in kwargs:
        pairs = [(kwargs["out"], source) for source in tree_leaves(args) if isinstance(source, Tensor)]
    elif name == "_foreach_copy_":
        pairs = list(zip(args[0], args[1]))
    elif name in COPIES | FILLS:
        position = 1 if name in COPIES - FILLS else -1
        pairs = [(args[0], [*args, *kwargs.values()][position])]
    else:
        return
    for target, source in pairs:
        is_fp8 = getattr(source, "dtype", None) == FP8
        if type(target) is StoredValues and target.dtype == FP8:
            if not is_fp8 and (isinstance(source, Tensor) or source != 0):
                raise TypeError(
                    "this tensor of a state dict holds a frozen weight's FP8 values, so floats would get the old "
                    "scales: give them to load_state_dict, or write them to the parameter itself"
                )
        elif type(source) is StoredValues and _holds_floats(target) and (is_fp8 or name != "__setitem__"):
            _refuse_as_floats()


def _holds_floats(target: object) -> bool:
    return isinstance(target, Tensor) and target.is_floating_point() and target.dtype != FP8


def _refuse_as_floats() -> NoReturn:
    raise TypeError(
        "a frozen weight's FP8 values mean nothing without their scales: freeze() the module that they are loaded "
        "into, or unfreeze() the one that they come from"
    )


# Another process gets a tensor's memory, and not its pickle.
ForkingPickler.register(StoredValues, lambda tensor: reduce_tensor(unguarded(tensor)))
