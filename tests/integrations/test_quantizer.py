"""`FusedFP8Config`, and `convert` on layers that transformers loaded in FP8."""

import copy
import json
import sys

import pytest
import torch
import transformers
from oracle import pickled
from processes import run_python
from tiny_models import CONFIGS, RAGGED, TOKENS, UNUSUAL_CONFIGS, assert_same_bits, build, frozen, logits, on_devices
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fusedfp8 import FusedFP8Config, FusedFP8Linear, Recipe, convert, load_pretrained, save_pretrained

MODELS = [*((kind, {}) for kind in CONFIGS | UNUSUAL_CONFIGS), ("qwen3_moe", RAGGED)]
SPREAD = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
SPREAD |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}


def load(folder, cls=transformers.AutoModelForCausalLM, config=None, **options):
    return cls.from_pretrained(folder, quantization_config=config or FusedFP8Config(min_features=0), **options)


@pytest.mark.parametrize("stored", ["floats", "fp8"])
@on_devices(("kind", "sizes"), MODELS, [("llama", {}), ("qwen3_moe", RAGGED)])
def test_loading_equals_converting(tmp_path, kind, sizes, stored, device):
    model = build(kind, **sizes)
    if stored == "floats":
        model.save_pretrained(tmp_path, max_shard_size="1MB")
        model = type(model).from_pretrained(tmp_path)
    report = convert(model.to(device), freeze=True, transparent=True, min_features=0)
    if stored == "fp8":
        save_pretrained(model, tmp_path, portable=False)
    loaded = load(tmp_path, type(model), device_map=device)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert [each.dtype for each in loaded.parameters()] == [each.dtype for each in model.parameters()]
    assert torch.equal(logits(loaded), logits(model))
    assert sorted(loaded.hf_quantizer.report.converted) == sorted(report.converted) and loaded.config._is_quantized


def test_its_options_and_transformers_own_apply(tmp_path):
    build("llama").save_pretrained(tmp_path / "inner")
    options = {"recipe": Recipe("token", "channel"), "skip": "up_proj", "min_features": 256}
    keywords = {"subfolder": "inner", "revision": "main", "attn_implementation": "eager", "dtype": torch.float16}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **keywords)
    convert(model, freeze=True, **options)
    config = FusedFP8Config(**options)
    for loaded in (
        load(tmp_path, config=config, **keywords),
        load_pretrained(tmp_path, quantization_config=config, **keywords),
    ):
        assert_same_bits(loaded.state_dict(), model.state_dict())
        assert loaded.config._attn_implementation == "eager" and loaded.dtype == torch.float16
    assert (
        FusedFP8Config.from_dict(json.loads(config.to_json_string())) == config == pickled(config) != FusedFP8Config()
    )


def test_load_pretrained_passes_its_keywords_on(tmp_path):
    save_pretrained(frozen("llama"), tmp_path)
    model, found = load_pretrained(tmp_path, output_loading_info=True, rms_norm_eps=0.5, device_map="auto")
    assert model.config.rms_norm_eps == 0.5 and not found["missing_keys"] and not found["unexpected_keys"]
    assert model.half().dtype == torch.float16


def test_a_loaded_model_is_copied_saved_and_adapted(tmp_path):
    peft = pytest.importorskip("peft")
    build("mixtral").save_pretrained(tmp_path)
    expected = logits(model := load(tmp_path))
    model.save_pretrained(tmp_path / "fp8")
    for twin in (copy.deepcopy(model), pickled(model), load(tmp_path / "fp8")):
        assert torch.equal(logits(twin), expected)
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    (again := load(tmp_path)).load_adapter(tmp_path / "adapter")
    for adapted in (again, load(tmp_path / "adapter")):
        assert torch.equal(logits(adapted), logits(model)) and not torch.equal(logits(model), expected)


def test_trainer_trains_an_adapter_and_resumes(tmp_path, device):
    peft = pytest.importorskip("peft")
    build("llama").save_pretrained(tmp_path)
    for steps, resume in ((2, None), (4, True)):
        model = peft.get_peft_model(load(tmp_path), peft.LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM"))
        options = {"max_steps": steps, "learning_rate": 1e-2, "logging_steps": 1, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=device == "cpu", **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in TOKENS])
        trainer.train(resume_from_checkpoint=resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 4 and losses[3] < losses[1] < losses[0]


@pytest.mark.parametrize("stored", [build, frozen])
def test_a_new_head_stays_float_and_a_base_model_loads(tmp_path, stored):
    stored("llama").save_pretrained(tmp_path)
    expected = frozen("llama").model.state_dict()
    classifier = load(tmp_path, transformers.AutoModelForSequenceClassification)
    assert type(classifier.score) is torch.nn.Linear and classifier.score.weight.isfinite().all()
    assert_same_bits(classifier.model.state_dict(), expected)
    assert_same_bits(load(tmp_path, transformers.AutoModel).state_dict(), expected)


def test_floats_load_from_a_pickle_or_a_state_dict(tmp_path):
    model, expected = build("llama"), frozen("llama").state_dict()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_bits(load(tmp_path).state_dict(), expected)
    given = type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), quantization_config=FusedFP8Config(min_features=0)
    )
    assert_same_bits(given.state_dict(), expected)


