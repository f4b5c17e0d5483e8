"""The rules of docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re

from processes import ROOT, run_python

from fusedfp8._fusion import marker

PACKAGE = ROOT / "fusedfp8"
# The page's table lists the folders from the lowest up.
FOLDERS = re.findall(r"^\| `fusedfp8/(\w+)/` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for folder in PACKAGE.iterdir()
    if folder.is_dir() and folder.name != "templates"
    for file in folder.rglob("*.py")
}


def imported_by(module):
    """Wherever in the file it is imported."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found |= {name for each in node.names for name in (base, f"{base}.{each.name}")}
    return {each for name in found for each in (name, f"{name}.__init__") if each in MODULES}


IMPORTS = {module: imported_by(module) for module in MODULES}


def test_the_page_lists_every_folder():
    assert sorted(FOLDERS) == sorted({module.split(".")[1] for module in MODULES})


def test_a_folder_imports_only_from_those_below_it():
    def height(module):
        return FOLDERS.index(module.split(".")[1])

    assert "fusedfp8._launch.steps" in IMPORTS["fusedfp8._launch.launcher"]
    assert [(module, each) for module in MODULES for each in IMPORTS[module] if height(each) > height(module)] == []


def test_no_modules_import_each_other():
    graph = {module: {each for each in IMPORTS[module] if not each.endswith("__init__")} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_stored_data_needs_the_code_for_it():
    users = {module.split(".")[1] for module in MODULES if any("._stored." in each for each in IMPORTS[module])}
    assert users == {"_stored"}


def test_the_key_of_inductor_s_cache_covers_all_that_shapes_a_graph():
    folders = "_lowering", "_ops", "_calls", "_torch_ops", "_autograd", "_fusion"
    assert {file for module, file in MODULES.items() if module.split(".")[1] in folders} <= set(marker._SOURCES)


HOOKS = """
import sys, torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from transformers import PreTrainedModel

def state():
    hooks = {name: len(each) for name, each in vars(torch.nn.modules.module).items() if name.endswith("_hooks")}
    return hooks, PreTrainedModel.save_pretrained, FSDPParam._init_sharded_param

before = state()
import fusedfp8
print([a == b for a, b in zip(before, state())])
fusedfp8.FusedFP8Linear(16, 16)
print([a == b for a, b in zip(before, state())])
"""


def test_other_libraries_are_changed_only_once_a_layer_exists():
    assert run_python("-c", HOOKS).splitlines() == [str([True] * 3), str([False] * 3)]
