"""What a new user types, with transformers and its trainers."""

import json
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
from tiny_models import TOKENS, build, distance, frozen, logits

import fusedfp8

GROUPED_QUERIES = dict(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=1)
LAST_STEP = dict(max_steps=1, logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True)


def converted(folder):
    fusedfp8.convert(model := transformers.AutoModelForCausalLM.from_pretrained(folder), freeze=True)
    return model


def cast_on_load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=fusedfp8.FusedFP8Config())


def stored_in_fp8(folder, **options):
    converted(folder).save_pretrained(folder)
    return fusedfp8.load_pretrained(folder, **options)


@pytest.fixture
def folder(tmp_path):
    build("llama", **GROUPED_QUERIES).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("load", [converted, cast_on_load, stored_in_fp8])
@torch.no_grad()
def test_a_block_with_narrow_keys_is_transparent_and_four_launches(folder, load, fresh_compiler):
    model = load(folder)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    launches = fusedfp8.explain_fusion(model, TOKENS, use_cache=False).launches
    assert [len(each.layers) for each in launches] == [3, 1, 2, 1]


def test_loading_takes_the_keywords_of_converting(folder):
    model = stored_in_fp8(folder, transparent=False, fuse=False)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    with pytest.raises(ValueError, match="no layer that asks for fusion"):
        fusedfp8.explain_fusion(model, TOKENS)


def test_comparing_takes_the_layers_that_converting_does():
    model = build("llama", **GROUPED_QUERIES, intermediate_size=128)
    compared = fusedfp8.compare(model, TOKENS).errors
    assert set(compared) == set(fusedfp8.convert(model, freeze=True).converted) and len(compared) == 4


@pytest.mark.parametrize("load", [cast_on_load, stored_in_fp8])
def test_the_trainer_refuses_a_loaded_model_until_it_has_an_adapter(folder, load):
    model, arguments = load(folder), transformers.TrainingArguments(str(folder), **LAST_STEP)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        transformers.Trainer(model, arguments)
    assert model.float().dtype == torch.float32
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    assert transformers.Trainer(tuned, arguments).model is tuned


@pytest.mark.parametrize("built_first", [True, False])
def test_a_float_model_with_a_frozen_one_s_config_is_saved_as_floats(tmp_path, built_first):
    teacher = build("llama")
    student = type(teacher)(teacher.config) if built_first else None
    fusedfp8.convert(teacher, freeze=True)
    student = student or type(teacher)(teacher.config)
    student.eval().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert distance(logits(cast_on_load(tmp_path)), logits(student)) < 0.15
    assert teacher.model.layers[0].self_attn.config is teacher.config and teacher.config.quantization_config


def test_a_loss_that_reads_the_head_s_weight_gets_its_floats():
    """As TRL's does."""
    model = frozen("llama", tie_word_embeddings=False)
    model.lm_head = fusedfp8.FusedFP8Linear.from_linear(model.lm_head).freeze()
    hidden = model.model(TOKENS).last_hidden_state
    assert distance((hidden @ model.lm_head.weight.T).detach(), logits(model)) < 0.06


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_keeps_a_merged_fine_tune(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"][:600], return_tensors="pt").input_ids

    @torch.no_grad()
    def loss(model):
        return float(model(text, labels=text, use_cache=False).loss)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    # Trained over the floats, which is far quicker on a CPU.
    tuned = peft.get_peft_model(load(), peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW(tuned.parameters(), lr=4e-4)
    for _ in range(6):
        tuned(text, labels=text, use_cache=False).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    fusedfp8.convert(tuned, freeze=True)
    with tuned.disable_adapter():
        base = loss(tuned)
    unmerged = loss(tuned)
    tuned.merge_and_unload().save_pretrained(tmp_path)
    merged = loss(fusedfp8.load_pretrained(tmp_path))
    print(f"base {base:.3f}, with the adapter {unmerged:.3f}, merged and saved {merged:.3f}")
    assert base - unmerged > 0.3 and abs(merged - unmerged) < 0.05
