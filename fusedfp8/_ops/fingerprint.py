"""A digest of what a Python function computes: its code, and every value that it reads from outside.

File names, line numbers, addresses and the names of the user's modules are left out, so that the same definition has
the same digest in another process, and on another machine.
"""

import builtins
import dis
import hashlib
import re
import sys
import uuid
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

# Their functions and classes are known by name, so that an upgrade changes no digest.
LIBRARIES = {"torch", "numpy", "fusedfp8", *sys.stdlib_module_names}
MAX_VALUES = 10_000
MAX_TENSOR_ELEMENTS = 2**20

# Python versions spell straight-line code differently only in these.
BOOKKEEPING = {"RESUME", "NOP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "MAKE_CELL"}
SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "KW_NAMES": "LOAD_CONST", "LOAD_SMALL_INT": "LOAD_CONST", "CALL_KW": "CALL"}


class Fingerprint(NamedTuple):
    digest: str
    mutable: tuple[object, ...]  # what the function reads that may change later
    may_change: bool  # it reads such an object, or a module or a function of the user's

    def stays_equal_to(self, other: "Fingerprint") -> bool:
        return self.digest == other.digest and list(map(id, self.mutable)) == list(map(id, other.mutable))


def fingerprint(function: Any, declaration: str) -> Fingerprint:
    reader = _Reader()
    try:
        text = reader.describe(function)
    except Exception:  # `__reduce_ex__` may raise anything
        text = uuid.uuid4().hex  # what cannot be read must never be taken for something else
    may_change = bool(reader.mutable) or len(reader.seen) > 1 or reader.reads_a_module
    return Fingerprint(
        hashlib.sha256((declaration + text).encode()).hexdigest()[:12], tuple(reader.mutable), may_change
    )


def with_present_values(function: Any) -> Any:
    """The same function, for which no global and no variable of its closure can be assigned again."""
    if not isinstance(function, FunctionType):
        return function
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(CellType(cell.cell_contents))
        except ValueError:  # it is assigned further down
            cells.append(cell)
    known = function.__globals__
    wanted = *_global_names(function.__code__), "__name__", "__builtins__"  # an import under it needs the last
    names = {name: known[name] for name in wanted if name in known}
    twin = FunctionType(function.__code__, names, function.__name__, function.__defaults__, tuple(cells))
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


def _is_from_a_library(value: Any) -> bool:
    module = value.__module__ or ""
    return module.partition(".")[0] in LIBRARIES and getattr(sys.modules.get(module), value.__name__, None) is value


class _Reader:
    def __init__(self) -> None:
        self.mutable: list[object] = []
        self.reads_a_module = False
        self.seen: dict[int, tuple[int, object]] = {}  # holding a value keeps its id from being used again

    def describe(self, value: Any) -> str:
        if value is None or value is ... or isinstance(value, (int, float, complex, str, bytes)):
            return repr(value)
        if isinstance(value, (torch.dtype, torch.device, torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            return str(value)
        if isinstance(value, ModuleType):
            self.reads_a_module |= value.__name__.partition(".")[0] not in LIBRARIES
            return value.__name__
        if isinstance(value, (BuiltinFunctionType, MethodDescriptorType)):
            owner = getattr(value, "__self__", None)
            return f"{self.describe(owner)}.{value.__name__}"
        if isinstance(value, (FunctionType, type)) and _is_from_a_library(value):
            return f"{value.__module__}.{value.__name__}"
        if isinstance(value, tuple):
            return f"({','.join(map(self.describe, value))})"
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, CodeType):
            return self._code(value)
        if id(value) in self.seen:
            return f"#{self.seen[id(value)][0]}"
        if len(self.seen) == MAX_VALUES:
            raise OverflowError("too many values")
        self.seen[id(value)] = len(self.seen), value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        known = len(self.mutable)
        state = self._state(value)
        self.mutable[known:] = [value]  # it stands for its parts, some of which were made just to be read
        return state

    def _state(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            if value.numel() > MAX_TENSOR_ELEMENTS:
                raise OverflowError("too many elements")
            return f"{value.dtype}{value.tolist()}"
        if isinstance(value, (set, frozenset)):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, (list, dict)):
            return self.describe((type(value), *(value.items() if isinstance(value, dict) else value)))
        recipe = value.__reduce_ex__(4)
        if isinstance(recipe, str):  # a global's name
            return recipe
        return self.describe((*recipe[:3], *(tuple(items or ()) for items in recipe[3:5])))

    def _class(self, cls: type) -> str:
        members = {name: getattr(member, "__func__", member) for name, member in vars(cls).items()}
        members = {name: member.fget if isinstance(member, property) else member for name, member in members.items()}
        own = [(name, member) for name, member in members.items() if name[0] != "_" or type(member) is FunctionType]
        return cls.__name__ + self.describe((cls.__bases__, *own))

    def _function(self, function: FunctionType) -> str:
        code, outside = function.__code__, []
        for cell in function.__closure__ or ():
            try:
                outside.append(cell.cell_contents)
            except ValueError:  # it is assigned further down
                self.mutable.append(cell)
        for name in _global_names(code):
            if name in function.__globals__:
                outside.append((name, function.__globals__[name]))
            elif name not in vars(builtins):
                self.mutable.append(function.__globals__)
        defaults = function.__defaults__, *(function.__kwdefaults__ or {}).items()
        return self.describe((code, defaults, *outside))

    def _code(self, code: CodeType) -> str:
        words = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        for instruction in dis.get_instructions(code):
            name, argument = instruction.opname, instruction.argval
            if instruction.is_jump_target:
                words.append("label")
            if name in BOOKKEEPING:
                continue
            if "_FAST" in name:  # one instruction may move two locals
                variables = argument if isinstance(argument, tuple) else (argument,)
                words += [f"{verb} {each}" for verb, each in zip(re.findall(r"([A-Z]+)_FAST", name), variables)]
            elif name == "BINARY_OP":
                words.append(instruction.argrepr)
            else:
                if instruction.opcode in dis.hasconst:
                    argument = code.co_consts[instruction.arg or 0]
                words.append(f"{SYNONYMS.get(name, name)} {self.describe(argument)}")
        return ";".join(words)


def _global_names(code: CodeType) -> list[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_global_names(constant))
    return sorted(names)
