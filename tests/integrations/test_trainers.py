"""Compiled steps under transformers' activation checkpointing, and the recipes of docs/trainers.md."""

import copy
import os
import re
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState
from fusing import Launches, converted
from processes import ROOT
from tiny_models import ALL_EXPERTS, TOKENS, build, distance

from fusedfp8._fusion.dry_run import fusing_backend

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.* is deprecated")
SMALL = dict(num_hidden_layers=1, hidden_size=128, intermediate_size=128)
NEAR = 0.08  # two FP8 steps that round differently


@pytest.fixture(autouse=True)
def quick_compiler(fresh_compiler, monkeypatch):
    """Trainers ask for Inductor, and get its graph passes. They also leave their settings in the whole process."""
    compile = torch.compile

    def without_code_generation(model, backend="inductor", mode=None, **options):
        return compile(model, backend=fusing_backend if backend == "inductor" else backend, **options)

    monkeypatch.setattr(torch, "compile", without_code_generation)
    AcceleratorState._reset_state(True)
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(True)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))


def gradients_of(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}


def step(model, run):
    loss = run(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss
    loss.backward()
    return loss.item(), gradients_of(model)


def assert_same_step(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=0.003)
    assert actual[1].keys() == expected[1].keys() != set()
    assert max(distance(actual[1][name], each) for name, each in expected[1].items()) < NEAR


def forward_passes(launches):
    """The launches that join Q, K and V. A checkpointed block has two."""
    return sum(len(call.weights) == 3 and not call.training.gradient for call in launches.calls)


@pytest.mark.parametrize(("lora", "reentrant"), [(False, False), (False, True), (True, True)])
def test_a_checkpointed_block_is_fused_in_one_graph(lora, reentrant):
    model = build("llama", attention_bias=False, **SMALL).train()
    plain = with_lora(converted(model)) if lora else converted(model, freeze=False)
    if lora:
        model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if not lora:  # either order must work
        model = converted(model, freeze=False)
    with Launches() as launches:
        actual = step(model, torch.compile(model, fullgraph=True))
    assert forward_passes(launches) == 2 and "fused 2" in launches.in_words()
    assert_same_step(actual, step(plain, plain))


def test_trl_s_defaults_fuse_lora_on_an_moe_with_an_auxiliary_loss(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(96)}, "3"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    texts = datasets.Dataset.from_dict({"input_ids": [TOKENS[0].tolist(), TOKENS[1, :9].tolist()]})
    model = with_lora(
        converted(build("qwen3_moe", **SMALL, **ALL_EXPERTS, mlp_only_layers=[], router_aux_loss_coef=1.0))
    )

    def train(model, **options):
        gradients = {}

        class Noting(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                gradients.update(gradients_of(model))

        arguments = trl.SFTConfig(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", max_grad_norm=0, **options)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=texts, processing_class=tokenizer, callbacks=[Noting])
        return trainer.train().training_loss, gradients

    expected = train(copy.deepcopy(model), gradient_checkpointing=False)
    with Launches() as launches:
        assert_same_step(train(model, torch_compile=True), expected)
    assert forward_passes(launches) == 2


@pytest.mark.parametrize("fuse", [None, False, True], ids=["floats", "unfused", "fused"])
def test_only_a_compiled_block_that_fuses_skips_its_side_effects_in_the_backward_pass(fuse):
    converted(torch.nn.Sequential(torch.nn.Linear(16, 16)))  # so the patches are in place
    model, calls = build("llama", **SMALL).train(), []
    model = model if fuse is None else converted(model, freeze=False)
    model.gradient_checkpointing_enable()
    model = converted(model, freeze=False, fuse=False) if fuse is False else model
    assert model.get_input_embeddings().requires_grad_(False)(TOKENS).requires_grad
    model.disable_input_require_grads()
    assert not model.get_input_embeddings()(TOKENS).requires_grad

    block, x = model.model.layers[0], torch.randn(1, 4, 128).bfloat16().requires_grad_()
    block.input_layernorm.register_forward_hook(lambda *_: calls.append(None))
    rotation = model.model.rotary_emb(x, torch.arange(4)[None])
    for run, expected in ((block, 2), (torch.compile(block, backend="eager"), 1 if fuse else 2)):
        calls.clear()
        run(x, position_embeddings=rotation).sum().backward()
        assert len(calls) == expected


def test_the_recipes_run_fused():
    pytest.importorskip("lightning")
    snippets, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text("utf-8"), re.S), {}
    found = []
    for snippet in snippets:
        AcceleratorState._reset_state(True)
        with Launches() as launches, mock.patch.dict(os.environ):
            exec(snippet, names)
        found.append(launches)
    assert forward_passes(found[0]) == 2 * 3  # three epochs
    assert [each.in_words().count("fused 1 bias") for each in found[1:]] == [2, 2]  # the GELU, in two batches
