"""What a release stored opens whole, and gives the outputs that it gave. `released/write.py` wrote the files."""

from pathlib import Path

import programs
import pytest
import torch
from safetensors.torch import load_file
from stored import MODELS, MODULES, RECIPES, TOKENS, build_model, build_module, call_module
from tiny_models import assert_same_bits, distance
from torch.export.passes import move_to_device_pass

import fusedfp8

RELEASES = sorted(file.parent for file in (Path(__file__).parent / "released").glob("*/outputs.pt"))
PROGRAMS = ["built_in_ops", "user_op", "casts", "experts", "frozen_layers", "trainable_layers", "decomposed_layers"]
# The kernels sum in another order, and a last bit can flip the next cast's rounding. Another recipe is 4% away.
TOLERANCE = {"cpu": 0.005, "cuda": 0.04}
# A model's BF16 layers round differently on each processor. In FP32 these models are up to 4% from their own outputs.
MODEL_TOLERANCE = 0.08


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def outputs(folder):
    return torch.load(folder / "outputs.pt")


def unpickle(file):
    return torch.load(file, weights_only=False)


def assert_near(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert distance(actual.detach().cpu(), expected) < tolerance


@pytest.mark.parametrize("kind", MODULES)
def test_state_dicts(folder, outputs, kind, device):
    for name, state in torch.load(folder / f"{kind}_states.pt").items():
        form, recipe = name.split()
        module = build_module(kind, recipe)
        if form == "frozen":
            module.freeze()
        module.load_state_dict(state)
        assert_same_bits(module.state_dict(), state)
        assert_near(call_module(module, device), outputs["modules"][kind][name], TOLERANCE[device])


@pytest.mark.parametrize("kind", MODULES)
def test_pickled_modules(folder, outputs, kind, device):
    states = torch.load(folder / f"{kind}_states.pt")
    for name, module in unpickle(folder / f"{kind}_modules.pt").items():
        form, recipe = name.split()
        assert (type(module), module.frozen, module.recipe) == (MODULES[kind][0], form == "frozen", RECIPES[recipe])
        assert_same_bits(module.state_dict(), states[name])
        assert_near(call_module(module, device), outputs["modules"][kind][name], TOLERANCE[device])
        # A pickle skips the constructor, so it lacks any attribute that is newer.
        assert "frozen=True" in repr(module.freeze())
        assert_near(call_module(module, device), outputs["modules"][kind][name], TOLERANCE[device])


def test_pickled_tensors_recipes_and_errors(folder, outputs):
    values = unpickle(folder / "values.pt")
    assert values["recipes"] == RECIPES
    assert type(values["error"]) is fusedfp8.CompileError and str(values["error"]) == "why"
    tensors = values["tensors"]
    assert_same_bits({name: tensor.dequantize() for name, tensor in tensors.items()}, outputs["values"])
    assert all(tensors[name].recipe == recipe for name, recipe in RECIPES.items())
    product = fusedfp8.linear(tensors["default"], tensors["weight"], out_dtype=torch.float32)
    assert_near(product, outputs["values"]["default"] @ outputs["values"]["weight"].T, TOLERANCE["cpu"])


def assert_logits(model, expected, device):
    with torch.no_grad():
        assert_near(model.to(device)(TOKENS.to(device)).logits, expected, MODEL_TOLERANCE)


@pytest.mark.parametrize("form", ["float", "frozen"])
@pytest.mark.parametrize("kind", MODELS)
def test_pickled_models(folder, outputs, kind, form, device):
    stored, model = unpickle(folder / f"{kind}_{form}_model.pt"), build_model(kind, freeze=form == "frozen")
    model.load_state_dict(stored.state_dict())
    # transformers' own pickled layers run only on the version that wrote them, so ours move to a new model.
    ours = {name: layer for name, layer in stored.named_modules() if hasattr(layer, "freeze")}
    assert ours.keys() == {name for name, layer in model.named_modules() if hasattr(layer, "freeze")}
    for name, layer in ours.items():
        assert isinstance(layer, type(model.get_submodule(name))) and f"frozen={form == 'frozen'}" in repr(layer)
        model.set_submodule(name, layer)
    assert_logits(model, outputs["models"][f"{kind}_{form}"], device)


@pytest.mark.parametrize("kind", MODELS)
def test_a_models_state_dict(folder, outputs, kind, device):
    model, state = build_model(kind), torch.load(folder / f"{kind}_state.pt")
    model.load_state_dict(state)
    assert_same_bits(model.state_dict(), state)
    assert_logits(model, outputs["models"][f"{kind}_frozen"], device)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("deepseek", "default"), ("deepseek_ue8m0_conv1d", "power_of_two"), ("fp8_dynamic", "token"), ("own", "default")],
)
def test_checkpoints(folder, outputs, name, recipe, device, tmp_path):
    model = fusedfp8.load_pretrained(folder / name, device=device)
    assert {module.recipe for module in model.modules() if getattr(module, "frozen", False)} == {RECIPES[recipe]}
    assert_logits(model, outputs["checkpoints"][name], device)
    stored = load_file(folder / name / "model.safetensors")
    if name == "own":  # it holds the state dict, which stock transformers misreads, so no save writes it now
        assert_same_bits(model.state_dict(), stored)
    else:
        fusedfp8.save_pretrained(model, tmp_path, portable=False)
        assert_same_bits(load_file(tmp_path / "model.safetensors"), stored)


def load_program(folder, outputs, name):
    if torch.__version__ < outputs["versions"]["torch"]:
        try:
            torch.export.load(folder / "control.pt2")
        except Exception as error:
            pytest.skip(f"torch cannot read a newer torch's program, even one with none of our ops: {error}")
    return torch.export.load(folder / f"{name}.pt2")


@pytest.mark.parametrize("name", PROGRAMS)
def test_exported_programs(folder, outputs, name, device):
    program = load_program(folder, outputs, name)
    if device != "cpu":
        program = move_to_device_pass(program, device)
    for actual, expected in zip(programs.run(program, device), outputs["programs"][name], strict=True):
        assert_near(actual, expected, TOLERANCE[device])


def test_the_programs_hold_every_torch_op_of_a_forward_pass(folder, outputs):
    graphs = [str(load_program(folder, outputs, name).graph) for name in PROGRAMS]
    ops = "linear linear_into moe quantize quantize_weight differentiable_linear differentiable_moe"
    assert not [op for op in ops.split() if not any(f"fusedfp8.{op}.default" in graph for graph in graphs)]
