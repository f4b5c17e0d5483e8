"""Jinja composes a kernel's entry file. The `.cuh` files that it includes are plain C++."""

import functools
from dataclasses import dataclass
from importlib import resources

import jinja2


@dataclass(frozen=True)
class Source:
    """A translation unit and the name of its one kernel."""

    name: str
    text: str


@functools.cache
def _files() -> dict[str, str]:
    files = sorted(resources.files("fusedfp8.templates").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text("utf-8") for file in files if file.name.endswith((".cuh", ".j2"))}


def headers() -> dict[str, str]:
    return {name: text for name, text in _files().items() if name.endswith(".cuh")}


@functools.cache
def _environment() -> jinja2.Environment:
    templates = {name: text for name, text in _files().items() if name.endswith(".j2")}
    return jinja2.Environment(
        loader=jinja2.DictLoader(templates), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def render(template: str, name: str, **values: object) -> Source:
    return Source(name, _environment().get_template(template).render(name=name, **values))
