"""A weight whose rows are padded is in the state dict as a contiguous copy, since safetensors takes no other."""

import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READ_NO_VALUES = {"shape", "dtype", "device", "layout", "ndim", "nbytes", "is_cuda", "is_meta", "requires_grad", "data"}
READ_NO_VALUES |= {"size", "dim", "numel", "stride", "element_size", "is_contiguous", "detach", "view", "narrow"}
# Or one thread's refresh could undo another's write to a different slice.
_LOCK = threading.RLock()


class MirroredCopy(Tensor):
    """A view of `whole`, which is a copy of `weight`. Ops keep those two equal, so it behaves as an alias."""

    plain: Tensor  # the same view, on which ops run
    whole: Tensor
    weight: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        args, kwargs = tree_map_only(cls, lambda each: each.plain, (args, kwargs or {}))
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        # Neither kind of op reliably counts its writes.
        is_collective = str(getattr(func, "__module__", "")).startswith("torch.distributed")
        may_write = is_collective or (name.startswith("_foreach_") and name.endswith("_"))
        with _LOCK:
            for each in () if name in READ_NO_VALUES else given:
                each.whole.copy_(each.weight)
            versions = [each.plain._version for each in given]
            result = func(*args, **kwargs)
            if is_collective and hasattr(result, "wait"):
                result.wait()
            for each, version in zip(given, versions):
                if may_write or each.plain._version != version:
                    with torch.inference_mode(each.weight.is_inference()):
                        each.weight.copy_(each.whole)

        def mirror_if_view(tensor: Tensor) -> Tensor:
            bases = [each for each in given if torch._C._is_alias_of(tensor, each.whole)]  # type: ignore[attr-defined]
            if same := [each for each in given if each.plain is tensor]:
                return same[0]
            return _mirror(tensor, bases[0].whole, bases[0].weight) if bases else tensor

        return tree_map_only(Tensor, mirror_if_view, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __copy__(self) -> Tensor:
        return self.detach()

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Parameter(copy)` marks a new view so. That becomes a plain parameter, as a module needs no mirror."""
        if name != "_is_param":
            return super().__setattr__(name, value)
        values, requires_grad = without_mirror(self), self.requires_grad
        vars(self).clear()
        self.__class__ = torch.nn.Parameter  # type: ignore[assignment]
        self.data, self.requires_grad = values, requires_grad


@torch.inference_mode(False)
def _mirror(view: Tensor, whole: Tensor, weight: Tensor) -> MirroredCopy:
    # The view itself may be an inference tensor, which counts no writes.
    plain = whole.new_empty(0, dtype=view.dtype).set_(
        whole.untyped_storage(), view.storage_offset(), view.shape, view.stride()
    )
    mirror = plain.as_subclass(MirroredCopy)
    mirror.plain, mirror.whole, mirror.weight = plain, whole, weight
    return mirror


@torch.inference_mode(False)
def mirrored_copy(weight: Tensor) -> MirroredCopy:
    whole = weight.clone(memory_format=torch.contiguous_format)
    return _mirror(whole, whole, weight)


def without_mirror(tensor: Any) -> Any:
    """The weight itself for a copy of all of it, and a plain copy of any other view."""
    if not isinstance(tensor, MirroredCopy):
        return tensor
    is_whole = tensor.dtype == tensor.whole.dtype and tensor.plain.is_set_to(tensor.whole)
    return tensor.weight.detach() if is_whole else tensor.clone()


# Another process gets a tensor's memory, and not its pickle.
ForkingPickler.register(MirroredCopy, lambda tensor: reduce_tensor(without_mirror(tensor)))
