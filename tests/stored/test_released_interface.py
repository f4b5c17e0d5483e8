"""Programs that were written against a release keep working. Additions with defaults are allowed."""

import json
from pathlib import Path

import interface
import pytest
import torch

RECORDS = sorted((Path(__file__).parents[1] / "released").glob("*/interface.json"))

# The breaks that CHANGELOG.md gives an upgrade step for.
NEW_DEFAULTS = {"transparent", "fuse", "min_features"}
NEW_FLAG_DEFAULTS = {"fusedfp8 compare --min-features", "fusedfp8 precompile --fuse"}
GONE = {
    "convert's result": {"fused", "unfused"},
    "torch ops": {"fusedfp8::quantize_columns"},
}  # only backward passes ran it


@pytest.fixture(params=RECORDS, ids=lambda file: file.parent.name)
def released(request):
    return json.loads(request.param.read_text("utf-8"))


def accepts_every_call(new, old):
    """Of two lists of [name, kind] or [name, kind, default]."""
    positions = {parameter[0]: index for index, parameter in enumerate(new)}
    for index, (name, kind, *default) in enumerate(old):
        if name not in positions:
            return False
        _, new_kind, *new_default = new[positions[name]]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (
            default and new_default != default and name not in NEW_DEFAULTS
        ):
            return False
        if kind not in ("KEYWORD_ONLY", "VAR_KEYWORD") and positions[name] != index:
            return False
    old_names = {parameter[0] for parameter in old}
    return all(name in old_names or default or kind.startswith("VAR_") for name, kind, *default in new)


def is_compatible(new, old):
    return accepts_every_call(*([parameter.split(" ", 2) for parameter in each] for each in (new, old)))


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda z, b=1, *, c=2: None, False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(function, compatible):
    old = interface.signature(lambda a, b=1, *, c=2: None)
    assert is_compatible(interface.signature(function), old) == compatible


def test_functions_methods_and_ops_take_the_same_calls(released):
    current = interface.signatures()
    for name, old in released["signatures"].items():
        assert is_compatible(current[name], old), f"{name} took {old}, and takes {current[name]}"


def test_no_name_is_gone(released):
    current = interface.attributes()
    for owner, names in released["attributes"].items():
        assert set(names) - GONE.get(owner, set()) <= set(current[owner]), owner


def test_torch_ops_take_the_same_calls(released):
    current = {(each.name, each.overload_name): each for each in map(torch._C.parse_schema, interface.schemas())}
    for old in map(torch._C.parse_schema, released["schemas"]):
        if old.name in GONE["torch ops"]:
            continue
        new = current[old.name, old.overload_name]
        assert new.is_backward_compatible_with(old), f"{old} is now {new}"


def test_the_command_takes_the_same_flags(released):
    current = json.loads(json.dumps(interface.flags()))
    for flag, old in released["flags"].items():
        new = current[flag]
        assert new["nargs"] == old["nargs"] and (new["default"] == old["default"] or flag in NEW_FLAG_DEFAULTS), flag
        assert new["choices"] is None or (old["choices"] and set(old["choices"]) <= set(new["choices"])), flag
    commands = {flag.rsplit(" ", 1)[0] for flag in released["flags"]}
    for flag, new in current.items():
        if new["required"] and flag.rsplit(" ", 1)[0] in commands:
            assert released["flags"][flag]["required"], flag
