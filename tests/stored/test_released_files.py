"""What a release stored opens whole, and gives the outputs that it gave. `released/write.py` wrote the files."""

import sys
from pathlib import Path

import programs
import pytest
import torch
from processes import run_python
from safetensors.torch import load_file
from stored import MODELS, MODULES, RECIPES, TOKENS, build_model, build_module, call_module
from tiny_models import assert_same_bits, distance
from torch.export.passes import move_to_device_pass

import fusedfp8
from fusedfp8._stored.pickles import MOVED

RELEASES = sorted(file.parent for file in (Path(__file__).parents[1] / "released").glob("*/outputs.pt"))
PROGRAMS = [file for folder in RELEASES for file in sorted(folder.glob("*.pt2")) if file.stem != "control"]
CHECKPOINTS = [file.parent for folder in RELEASES for file in sorted(folder.glob("*/config.json"))]
WITH_FUSED_MODELS = [folder for folder in RELEASES if (folder / "fused_models.pt").exists()]
CHECKPOINT_RECIPES = {"deepseek_ue8m0_conv1d": "power_of_two", "fp8_dynamic": "token", "sharded_256": "256"}
# Only a backward pass or torch.compile calls these, or no release has had them yet.
NEVER_EXPORTED = {
    "decode_weight",
    "cast_columns",
    "combine",
    "contiguous_copy",
    "expert_weight_gradient",
    "fusable",
    "gemm",
    "gemm_chain",
    "gemm_into",
    "differentiable_gemm",
    "row_pass",
    "differentiable_row_pass",
}
NEVER_EXPORTED |= {"refuse_gradient", "side_by_side", "sum_by_expert", "swiglu_gradient"}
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


def name_of(path):
    return f"{path.parent.name}-{path.stem}"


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
        if form != "float":
            module.freeze()
        module.load_state_dict(state)
        assert_same_bits(module.state_dict(), state)
        assert_near(call_module(module, device), outputs["modules"][kind][name], TOLERANCE[device])


@pytest.mark.parametrize("kind", MODULES)
def test_pickled_modules(folder, outputs, kind, device):
    states = torch.load(folder / f"{kind}_states.pt")
    for name, module in unpickle(folder / f"{kind}_modules.pt").items():
        form, recipe = name.split()
        assert (type(module), module.frozen, module.recipe) == (MODULES[kind][0], form != "float", RECIPES[recipe])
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


def with_stored_layers(model, stored):
    """transformers' own pickled layers run only on the version that wrote them, so ours move to a new model."""
    model.load_state_dict(stored.state_dict())
    ours = {name: layer for name, layer in stored.named_modules() if hasattr(layer, "freeze")}
    assert ours.keys() == {name for name, layer in model.named_modules() if hasattr(layer, "freeze")}
    for name, layer in ours.items():
        new = model.get_submodule(name)
        assert isinstance(layer, type(new)) and f"frozen={new.frozen}" in repr(layer)
        model.set_submodule(name, layer)
    return model


@pytest.mark.parametrize("form", ["float", "frozen"])
@pytest.mark.parametrize("kind", MODELS)
def test_pickled_models(folder, outputs, kind, form, device):
    stored, model = unpickle(folder / f"{kind}_{form}_model.pt"), build_model(kind, freeze=form == "frozen")
    assert_logits(with_stored_layers(model, stored), outputs["models"][f"{kind}_{form}"], device)


