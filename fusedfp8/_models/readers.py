"""Finds the layers whose weights a model reads for itself, as T5 reads a dtype and Mamba a matrix.

It would misread a raw frozen one.
"""

import dis
import functools
import inspect
import itertools
from types import CodeType

from torch import nn

from .._modules.adapters import BASE_LAYER
from .._modules.layout import SCALE_SUFFIX

LOADS = ("LOAD_ATTR", "LOAD_METHOD")
TRUE_OF_RAW = ("device", "is_cuda", "is_meta", "ndim", "requires_grad", "shape", "size")


def layers_whose_weight_is_read(model: nn.Module) -> set[nn.Module]:
    found = set()
    for module in model.modules():
        if endings := _endings_of_read_layers(type(module)):  # type: ignore[arg-type]
            inside = module.named_modules(remove_duplicate=False)
            found |= {layer for name, layer in inside if f".{name}".endswith(endings)}
        if isinstance(base := module._modules.get(BASE_LAYER), nn.Module):
            found.add(base)
    return found


@functools.cache
def _endings_of_read_layers(cls: type) -> tuple[str, ...]:
    """`.a.b` for each `anything.a.b.weight` in `forward`, or in a method that it names."""
    endings, methods = [], ["forward"]
    for method in methods:
        for code in _code_of(cls, method):
            if "weight" + SCALE_SUFFIX in code.co_names:  # it knows what it is reading
                continue
            methods += [name for name in code.co_names if name not in methods]
            for chain in _attribute_chains(code):
                ending, is_read, then = f"{chain}.".partition(".weight.")
                if ending and is_read and then.partition(".")[0] not in TRUE_OF_RAW:
                    endings.append(ending)
    return tuple(endings)


def _code_of(cls: type, method: str) -> list[CodeType]:
    """Of every class that defines it, since one may call another's; and of the functions nested in those."""
    members = [vars(each).get(method) for each in cls.__mro__ if each not in nn.Module.__mro__]
    functions = [inspect.unwrap(each.fget if isinstance(each, property) else each) for each in members if each]  # type: ignore[arg-type]
    codes = [each.__code__ for each in functions if inspect.isfunction(each)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return codes


def _attribute_chains(code: CodeType) -> list[str]:
    """Such as `.a.b`, for each run of attribute lookups."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    runs = itertools.groupby(steps, key=lambda step: step.opname in LOADS)
    return ["".join(f".{step.argval}" for step in run) for is_lookup, run in runs if is_lookup]
