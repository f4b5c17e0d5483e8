"""What a program can rely on: names, signatures, torch ops' schemas and the command's flags, as plain data."""

import argparse
import contextlib
import dataclasses
import inspect
import typing
from unittest import mock

import torch
from torch import nn

import fusedfp8
from fusedfp8._cli.main import main


def record():
    return {"signatures": signatures(), "attributes": attributes(), "schemas": schemas(), "flags": flags()}


def signature(function):
    """Each parameter as `name KIND` or `name KIND default`."""
    if hasattr(function, "meaning"):  # an op, which is called with its operands alone
        parameters = list(inspect.signature(function.meaning).parameters.values())[1 + function.gated :]
    else:
        parameters = inspect.signature(function).parameters.values()
    return [
        f"{each.name} {each.kind.name}" + ("" if each.default is each.empty else f" {each.default!r}")
        for each in parameters
    ]


def public_names(value, base=object):
    return sorted(name for name in set(dir(value)) - set(dir(base)) if not name.startswith("_"))


def signatures():
    found = {}
    for name in fusedfp8.__all__:
        value = getattr(fusedfp8, name)
        if inspect.ismodule(value):
            found |= {f"{name}.{each}": getattr(value, each) for each in value.__all__}
        elif inspect.isfunction(value):
            found[name] = value
        elif inspect.isclass(value) and not issubclass(value, Exception):
            found[name] = value
            members = {each: getattr(value, each) for each in public_names(value)}
            found |= {f"{name}.{each}": member for each, member in members.items() if is_ours(member)}
    found["Op.as_prologue"] = fusedfp8.epilogues.silu.as_prologue
    return {name: signature(value) for name, value in found.items()}


def is_ours(member):
    return inspect.isroutine(member) and getattr(member, "__module__", "").startswith("fusedfp8")


def attributes():
    layers = fusedfp8.FusedFP8Linear(8, 8), fusedfp8.FusedFP8MLP(8, 8), fusedfp8.FusedFP8Experts(2, 8, 8)
    found = {type(layer).__name__: public_names(layer.freeze(), nn.Module()) for layer in layers}
    precompiled = typing.get_type_hints(fusedfp8.precompile)["return"]
    classes = (fusedfp8.CompileError, *map(type, layers))
    return found | {
        "fusedfp8": [*fusedfp8.__all__, "__version__"],
        "FP8Tensor": public_names(fusedfp8.quantize(torch.ones(1, 8))),
        "Recipe": [field.name for field in dataclasses.fields(fusedfp8.Recipe)],
        "convert's result": public_names(fusedfp8.convert(nn.Sequential())),
        "precompile's result": public_names(precompiled),
        "base classes": [
            f"{cls.__name__}: {base.__name__}"
            for cls in classes
            for base in cls.__mro__
            if not base.__module__.startswith("fusedfp8")
        ],
    }


def schemas():
    return sorted(str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("fusedfp8::"))


def flags():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        contextlib.suppress(SystemExit),
    ):
        main([])
    return dict(flags_of(parse.call_args.args[0]))


def flags_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)
            continue
        for flag in action.option_strings or [action.dest]:
            choices = action.choices and list(action.choices)
            described = {"nargs": action.nargs, "default": action.default, "required": action.required}
            yield f"{parser.prog} {flag}", described | {"choices": choices}