@pytest.mark.parametrize("kind", ["qwen3_moe", "zamba2"])
def test_a_dequantized_model_has_floats_and_keeps_its_ties(tmp_path, kind):
    (plain := build(kind)).save_pretrained(tmp_path)
    model = load(tmp_path)
    expected = logits(model)
    assert torch.equal(logits(model.dequantize()), expected) and model.num_parameters() == plain.num_parameters()
    model.save_pretrained(tmp_path)
    assert_same_bits(type(plain).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_pipeline_generates(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("llama").save_pretrained(tmp_path)
    options = {"quantization_config": FusedFP8Config(min_features=0)}
    pipe = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=options, device="cpu")
    expected = frozen("llama").generate(TOKENS[:1, :3], max_new_tokens=4, do_sample=False)[0].tolist()
    assert isinstance(pipe.model.model.layers[0].mlp.up_proj, FusedFP8Linear)
    assert (
        pipe("w3 w4 w5", max_new_tokens=4, do_sample=False, return_tensors=True)[0]["generated_token_ids"] == expected
    )


@pytest.mark.parametrize("stored", [build, frozen])
@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("qwen3_moe", RAGGED)])
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_a_model_is_spread_over_devices(tmp_path, kind, sizes, stored, offload_buffers, device):
    stored(kind, **sizes).save_pretrained(tmp_path)
    places = {
        name: 0 if device == "cuda" and name != "model.layers.0" and at == "cpu" else at for name, at in SPREAD.items()
    }
    model = load(tmp_path, device_map=places, offload_folder=tmp_path / "offload", offload_buffers=offload_buffers)
    whole = load(tmp_path, device_map=device)
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    assert all(torch.equal(logits(model), logits(whole)) for _ in range(2))
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(load_pretrained(tmp_path / "again").state_dict(), whole.state_dict())


def test_an_automatic_map_counts_one_byte_a_weight(tmp_path):
    (model := build("llama", num_hidden_layers=8)).save_pretrained(tmp_path)
    room = {"cpu": int(0.75 * model.get_memory_footprint())}
    assert not any(each.is_meta for each in load(tmp_path, device_map="auto", max_memory=room).parameters())


PEAK = """
import re, sys, transformers, fusedfp8
def memory(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def load(folder):
    config = fusedfp8.FusedFP8Config(min_features=0)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
load(sys.argv[1])  # for its imports
before = memory("VmRSS")
model = load(sys.argv[2])
print(memory("VmHWM") - before, sum(each.nbytes for each in model.state_dict().values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_fp8_model_and_one_shard(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "small")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "moe_intermediate_size": 512, "num_experts": 16}
    with torch.device("meta"):
        large = build("qwen3_moe", **sizes, num_hidden_layers=3)
    large.to_empty(device="cpu").save_pretrained(tmp_path / "large", max_shard_size="32MB")
    peak, model = map(int, run_python("-c", PEAK, tmp_path / "small", tmp_path / "large").split())
    assert peak < model + 32e6


@pytest.mark.parametrize("arguments", [{"skip": 3}, {"recipe": "block"}, {"min_features": -1}, {"fuse": "yes"}])
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} must"):
        FusedFP8Config(**arguments)


@pytest.mark.parametrize("options", [{"recipe": Recipe("token", "channel")}, {"skip": "q_proj"}])
def test_an_option_that_contradicts_an_fp8_checkpoint_is_refused(tmp_path, options):
    save_pretrained(frozen("llama"), tmp_path)
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        load(tmp_path, config=FusedFP8Config(**options))


def test_converting_nothing_gives_a_warning(tmp_path):
    build("llama", hidden_size=128).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"(?s)converted nothing.*min_features=0"):
        model = load(tmp_path, config=FusedFP8Config())
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "again")), logits(build("llama", hidden_size=128)))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("recipe", [Recipe(), Recipe(power_of_two=True), Recipe("token", "channel")], ids=repr)
def test_convert_takes_layers_that_transformers_loaded_in_fp8(tmp_path, kind, recipe, monkeypatch):
    if recipe.weights == "channel":
        pytest.importorskip("compressed_tensors")
    model = build(kind)
    # transformers dequantizes compressed-tensors' experts as it loads them.
    skip = "experts" if (kind, recipe.weights) == ("mixtral", "channel") else ()
    report = convert(model, freeze=True, recipe=recipe, min_features=0, skip=skip)
    save_pretrained(model, tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *arguments, **options: None)
    stock = type(model).from_pretrained(tmp_path)
    assert convert(stock, transparent=True).converted == report.converted
    assert stock.model.layers[0].self_attn.q_proj.recipe == recipe
    if recipe.weights == "block":  # the other reader rounds scales to the model's dtype
        assert_same_bits(stock.state_dict(), model.state_dict())
        assert torch.equal(logits(stock), logits(model))
    stock.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load_pretrained(tmp_path / "again")), logits(stock))
    torch.testing.assert_close(logits(stock), logits(model), atol=0.1, rtol=0)


def test_experts_with_a_forward_pass_of_their_own_are_in_the_report():
    model = build("llama4_text")
    experts = model.model.layers[0].feed_forward.experts
    experts.__class__ = type("OwnExperts", (type(experts),), {})
    report = convert(model, freeze=True, min_features=0)
    assert "OwnExperts" in report.left["model.layers.0.feed_forward.experts"] and report.share < 0.5
    assert "feed_forward.experts" in str(report).splitlines()[1]


@pytest.mark.hub
def test_a_model_from_the_hub_is_cast_as_it_loads():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert len(str(convert(model, freeze=True)).splitlines()) < 12
    convert(model, freeze=True, min_features=0)
    assert_same_bits(load(name, revision="main").state_dict(), model.state_dict())
