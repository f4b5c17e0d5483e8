"""Jinja composes a kernel's entry file. The `.cuh` files that it includes are plain C++."""

import functools
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from typing import NamedTuple

import jinja2


class Program(NamedTuple):
    """A translation unit and the name of its one kernel."""

    name: str
    text: str


def _read(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, str]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _read(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith((".cuh", ".j2")):
            yield prefix + entry.name, entry.read_text("utf-8")


@functools.cache
def _files() -> dict[str, str]:
    return dict(_read(resources.files("fusedfp8.templates")))


def headers() -> dict[str, str]:
    return {name: text for name, text in _files().items() if name.endswith(".cuh")}


@functools.cache
def _environment() -> jinja2.Environment:
    templates = {name: text for name, text in _files().items() if name.endswith(".j2")}
    return jinja2.Environment(
        loader=jinja2.DictLoader(templates), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def render(template: str, name: str, **values: object) -> Program:
    return Program(name, _environment().get_template(template).render(name=name, **values))
