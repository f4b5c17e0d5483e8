"""Frozen experts that hold MXFP4: they survive what a model goes through, and a write is applied or refused."""

import copy

import four_bit
import pytest
import torch
from oracle import pickled
from safetensors.torch import load_file
from tiny_models import TOKENS, assert_same_bits, distance, logits
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import fusedfp8
from fusedfp8 import load_pretrained

every_kind = pytest.mark.parametrize("kind", four_bit.CONFIGS)
REFUSAL = r"MXFP4 weight takes no new floats.*unfreeze\(\)"


@pytest.fixture
def load(tmp_path):
    def load(kind="gpt_oss", seed=0, limit=1.0, **options):
        four_bit.publish(tmp_path, kind, seed, swiglu_limit=limit)
        return load_pretrained(tmp_path, **options)

    return load


def experts_of(model):
    return model.model.layers[0].mlp.experts


@every_kind
@pytest.mark.parametrize("transparent", [True, False])
def test_copies_and_casts_keep_the_bytes(load, kind, transparent, device):
    model = load(kind, transparent=transparent, device=device)
    expected, state = logits(model), copy.deepcopy(experts_of(model).state_dict())
    for twin in (copy.deepcopy(model), pickled(model), copy.deepcopy(model).cpu().to(device)):
        assert torch.equal(logits(twin), expected)
    experts = experts_of(model)
    for change in (experts.float, lambda: experts.type(torch.float32), experts.bfloat16, experts.freeze):
        change()
        assert_same_bits(
            *({key: each[key] for key in state if "bias" not in key} for each in (experts.state_dict(), state))
        )
    assert torch.equal(logits(model), expected)
    assert "MXFP4" in repr(experts)


def test_gpt_oss_s_state_dict_is_the_published_one_and_holds_no_copy(load, tmp_path):
    model, other = load(seed=1), load()
    assert_same_bits(other.state_dict(), load_file(tmp_path / "model.safetensors"))
    for key, tensor in get_model_state_dict(model).items():  # as a distributed checkpoint is loaded
        tensor.copy_(other.state_dict()[key])
    assert torch.equal(logits(model), logits(other))


@every_kind
@pytest.mark.parametrize("transparent", [True, False])
def test_a_state_dict_loads_in_place_or_is_assigned(load, kind, transparent):
    model, other = load(kind, seed=1, transparent=transparent), load(kind)
    addresses, empty = (
        [each.data_ptr() for each in model.state_dict().values()],
        copy.deepcopy(experts_of(model)).to("meta"),
    )
    model.load_state_dict(other.state_dict())
    assert [each.data_ptr() for each in model.state_dict().values()] == addresses
    assert torch.equal(logits(model), logits(other))
    empty.load_state_dict(experts_of(other).state_dict(), assign=True)
    model.model.layers[0].mlp.experts = empty
    assert torch.equal(logits(model), logits(other))


def test_values_wait_for_their_scales(load):
    model, other = load(seed=1), load()
    state = other.state_dict()
    scales = {key: state.pop(key) for key in list(state) if key.endswith("_scales")}
    assert set(model.load_state_dict(state, strict=False).missing_keys) == scales.keys()
    with pytest.raises(RuntimeError, match="without their scales"):
        logits(model)
    model.load_state_dict(scales, strict=False)
    assert torch.equal(logits(model), logits(other))


@every_kind
def test_a_write_that_would_change_the_floats_is_refused(load, kind):
    experts = experts_of(load(kind))
    weight, state = experts.down_proj, copy.deepcopy(experts.state_dict())
    floats = weight.clone()
    writes = [
        lambda: weight.add_(1e-3),
        lambda: weight[1, :2].zero_(),
        lambda: weight.data.copy_(2 * floats),
        lambda: setattr(weight, "data", 2 * floats),
        lambda: torch.nn.init.normal_(weight),
        lambda: experts.load_state_dict({"down_proj": 2 * floats}, strict=False),
    ]
    for write in writes:
        with pytest.raises(RuntimeError, match=REFUSAL):
            write()
    weight.copy_(floats)
    weight.data = floats.float()
    assert_same_bits(experts.state_dict(), state)


