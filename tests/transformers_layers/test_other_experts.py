"""Experts that are biased, interleaved, transposed or without a gate, and converted ones in training."""

import copy

import four_bit
import pytest
import torch
import transformers
from oracle import pickled
from safetensors.torch import load_file, save_file
from tiny_models import ALL_EXPERTS, ONE_LAYER, TOKENS, assert_same_bits, build, distance, logits

import fusedfp8
from fusedfp8 import FusedFP8Experts, convert, load_pretrained

# No size is a whole block, and no stack is square.
RAGGED = dict(ONE_LAYER, hidden_size=208, intermediate_size=144, num_experts_per_tok=4, initializer_range=0.08)
CONFIGS = {
    "gpt_oss": dict(RAGGED, num_local_experts=4, swiglu_limit=2.0, layer_types=["full_attention"]),
    "llama4_text": dict(RAGGED, num_local_experts=4, num_experts_per_tok=2, intermediate_size_mlp=384),
    "aria_text": dict(RAGGED, moe_num_experts=4, moe_topk=4),
    "nemotron_h": dict(
        {key: value for key, value in RAGGED.items() if key != "num_hidden_layers"},
        layers_block_type=["moe"],
        n_routed_experts=4,
        moe_intermediate_size=144,
        moe_shared_expert_intermediate_size=128,
    ),
}
every_kind = pytest.mark.parametrize("kind", CONFIGS)


def new_model(kind):
    if kind not in CONFIGS:
        return build(kind, **ALL_EXPERTS)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if not hasattr(experts_of(model), "down_proj"):
        pytest.skip("in this version of transformers, these experts are not stacks")
    for name, each in model.named_parameters():
        if "experts" in name and name.endswith("_bias"):
            torch.nn.init.normal_(each, std=0.5)
    return model


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def step(experts, inputs):
    """The output, and the gradients of the tokens and of each parameter that has one."""
    x = inputs[0].detach().requires_grad_()
    out = experts(x, *inputs[1:])
    leaves = [x, *(each for _, each in sorted(experts.named_parameters()) if each.requires_grad)]
    return [
        out.detach(),
        *torch.autograd.grad(out, leaves, torch.linspace(-1, 1, out.numel()).view_as(out).sin().to(out)),
    ]


@pytest.mark.parametrize(
    ("kind", "device"),
    [*((kind, "cpu") for kind in (*CONFIGS, "qwen3_moe")), pytest.param("gpt_oss", "cuda", marks=pytest.mark.gpu)],
)
def test_they_compute_and_train_as_transformers_own_do(kind, device):
    model = new_model(kind).to(device)
    experts, x = experts_of(model), torch.randn(40, model.config.hidden_size, device=device).bfloat16()
    if kind == "llama4_text":  # each expert's copy of a token that did not choose it is zeros
        inputs = [x * (torch.rand(40, 1, device=device) < 0.5)]
    else:
        inputs = [x, torch.rand(40, 4, device=device).topk(2).indices, torch.rand(40, 2, device=device).bfloat16()]
    expected = step(experts, inputs)
    convert(model, min_features=0)
    assert isinstance(experts, FusedFP8Experts)
    fusedfp8.set_batch_invariant(True)
    results = step(experts, inputs)
    # A clamp's gradient is a step, and FP8's error moves some values across it.
    for index, (found, wanted) in enumerate(zip(results, expected, strict=True)):
        assert distance(found, wanted) < (0.2 if kind == "gpt_oss" and index else 0.1), index
    for found, wanted in zip(step(experts.freeze(), inputs)[:2], results):
        assert torch.equal(found, wanted)


@every_kind
@pytest.mark.parametrize("transparent", [True, False])
def test_frozen_ones_keep_their_shapes_and_survive_copies(kind, transparent):
    model = new_model(kind)
    floats = copy.deepcopy(experts_of(model).state_dict())
    convert(model, freeze=True, transparent=transparent, min_features=0)
    experts, expected, state = experts_of(model), logits(model), copy.deepcopy(experts_of(model).state_dict())
    for twin in (copy.deepcopy(model), pickled(model)):
        assert torch.equal(logits(twin), expected)
    for entries in (floats, state):
        experts.load_state_dict(entries)
        assert_same_bits(experts.state_dict(), state)
        assert all(experts._stack(name)[0].is_contiguous() for name in experts._weight_names)
    for name, weight in experts.unfreeze().state_dict().items():
        assert distance(weight, floats[name]) < 0.04


@every_kind
def test_checkpoints_hold_them_as_floats_that_give_the_same_fp8(tmp_path, kind):
    model = new_model(kind)
    model.save_pretrained(tmp_path / "floats")
    convert(model, freeze=True, transparent=True, min_features=0)
    config = fusedfp8.FusedFP8Config(min_features=0)
    cast_on_load = type(model).from_pretrained(tmp_path / "floats", quantization_config=config)
    model.save_pretrained(tmp_path / "fp8")
    for other in (cast_on_load, load_pretrained(tmp_path / "fp8")):
        assert_same_bits(experts_of(other).state_dict(), experts_of(model).state_dict())


def test_their_fp8_from_elsewhere_is_refused(tmp_path):
    convert(model := new_model("gpt_oss"), freeze=True, min_features=0)
    model.save_pretrained(tmp_path)
    tensors = {key: each for key, each in load_file(tmp_path / "model.safetensors").items() if "/" not in key}
    tensors |= {key: each.contiguous() for key, each in model.state_dict().items() if ".experts." in key}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="only as floats"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    "targets",
    [{"target_modules": ["q_proj", "v_proj"]}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}],
)
def test_lora_trains_over_frozen_experts(targets):
    peft = pytest.importorskip("peft")

    def gradients(freeze):
        model = build("qwen3_moe", **ALL_EXPERTS, mlp_only_layers=[])
        if freeze:
            convert(model, freeze=True, min_features=0)
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, peft.LoraConfig(**targets))
        tuned(input_ids=TOKENS, labels=TOKENS).loss.backward()
        first_layer = tuned.base_model.model.model.layers[0]
        return torch.cat([each.grad.flatten() for name, each in first_layer.named_parameters() if "lora_B" in name])

    assert 0 < distance(gradients(True), gradients(False)) < 0.25


def test_deepseek_v4_s_experts_and_grouped_projection_train(device):
    model = four_bit.build("deepseek_v4", swiglu_limit=10.0).to(device)
    x, routing = torch.randn(40, 256, device=device).bfloat16(), torch.rand(40, 4, device=device).bfloat16().topk(2)
    cases = {experts_of(model): [x, *routing[::-1]], model.model.layers[0].self_attn.o_a_proj: [x.view(5, 8, 2, 128)]}
    expected = [step(*case) for case in cases.items()]
    convert(model, min_features=0)
    for (layer, inputs), wanted in zip(cases.items(), expected):
        assert all(0 < distance(*pair) < 0.1 for pair in zip(step(layer, inputs), wanted, strict=True))
        assert layer.freeze()(*(each[:0] for each in inputs)).shape == (0, *wanted[0].shape[1:])
