"""A frozen weight acts as its floats when it is written, and its FP8 is never mixed up with floats."""

import copy
import io
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import set_module_tensor_to_device
from tiny_models import RAGGED, assert_same_bits, build, distance, frozen, logits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.utils import prune

import fusedfp8
from fusedfp8 import FP8Tensor, FusedFP8Config, FusedFP8Experts, FusedFP8Linear, Recipe

N, K = 200, 328
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
RECIPES = [Recipe(), Recipe(power_of_two=True), Recipe("token", "channel")]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def new_layer(device="cpu", dtype=BF16, seed=0, **options):
    torch.manual_seed(seed)
    layer = FusedFP8Linear(K, N, False, device, dtype, **options)
    nn.init.normal_(layer.weight, std=0.02)
    return layer.freeze()


def in_fp8(module, name="weight"):
    """What the kernels multiply by."""
    return copy.deepcopy(module).unfreeze().get_parameter(name).detach().float()


def share_kept(change, update):
    return float((change * update).sum() / update.square().sum())


def add_to_data(weight, update):
    weight.data += update


def assign_the_sum(weight, update):
    weight.data = weight.data.clone() + update


ADDITIONS = {
    "add_": torch.Tensor.add_,
    "data": add_to_data,
    "assign": assign_the_sum,
    "copy_": lambda weight, update: weight.copy_(weight + update),
    "rows": lambda weight, update: [each.add_(part) for each, part in zip(weight.chunk(3), update.chunk(3))],
}


@pytest.mark.parametrize("size", [0.01, 0.04, 0.3])
@pytest.mark.parametrize("add", ADDITIONS)
def test_an_update_reaches_the_fp8_and_is_undone_without_drift(device, add, size):
    layer = new_layer(device)
    floats, before = layer.weight.clone(), in_fp8(layer)
    update = torch.randn_like(floats) * 0.02 * size
    for _ in range(5):
        ADDITIONS[add](layer.weight, update)
        assert torch.equal(layer.weight, floats.add_(update))
        assert abs(share_kept(in_fp8(layer) - before, update.float()) - 1) < 0.08
        assert distance(in_fp8(layer), floats) < 0.04
        ADDITIONS[add](layer.weight, -update)
        assert torch.equal(layer.weight, floats.sub_(update))
        assert distance(in_fp8(layer), before) < 0.01


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_small_updates_add_up(device, recipe):
    layer = new_layer(device, torch.float32, recipe=recipe)
    before, update = in_fp8(layer), torch.randn(N, K, device=device) * 0.02 / 2000
    for _ in range(40):
        layer.weight.add_(update)
    assert abs(share_kept(in_fp8(layer) - before, 40 * update) - 1) < 0.05
    layer.weight.sub_(update, alpha=40)
    assert distance(in_fp8(layer), before) < 1e-3


@pytest.mark.parametrize(("kind", "sizes"), [("gpt2", {}), ("qwen3_moe", RAGGED)])
def test_every_layout_keeps_an_update(kind, sizes):
    model = frozen(kind, **sizes)
    for layer in (each for each in model.modules() if getattr(each, "frozen", False)):
        for name in layer._weight_names:
            before, weight = in_fp8(layer, name), layer.get_parameter(name)
            weight.add_(update := torch.randn_like(weight) * before.std() / 40)
            assert abs(share_kept(in_fp8(layer, name) - before, update.float()) - 1) < 0.1


def unfrozen_for_the_update(layer, floats):
    layer.unfreeze().weight.data = floats
    layer.freeze()


def replaced_and_frozen(layer, floats):
    layer.weight = nn.Parameter(floats)
    layer.freeze()


def loaded(layer, floats):
    layer.load_state_dict({"weight": floats})


@pytest.mark.parametrize("update", [unfrozen_for_the_update, replaced_and_frozen, loaded])
def test_an_update_to_a_frozen_weight_s_floats_survives_their_next_cast(device, update):
    layer = new_layer(device)
    before, change = in_fp8(layer), torch.randn(N, K, device=device) * 0.02 / 100
    update(layer, (before + change).bfloat16())
    assert abs(share_kept(in_fp8(layer) - before, change) - 1) < 0.08
    update(layer, torch.full_like(layer.weight, 0.3))
    assert layer.weight.eq(torch.tensor(0.3, dtype=BF16)).all()


