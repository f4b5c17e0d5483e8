"""`convert` and `register_experts` on transformers models."""

import copy
import functools
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from oracle import pickled
from tiny_models import (
    ALL_EXPERTS,
    CONFIGS,
    RAGGED,
    TOKENS,
    assert_all_but_the_head_is_fp8,
    assert_same_bits,
    build,
    distance,
    frozen,
    logits,
)
from torch._dynamo.utils import counters
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import fusedfp8
from fusedfp8 import FusedFP8Experts, convert
from fusedfp8._bench.recipes import RECIPES
from fusedfp8._modules.freezable import Freezable

# An FP8 layer is about 4% from its float self, and these models chain several.
FP8_DISTANCE = 0.12


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_frozen_model_stays_close_and_generates(kind, device):
    model = build(kind, **ALL_EXPERTS).to(device)
    expected = logits(model)
    assert convert(model, freeze=True, min_features=0).left == {"lm_head": "the output head"}
    assert_all_but_the_head_is_fp8(model)
    assert 0 < distance(logits(model), expected) < FP8_DISTANCE
    prompt = TOKENS.to(device)
    out = model.generate(prompt, max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    assert out.sequences.shape == (2, 15)
    assert distance(out.logits[0].cpu(), expected[:, -1]) < FP8_DISTANCE


@pytest.mark.parametrize("kind", CONFIGS)
def test_freezing_changes_no_bit_of_the_output(kind):
    model = build(kind).requires_grad_(False)
    convert(model, min_features=0)
    assert torch.equal(logits(model), logits(frozen(kind)))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("sizes", [{}, RAGGED])
@torch.no_grad()
def test_experts_compute_what_transformers_does(activation, sizes):
    model = build("qwen3_moe", hidden_act=activation, **sizes)
    experts = model.model.layers[1].mlp.experts
    inputs = 4 * torch.randn(9, model.config.hidden_size).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    expected = experts(*inputs)
    convert(model, freeze=True, min_features=0)
    assert distance(experts(*inputs), expected) < 0.08


@pytest.mark.parametrize(
    ("changes", "flags", "freeze", "reason"),
    [
        ({"hidden_act": "relu"}, {}, True, "not ReLU"),
        ({}, {"has_bias": True}, True, "lack gate_up_proj_bias"),
        ({}, {"is_concatenated": False}, True, "gate of their own"),
        ({}, {"has_post_expert_norm": True}, False, "has_post_expert_norm=True"),
        ({}, {"_apply_gate": torch.relu}, True, "gate of their own"),
    ],
)
def test_experts_are_left_with_their_reason(changes, flags, freeze, reason):
    model, name = build("qwen3_moe", **changes), "model.layers.1.mlp.experts"
    vars(model.get_submodule(name)).update(flags)
    assert reason in convert(model, freeze=freeze, min_features=0).left[name]
    assert not isinstance(model.get_submodule(name), FusedFP8Experts)


def test_the_registered_implementation_equals_converted_experts():
    registered, converted = build("mixtral"), build("mixtral")
    fusedfp8.register_experts()
    registered.set_experts_implementation("fusedfp8")
    convert(converted, freeze=True, min_features=0, skip="self_attn")
    assert torch.equal(logits(registered), logits(converted))
    registered.model.layers[0].mlp.experts.is_transposed = True
    with pytest.raises(ValueError, match="is_transposed=True"):
        logits(registered)


@pytest.mark.parametrize(("kind", "sizes"), [("gpt2", {}), ("mixtral", {}), ("qwen3_moe", RAGGED)])
@pytest.mark.parametrize("as_fp8", [False, True])
def test_new_weights_load_in_place(kind, sizes, as_fp8):
    model, newer = frozen(kind, **sizes), build(kind, **sizes, initializer_range=0.05)
    places = {name: (tensor.data_ptr(), tensor.stride()) for name, tensor in model.state_dict().items()}
    floats = copy.deepcopy(newer.state_dict())
    convert(newer, freeze=True, min_features=0)
    model.load_state_dict(newer.state_dict() if as_fp8 else floats)
    assert_same_bits(model.state_dict(), newer.state_dict())
    assert places == {name: (tensor.data_ptr(), tensor.stride()) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_a_frozen_model_survives_copies_and_casts(kind):
    model = frozen(kind)
    for twin in (copy.deepcopy(model), pickled(model)):
        assert torch.equal(logits(twin), logits(model))
    weights = {name: tensor for name, tensor in model.state_dict().items() if tensor.element_size() != 2}
    assert_same_bits({name: model.half().state_dict()[name] for name in weights}, weights)


def test_a_wrapped_model_keeps_its_head():
    classifier = transformers.LlamaForSequenceClassification(build("llama").config)
    report = convert(torch.nn.ModuleDict({"critic": classifier}), min_features=0)
    assert report.left == {"critic.score": "the output head"}


def test_a_frozen_conv1d_lies_as_the_kernel_reads_it():
    assert frozen("gpt2").transformer.h[0].mlp.c_fc.state_dict()["weight"].T.is_contiguous()


def test_a_frozen_model_compiles_whole():
    model = frozen("qwen3_moe")
    with torch.no_grad():
        out = torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS).logits
    assert distance(out, logits(model)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("kind", CONFIGS)
def test_the_kernels_give_the_reference_s_logits(kind):
    # A last bit can move a later layer's cast by a step, so whole models agree only to a part of FP8's error.
    model = frozen(kind, **ALL_EXPERTS)
    expected, unquantized = logits(model), logits(build(kind, **ALL_EXPERTS))
    assert distance(logits(model.cuda()), expected) < distance(expected, unquantized)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", CONFIGS)
def test_each_layer_of_a_model_gives_the_reference_s_rows(kind):
    reference, checked = frozen(kind), []
    model = copy.deepcopy(reference).cuda()

    def check(twin, layer, inputs, out):
        expected = twin(*(each.cpu() for each in inputs)).float()
        # Experts cast again between their GEMMs, where a last bit of the amax rounds a whole block anew.
        bound = 0.06 if isinstance(layer, FusedFP8Experts) else 0.01
        checked.append(((out.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max() / bound)

    layers = [pair for pair in zip(model.modules(), reference.modules()) if isinstance(pair[0], Freezable)]
    for layer, twin in layers:
        layer.register_forward_hook(functools.partial(check, twin))
    logits(model)
    assert len(checked) == len(layers) and max(checked) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_compiled_generation_with_a_static_cache_follows_eager(kind, fresh_compiler):
    model, options = frozen(kind, **ALL_EXPERTS).cuda(), {"return_dict_in_generate": True, "output_logits": True}
    counters.clear()
    compiled = transformers.CompileConfig(fullgraph=True)
    out = model.generate(
        TOKENS.cuda(),
        max_new_tokens=5,
        min_new_tokens=5,
        cache_implementation="static",
        compile_config=compiled,
        **options,
    )
    assert counters["stats"]["unique_graphs"] > 0
    with torch.no_grad():
        expected = model(out.sequences[:, :-1]).logits[:, -5:]
    assert distance(torch.stack(out.logits, 1), expected) < FP8_DISTANCE / 2


def test_transformers_own_fp8_experts_run_through_the_registered_implementation():
    ours, inputs = frozen("mixtral"), (torch.randn(9, 256).bfloat16(), torch.randint(5, (9, 2)), torch.rand(9, 2))
    stock = replace_with_fp8_linear(build("mixtral"), ["lm_head"], transformers.FineGrainedFP8Config())
    ours, experts = (each.model.layers[0].mlp.experts for each in (ours, stock))
    experts.load_state_dict(ours.state_dict(), assign=True)
    fusedfp8.register_experts()
    stock.set_experts_implementation("fusedfp8")
    with torch.no_grad():
        assert torch.equal(experts(*inputs), ours(*inputs))
        experts.activation_scheme = "static"
        with pytest.raises(ValueError, match="activation_scheme"):
            experts(*inputs)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_lora_step_follows_the_float_model_s(device, freeze):
    peft, gradients = pytest.importorskip("peft"), []
    for in_fp8 in (False, True):
        model, tokens = build("llama").to(device), TOKENS.to(device)
        if in_fp8:
            convert(model, freeze=freeze, min_features=0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        trained = [each for each in model.parameters() if each.requires_grad]
        before = model(tokens, labels=tokens).loss
        before.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in trained]))
        torch.optim.AdamW(trained, lr=1e-3).step()
        assert model(tokens, labels=tokens).loss < before
    assert 0 < distance(gradients[1], gradients[0]) < 1.5 * FP8_DISTANCE


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_trainer_steps_lower_the_loss(tmp_path, kind, device):
    model = build(kind, torch.float32)
    report = convert(model, min_features=0)
    assert list(report.left) == ["lm_head"]
    options = {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=device == "cpu", gradient_checkpointing=True, **options
    )
    before = {name: each.detach().clone() for name, each in model.named_parameters() if each.ndim > 1}
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
    assert not any(torch.equal(model.get_parameter(name).cpu(), weight) for name, weight in before.items())


FLOAT_LOSSES = {}


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        pytest.param("openai-community/gpt2", "block", marks=pytest.mark.slow),
        *(
            pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", recipe, marks=[pytest.mark.slow] * (recipe != "block"))
            for recipe in RECIPES
        ),
    ],
)
@torch.no_grad()
def test_a_real_model_keeps_its_loss(name, recipe):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"][:3000], return_tensors="pt").input_ids
    if name not in FLOAT_LOSSES:
        FLOAT_LOSSES[name] = model(text, labels=text).loss
    before = FLOAT_LOSSES[name]
    assert list(convert(model, freeze=True, recipe=RECIPES[recipe], min_features=0).left) == ["lm_head"]
    assert_all_but_the_head_is_fp8(model)
    after = model(text, labels=text).loss
    print(name, recipe, text.shape, float(before), float(after))
    assert 0 < abs(after / before - 1) < 0.02
    assert model.generate(text[:, :8], max_new_tokens=3, min_new_tokens=3).shape == (1, 11)