def test_other_writes_are_applied(load):
    model, other = load(seed=1), load()
    for mine, theirs in zip(model.parameters(), other.parameters(), strict=True):
        mine.data.copy_(theirs)
    assert torch.equal(logits(model), logits(other))

    experts = experts_of(model)
    experts.gate_up_proj = torch.nn.Parameter(experts.gate_up_proj.clone())
    assert distance(logits(model), logits(other)) < 0.08  # floats are cast to FP8 on each call
    experts.gate_up_proj.data.zero_()
    assert distance(logits(model), logits(other)) > 0.3


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("down_proj_scales", torch.ones(4, 160, 3), "down_proj_scales must be MXFP4's"),
        ("down_proj_blocks", torch.ones(4, 160, 48, dtype=torch.uint8), r"down_proj_blocks must be \[4, 160, 3, 16\]"),
        ("down_proj", torch.ones(4, 96, 160).to(torch.float8_e4m3fn), "down_proj: the checkpoint's shape"),
    ],
)
def test_a_wrong_entry_is_named(load, key, tensor, message):
    with pytest.raises(RuntimeError, match=message):
        experts_of(load()).load_state_dict({key: tensor}, strict=False)


@every_kind
def test_unfrozen_ones_are_exact_and_freeze_again_in_fp8(load, tmp_path, kind):
    model = load(kind)
    experts, expected = experts_of(model), logits(model)
    floats = experts.down_proj.clone()
    assert torch.equal(experts.unfreeze().down_proj, floats) and experts.down_proj.requires_grad
    assert experts.freeze().state_dict()["down_proj"].dtype == torch.float8_e4m3fn
    assert distance(logits(model), expected) < 0.08
    with pytest.warns(UserWarning, match="stored as floats"):
        model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_pretrained(tmp_path / "saved")), logits(model))


def test_a_wish_to_train_them_is_refused(load):
    model = load().requires_grad_()
    assert logits(model).isfinite().all()
    with pytest.raises(RuntimeError, match="MXFP4 weight cannot train"):
        model(input_ids=TOKENS)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt_oss", {"target_modules": ["q_proj", "v_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("deepseek_v4", {"target_modules": ["q_b_proj"]}),
    ],
)
def test_lora_trains_over_them(load, tmp_path, kind, targets, device):
    peft = pytest.importorskip("peft")

    def gradients(model):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, peft.LoraConfig(**targets)).to(device)
        tuned(input_ids=TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        first_layer = tuned.base_model.model.model.layers[0]
        return torch.cat([each.grad.flatten() for name, each in first_layer.named_parameters() if "lora_B" in name])

    found = gradients(load(kind, limit=7.0))  # a clamp's gradient is a step, and FP8 would move values across it
    assert 0 < distance(found, gradients(four_bit.dequantized_by_transformers(tmp_path))) < 0.25


def test_a_merge_into_them_is_refused_until_they_are_unfrozen(load):
    peft = pytest.importorskip("peft")
    model = load()
    experts = [layer.mlp.experts for layer in model.model.layers]
    base, targets = logits(model), {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**targets, init_lora_weights=False))
    expected = logits(tuned)
    with pytest.raises(RuntimeError, match=REFUSAL):
        tuned.merge_adapter()
    assert torch.equal(logits(tuned), expected)
    for each in experts:
        each.unfreeze()
    assert distance(logits(tuned.merge_and_unload()), expected) < distance(base, expected) / 4


def test_they_compile_whole(load, device, fresh_compiler):
    experts = experts_of(load(device=device))
    x, weights = torch.randn(9, 160, device=device).bfloat16(), torch.rand(9, 2, device=device)
    inputs = x, torch.rand(9, 4, device=device).topk(2).indices, weights
    fusedfp8.set_batch_invariant(True)
    with torch.no_grad():
        assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), experts(*inputs))