@pytest.mark.parametrize("outlier", [torch.nan, 1e4])
def test_an_outlier_that_is_mended_leaves_its_block(device, outlier):
    layer = new_layer(device)
    before, value = in_fp8(layer), layer.weight[0, 0].clone()
    layer.weight[0, 0] = outlier
    layer.weight[0, 0] = value
    assert torch.equal(in_fp8(layer), before)


def test_a_numpy_array_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        new_layer(dtype=torch.float32).weight.numpy()[0] = 0


def test_a_pruned_layer_loads_its_own_state_dict():
    layer, x = prune.l1_unstructured(new_layer(), "weight", 0.5), torch.randn(3, K, dtype=BF16)
    expected = layer(x)
    layer.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x), expected)


@torch.no_grad()
def test_a_small_unmerged_adapter_on_experts_counts():
    model, names = frozen("qwen3_moe", dtype=torch.float32), ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    floats = build("qwen3_moe", torch.float32)
    floats.load_state_dict({name: each.clone() for name, each in model.named_parameters()})
    inputs, changes = (torch.randn(256, 256), torch.randint(4, (256, 2)), torch.rand(256, 2)), []
    for each in (floats, model):
        torch.manual_seed(0)
        peft.get_peft_model(each, peft.LoraConfig(target_modules=[], target_parameters=names))
        before = each.model.layers[1].mlp.experts(*inputs)
        for name, parameter in each.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(parameter, std=0.001)
        changes.append(each.model.layers[1].mlp.experts(*inputs) - before)
    assert changes[0].norm() < 0.02 * before.norm() and abs(share_kept(changes[1], changes[0]) - 1) < 0.1


def test_transformers_takes_no_frozen_state_dict_for_a_float_model_s(tmp_path):
    floats, state = build("llama"), frozen("llama").state_dict()
    with pytest.raises(ValueError, match="is a frozen model's"):
        floats.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises((RuntimeError, ValueError)):
        type(floats).from_pretrained(None, config=floats.config, state_dict=state, quantization_config=FusedFP8Config())


def test_a_write_to_a_part_leaves_the_rest(device):
    experts = FusedFP8Experts(3, 256, 128, device=device, dtype=BF16).freeze()
    before = in_fp8(experts, "down_proj")
    experts.down_proj[-2, 5].mul_(0.99)
    changed = in_fp8(experts, "down_proj") != before
    assert changed[1, 5].any() and changed.sum() == changed[1, 5].sum()
    assert torch.equal(experts.down_proj[1, 5], before[1, 5].bfloat16() * 0.99)


def test_another_weight_is_cast_as_freezing_would_and_nothing_is_kept(device):
    layer, other = new_layer(device), FusedFP8Linear(K, N, False, device, BF16)
    layer.weight.copy_(other.weight.detach())
    assert_same_bits(layer.state_dict(), other.freeze().state_dict())
    assert not layer.weight.fp8_masters.by_matrix


def load_through_the_state_dict(layer, state):
    for key, each in layer.state_dict().items():
        each.copy_(state[key])


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, load_through_the_state_dict])
def test_a_load_ends_the_floats_of_earlier_writes(device, load):
    layer = new_layer(device)
    before, state = layer.weight.clone(), copy.deepcopy(layer.state_dict())
    layer.weight.mul_(1.01)
    load(layer, state)
    assert torch.equal(layer.weight, before)


def test_the_floats_follow_copies_and_moves_until_freezing(device):
    layer = new_layer(dtype=torch.float32)
    floats = layer.weight.clone().mul_(1.01)
    layer.weight.mul_(1.01)
    twin, stored = copy.deepcopy(layer).to(device), copy.deepcopy(layer.state_dict())
    assert torch.equal(layer.freeze().weight, in_fp8(layer)) and not torch.equal(layer.weight, floats)
    assert_same_bits(layer.state_dict(), stored)
    assert torch.equal(twin.weight.cpu(), floats)