@pytest.mark.parametrize("folder", WITH_FUSED_MODELS, ids=lambda folder: folder.name)
def test_pickled_transparent_and_fused_models(folder, outputs, device):
    for name, stored in unpickle(folder / "fused_models.pt").items():
        model = build_model("llama" if name == "loaded" else name, transparent=True)
        assert_logits(with_stored_layers(model, stored), outputs["fused"][name], device)
        assert {each.dtype for each in stored.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("folder", WITH_FUSED_MODELS, ids=lambda folder: folder.name)
def test_a_pickled_mlp_with_its_weight_report_and_config(folder, outputs, device):
    values, expected = unpickle(folder / "fused_values.pt"), outputs["fused"]
    assert torch.equal(values["parameter"], expected["parameter"]) and values["parameter"] is values["mlp"][0].weight
    assert torch.equal(values["view"], expected["parameter"].T[3:])
    assert values["report"].converted == ["0", "2"] and str(values["report"]).startswith("Layers converted: 2.")
    assert values["config"] == fusedfp8.FusedFP8Config(RECIPES["token"], ["down_proj"], min_features=8, fuse=True)
    with torch.no_grad():  # the writer kept FP32 between the layers
        assert_near(call_module(values["mlp"], device), expected["mlp"], TOLERANCE["cuda"])


@pytest.mark.parametrize("kind", MODELS)
def test_a_models_state_dict(folder, outputs, kind, device):
    model, state = build_model(kind), torch.load(folder / f"{kind}_state.pt")
    model.load_state_dict(state)
    assert_same_bits(model.state_dict(), state)
    assert_logits(model, outputs["models"][f"{kind}_frozen"], device)


def tensors_in(checkpoint):
    return {key: each for file in checkpoint.glob("*.safetensors") for key, each in load_file(file).items()}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=name_of)
def test_checkpoints(checkpoint, device, tmp_path):
    name, model = checkpoint.name, fusedfp8.load_pretrained(checkpoint, device=device)
    recipes = {module.recipe for module in model.modules() if getattr(module, "frozen", False)}
    assert recipes == {RECIPES[CHECKPOINT_RECIPES.get(name, "default")]}
    assert_logits(model, torch.load(checkpoint.parent / "outputs.pt")["checkpoints"][name], device)
    if checkpoint.parts[-2:] == ("0.1.0", "own"):  # it holds the state dict, which stock transformers misreads
        assert_same_bits(model.state_dict(), tensors_in(checkpoint))
    else:
        fusedfp8.save_pretrained(model, tmp_path, portable=not name.startswith(("deepseek", "fp8_dynamic")))
        assert_same_bits(tensors_in(tmp_path), tensors_in(checkpoint))


def load_program(file):
    if torch.__version__ < torch.load(file.parent / "outputs.pt")["versions"]["torch"]:
        try:
            torch.export.load(file.parent / "control.pt2")
        except Exception as error:
            pytest.skip(f"torch cannot read a newer torch's program, even one with none of our ops: {error}")
    return torch.export.load(file)


@pytest.mark.parametrize("file", PROGRAMS, ids=name_of)
def test_exported_programs(file, device):
    program, outputs = load_program(file), torch.load(file.parent / "outputs.pt")["programs"][file.stem]
    if device != "cpu":
        program = move_to_device_pass(program, device)
    for actual, expected in zip(programs.run(program, device), outputs, strict=True):
        assert_near(actual, expected, TOLERANCE[device])


def test_the_programs_hold_every_torch_op_of_a_forward_pass():
    targets = {node.target for file in PROGRAMS for node in load_program(file).graph.nodes}
    held = {each.name() for each in targets if isinstance(each, torch._ops.OpOverload) and each.namespace == "fusedfp8"}
    defined = {each.name for each in torch._C._jit_get_all_schemas() if each.name.startswith("fusedfp8::")}
    assert {name.removeprefix("fusedfp8::") for name in defined - held} <= NEVER_EXPORTED


def test_every_old_path_opens_in_a_process_that_has_not_imported_fusedfp8():
    pickles = [f"cfusedfp8.{old}\n{name}\n." for old, names in MOVED.items() for name in names]
    program = "import pickle, sys; print(*(pickle.loads(each.encode()).__name__ for each in sys.argv[1:]))"
    assert run_python("-c", program, *pickles).split() == [name for names in MOVED.values() for name in names]
    # Any of them may come first, and Python then imports its folder before it.
    assert all(f"fusedfp8.{old.partition('.')[0]}" in sys.modules for old in MOVED)