def test_a_functional_call_multiplies_by_what_the_layer_does(device):
    layer, x = new_layer(device), torch.randn(4, K, device=device, dtype=BF16)
    layer.weight.mul_(1.01)
    assert torch.equal(fusedfp8.linear(x, layer.weight), layer(x))
    stacked = fusedfp8.linear(x, [layer.weight, layer.weight], out_dtype=torch.float32)[0]
    assert distance(stacked, layer(x)) < 0.04


def with_lora(model, std):
    tuned = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    for name, each in tuned.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(each, std=std)
    return tuned


@pytest.mark.parametrize("safe", [False, True])
def test_a_merged_adapter_is_kept_in_a_saved_checkpoint(tmp_path, safe):
    tuned = with_lora(frozen("llama"), 0.001)
    layer = tuned.base_model.model.model.layers[0].mlp.up_proj
    before, update = in_fp8(layer.base_layer), layer.get_delta_weight("default").float().detach()
    tuned.merge_and_unload(safe_merge=safe).save_pretrained(tmp_path)
    loaded = fusedfp8.load_pretrained(tmp_path).model.layers[0].mlp.up_proj
    assert abs(share_kept(in_fp8(loaded) - before, update) - 1) < 0.1


def test_merging_and_unmerging_does_not_drift():
    model = frozen("llama", dtype=torch.float32, num_hidden_layers=1)
    expected, tuned = logits(model), with_lora(model, 0.01)
    for _ in range(10):
        tuned.merge_adapter()
        tuned.unmerge_adapter()
    with tuned.disable_adapter():
        assert distance(logits(tuned), expected) < 1e-3


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_holds_the_mean(device, use_buffers):
    first, second = (nn.Sequential(new_layer(device, seed=seed)) for seed in range(2))
    second[0].weight.mul_(6)
    average = torch.optim.swa_utils.AveragedModel(first, use_buffers=use_buffers)
    for each in (first, second):
        average.update_parameters(each)
    assert distance(in_fp8(average.module[0]), (first[0].weight + second[0].weight) / 2) < 0.04


def set_items(target, source):
    target[3:] = source[3:]


COPIES = {
    "copy_": lambda target, source: target.copy_(source),
    "data": lambda target, source: target.data.T.copy_(other=source.data.T),
    "items": set_items,
    "foreach": lambda target, source: torch._foreach_copy_([target], [source]),
}


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize("write", COPIES)
@torch.no_grad()
def test_a_state_dict_s_fp8_is_not_copied_to_or_from_floats(device, write, transparent):
    layer, floats = new_layer(device).freeze(transparent), torch.ones(N, K, device=device)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(TypeError, match="load_state_dict"):
        COPIES[write](layer.state_dict()["weight"], floats)
    for values in layer.state_dict()["weight"], before["weight"].cpu().contiguous():
        with pytest.raises(TypeError, match="unfreeze"):
            COPIES[write](floats, values)
    assert_same_bits(layer.state_dict(), before)
    assert floats.eq(1).all()


PLAIN_LOADS = {
    "copy": lambda plain, state: plain.load_state_dict(state, strict=False),
    "converted": lambda plain, state: plain.load_state_dict({"weight": state["weight"].float()}),
    "data": lambda plain, state: plain.weight.data.copy_(state["weight"].type_as(plain.weight)),
    "accelerate": lambda plain, state: set_module_tensor_to_device(plain, "weight", "cpu", state["weight"]),
}


@pytest.mark.parametrize("load", PLAIN_LOADS)
def test_a_plain_layer_refuses_fp8(load):
    plain = nn.Linear(K, N, False)
    before = plain.weight.clone()
    with pytest.raises((RuntimeError, TypeError), match="unfreeze"):
        PLAIN_LOADS[load](plain, new_layer().state_dict())
    assert torch.equal(plain.weight, before)


def test_a_plain_layer_that_was_assigned_fp8_does_not_multiply_by_it():
    plain = nn.Linear(K, N, False)
    plain.load_state_dict(new_layer().state_dict(), strict=False, assign=True)
    with torch.autocast("cpu"), pytest.raises(TypeError, match="unfreeze"):
        plain(torch.ones(K))


@torch.no_grad()
def test_values_that_the_caller_scales_are_floats():
    layer, plain = new_layer(recipe=Recipe("token", "channel"), dtype=torch.float32), nn.Linear(K, N, False)
    values, scale = layer.state_dict().values()
    for floats in (
        values.float() * scale,
        values.float().mul_(scale),
        (lambda floats: (floats.view(2, -1, K).mul_(scale.view(2, -1, 1)), floats)[1])(values.float()),
        FP8Tensor(values, scale, layer.recipe).dequantize(),
    ):
        plain.load_state_dict({"weight": floats})
        assert torch.equal(plain.weight, layer.weight)


def test_a_state_dict_is_saved_as_plain_tensors():
    torch.save(new_layer().state_dict(), file := io.BytesIO())
    assert b"fusedfp8" not in file.getvalue()
    assert type(torch.load(io.BytesIO(file.getvalue()))["weight"]) is torch.Tensor


def test_a_distributed_checkpoint_s_fp8_is_not_taken_for_floats(tmp_path):
    dcp.save(get_model_state_dict(saved := new_layer(seed=1)), checkpoint_id=tmp_path)

    def resume(layer):
        dcp.load(state := get_model_state_dict(layer), checkpoint_id=tmp_path)
        set_model_state_dict(layer, state)
        return layer

    with pytest.raises(RuntimeError, match=r"without their scales: call freeze\(\)"):
        resume(new_layer().unfreeze())
    assert_same_bits(resume(new_layer()).state_dict(), saved.state_dict())


def test_a_distributed_checkpoint_s_floats_are_not_taken_for_fp8(tmp_path):
    dcp.save(new_layer(seed=1).unfreeze().state_dict(), checkpoint_id=tmp_path)
    layer = new_layer()
    with pytest.raises(dcp.CheckpointException, match="load_state_dict"):
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_same_bits(layer.state_dict(), new_layer().state_dict())


@pytest.mark.parametrize("floats", [torch.randn(N, K), torch.eye(N, K)], ids=["random", "exact in FP8"])
def test_accelerate_cannot_load_floats_as_fp8(floats):
    with pytest.raises(ValueError, match="load_state_dict"):
        set_module_tensor_to_device(new_layer(), "weight", "cpu", floats)


LINES = """
import torch, fusedfp8
weight, plain = fusedfp8.FusedFP8Linear(128, 128).freeze().weight, torch.ones(128, 128)
for line in ["plain.data = weight.data", "plain.data = weight.T", "plain.set_(weight)",
             "torch.zeros(1).set_(weight[0], 0, (128,), (1,)).sum()",
             "plain.set_(weight.untyped_storage(), 0, (128, 128))", "weight.untyped_storage().share_memory_()"]:
    try:
        exec(line)
        plain.double()
    except RuntimeError:
        assert plain.eq(1).all()
    plain = torch.ones(128, 128)
assert not weight.is_shared() and weight.share_memory_().is_shared() and weight.double().any()
"""


def test_no_line_ends_the_process():
    assert subprocess.run([sys.executable, "-c", LINES]).returncode == 0


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e5m2, torch.complex64])
def test_any_dtype_leaves_a_whole_model(dtype):
    model = nn.Sequential(nn.LayerNorm(K), new_layer(dtype=torch.float32), nn.LayerNorm(N))
    before, x = copy.deepcopy(model.state_dict()), torch.randn(3, K)
    expected = model(x)
    assert {model.to(dtype)[index].weight.dtype for index in (0, 2)} == {dtype}
    assert_same_bits(model[1].state_dict(prefix="1."), {key: before[key] for key in before if key.startswith("1.")})
    assert dtype.is_complex or torch.equal(model.float()(x), expected)
