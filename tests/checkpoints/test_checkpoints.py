"""`load_pretrained` and `save_pretrained`."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    CONFIGS,
    RAGGED,
    assert_all_but_the_head_is_fp8,
    assert_same_bits,
    build,
    distance,
    frozen,
    logits,
    own_save,
)
from torch.testing._internal.distributed.fake_pg import FakeStore

from fusedfp8 import FP8Tensor, Recipe, convert, load_pretrained, quantize_weight, save_pretrained
from fusedfp8._checkpoints.scheme import anchored
from fusedfp8._modules.frozen_layers import frozen_recipes

DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = [*((kind, {}) for kind in CONFIGS), ("qwen3_moe", RAGGED)]
WEIGHT, EXPERT = "model.layers.0.mlp.down_proj.weight", "model.layers.1.mlp.experts.2.up_proj.weight"


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write(folder, tensors):
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def publish(folder, kind="qwen3_moe", scale_dtype=torch.float32, **sizes):
    """As a publisher does it: each stored projection is quantized by itself."""
    build(kind, **sizes).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if re.search(r"(proj\w*|w\d)\.weight$", key)]:
        weight = quantize_weight(tensors[key])
        tensors[key], tensors[key + "_scale_inv"] = weight.data, weight.scale.to(scale_dtype)
    write(folder, tensors)
    edit_config(folder, quantization_config=DEEPSEEK)
    return tensors


@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_a_saved_model_loads_bit_for_bit(tmp_path, kind, sizes, device):
    model = frozen(kind, **sizes).to(device)
    model.generation_config.max_new_tokens = 7
    save_pretrained(model, tmp_path, max_shard_size="1MB")
    loaded = load_pretrained(tmp_path, device=device)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert torch.equal(logits(loaded), logits(model))
    assert type(loaded) is type(model) and loaded.generation_config.max_new_tokens == 7
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
@pytest.mark.parametrize(("kind", "sizes"), [("qwen3_moe", RAGGED), ("mixtral", {}), ("deepseek_v3", {})])
def test_a_published_checkpoint_is_not_requantized(tmp_path, kind, sizes, scale_dtype):
    published = publish(tmp_path / "in", kind, scale_dtype, **sizes)
    model = load_pretrained(tmp_path / "in")
    assert_all_but_the_head_is_fp8(model)
    save_pretrained(model, tmp_path / "out", portable=sizes != RAGGED)
    widened = {key: tensor.float() if key.endswith("_scale_inv") else tensor for key, tensor in published.items()}
    assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), widened)


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3_moe", RAGGED), ("mixtral", {})])
def test_loading_equals_converting_the_original(tmp_path, kind, sizes):
    publish(tmp_path, kind, **sizes)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), frozen(kind, **sizes).state_dict())


def test_a_left_layer_s_name_does_not_hide_a_frozen_one():
    in_fp8 = ["mlp.gate_proj", "mlp.up"]
    assert [anchored(name, in_fp8) for name in ("mlp.gate", "up", "mlp.down")] == ["mlp.gate$", "up$", "mlp.down"]


def test_a_model_saves_over_its_own_checkpoint(tmp_path):
    publish(tmp_path)
    model = load_pretrained(tmp_path)
    expected = logits(model)
    save_pretrained(model, tmp_path)
    assert torch.equal(logits(model), expected) and torch.equal(logits(load_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("sizes", [("50GB", "300KB"), ("300KB", "50GB"), ("200KB", 500_000)])
def test_a_save_replaces_a_checkpoint_that_was_sharded_differently(tmp_path, sizes):
    model, used, fresh = frozen("llama"), tmp_path / "used", tmp_path / "fresh"
    build("llama").save_pretrained(used, max_shard_size=sizes[0])
    (used / "adapter_model.safetensors").touch()
    for folder in (used, fresh):
        save_pretrained(model, folder, max_shard_size=sizes[1])
    assert {each.name for each in used.iterdir()} ^ {each.name for each in fresh.iterdir()} == {
        "adapter_model.safetensors"
    }
    assert_same_bits(load_pretrained(used).state_dict(), model.state_dict())


def test_another_rank_s_save_leaves_the_first_rank_s_files(tmp_path):
    save_pretrained(model := frozen("llama"), tmp_path)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        save_pretrained(model, tmp_path)
    finally:
        torch.distributed.destroy_process_group()
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def disk_is_full(*arguments, **options):
        raise OSError("no space left")

    build("llama").save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", disk_is_full)
    with pytest.raises(OSError, match="no space left"):
        save_pretrained(frozen("llama"), tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("wrap", [torch.compile, lambda model: torch.nn.ModuleDict({"policy": model})])
def test_a_model_that_is_frozen_through_a_wrapper_saves_itself(tmp_path, wrap):
    convert(wrap(model := build("mixtral")), freeze=True, min_features=0)
    model.save_pretrained(tmp_path)
    assert model.config.quantization_config == frozen("mixtral").config.quantization_config
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())


def test_layers_that_were_left_load_as_floats(tmp_path):
    model = build("mixtral")
    convert(model, freeze=True, min_features=0, skip=["q_proj", "0.mlp"])
    save_pretrained(model, tmp_path)
    loaded = load_pretrained(tmp_path)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert "model.layers.0.mlp.experts" in loaded.config.quantization_config["modules_to_not_convert"]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_stock_transformers_reads_a_saved_model(tmp_path, kind):
    model = frozen(kind)
    save_pretrained(model, tmp_path)
    scheme = transformers.FineGrainedFP8Config(dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=scheme)
    ours = model.state_dict()
    for key, tensor in stock.state_dict().items():
        scale = ours.get(key + "_scale_inv")
        expected = ours[key] if scale is None else FP8Tensor(ours[key], scale).dequantize()
        torch.testing.assert_close(tensor.float(), expected.float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_the_model_s_own_save_keeps_the_scales_meaning(tmp_path, kind, sizes):
    model = frozen(kind, **sizes)
    model.save_pretrained(tmp_path)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())


def compress(folder, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = build("llama")
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.uniform_(3e-4, 6e-4)
            if preset.startswith("MX"):
                module.weight_scale.data.log2_().round_().exp2_()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(("preset", "recipe"), [("FP8_BLOCK", Recipe()), ("FP8_DYNAMIC", Recipe("token", "channel"))])
def test_a_compressed_tensors_checkpoint_loads_as_stored(tmp_path, preset, recipe):
    compress(tmp_path, preset)
    model, stored = load_pretrained(tmp_path), load_file(tmp_path / "model.safetensors")
    assert_all_but_the_head_is_fp8(model)
    expected = {WEIGHT: stored[WEIGHT], WEIGHT + "_scale_inv": stored[WEIGHT + "_scale"].float()}
    assert_same_bits({key: model.state_dict()[key] for key in expected}, expected)
    assert frozen_recipes(model) == [recipe]
    assert distance(logits(model), logits(build("llama"))) < 0.12


@pytest.mark.parametrize("preset", ["FP8", "MXFP8", "MXFP8A16"])
def test_compressed_tensors_other_fp8_presets_keep_their_values(tmp_path, preset):
    compress(tmp_path, preset)
    model, stored = load_pretrained(tmp_path), load_file(tmp_path / "model.safetensors")
    assert_all_but_the_head_is_fp8(model)
    scale = stored[WEIGHT + "_scale"].float()
    scale = scale if preset == "FP8" else (scale - 127).exp2().repeat_interleave(32, 1)
    assert torch.equal(model.get_parameter(WEIGHT), (stored[WEIGHT].float() * scale).bfloat16())
    assert distance(logits(model), logits(build("llama"))) < 0.12


def test_ue8m0_rounds_the_activations_scales_too(tmp_path):
    publish(tmp_path, scale_dtype=torch.float8_e8m0fnu)
    edit_config(tmp_path, quantization_config=DEEPSEEK | {"scale_fmt": "ue8m0"})
    assert frozen_recipes(load_pretrained(tmp_path)) == [Recipe(power_of_two=True)]


@pytest.mark.parametrize(("kind", "sizes"), [("gpt2", {}), ("qwen3_moe", RAGGED)])
@pytest.mark.parametrize(
    "recipe",
    [Recipe(block_k=256, power_of_two=True), Recipe("token", "channel"), Recipe("token", "channel", 256, True)],
    ids=repr,
)
@pytest.mark.parametrize("save", [save_pretrained, own_save], ids=["ours", "own"])
def test_every_recipe_saves_and_loads(tmp_path, kind, sizes, recipe, save):
    model = build(kind, **sizes)
    expected = logits(model)
    convert(model, freeze=True, recipe=recipe, min_features=0)
    assert 0 < distance(logits(model), expected) < 0.12
    save(model, tmp_path)
    loaded = load_pretrained(tmp_path)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert frozen_recipes(loaded) == [recipe] and torch.equal(logits(loaded), logits(model))


def test_stock_transformers_reads_a_model_with_a_scale_for_each_channel(tmp_path):
    pytest.importorskip("compressed_tensors")
    convert(model := build("llama"), freeze=True, recipe=Recipe("token", "channel"), min_features=0)
    save_pretrained(model, tmp_path)
    assert distance(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.12


def test_a_mixture_of_recipes_is_neither_saved_nor_loaded(tmp_path):
    convert(model := build("llama"), freeze=True, min_features=0, skip="mlp")
    convert(model, freeze=True, min_features=0, recipe=Recipe(power_of_two=True))
    for save in (save_pretrained, type(model).save_pretrained):
        with pytest.raises(ValueError, match="must have one recipe"):
            save(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=[type(model).__name__])
    with pytest.raises(ValueError, match="weight_block_size"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (WEIGHT + "_scale_inv", None, "lacks"),
        (EXPERT + "_scale_inv", None, "lacks"),
        (EXPERT, None, "lacks"),
        ("model.norm.weight", None, "lacks"),
        (WEIGHT + "_scale_inv", lambda scale: scale.T.contiguous(), r"must be \[2, 3\], not \[3, 2\]"),
        (WEIGHT + "_scale_inv", lambda scale: scale.int(), "not torch.int32"),
        (EXPERT, lambda weight: weight[:64], r"must be \[128, 256\]"),
        (WEIGHT, lambda weight: weight.bfloat16(), "not torch.bfloat16"),
        (WEIGHT, lambda weight: weight.view(torch.float8_e5m2), "not torch.float8_e5m2"),
        ("model.norm.weight", lambda weight: weight[:5], r"must be \[256\], not \[5\]"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, key, change, message):
    tensors = publish(tmp_path)
    tensor = tensors.pop(key)
    write(tmp_path, tensors | ({key: change(tensor)} if change else {}))
    with pytest.raises(ValueError, match=message) as error:
        load_pretrained(tmp_path)
    assert key in str(error.value)


def test_an_fp8_tensor_outside_a_layer_is_refused(tmp_path):
    tensors, key = publish(tmp_path), "model.embed_tokens.weight"
    table = quantize_weight(tensors[key])
    write(tmp_path, tensors | {key: table.data, key + "_scale_inv": table.scale})
    with pytest.raises(ValueError, match=f"{key}_scale_inv scales a tensor"):
        load_pretrained(tmp_path)


def test_deepseek_s_extra_prediction_layer_is_ignored(tmp_path):
    tensors = publish(tmp_path, "deepseek_v3")
    extra = {key.replace("layers.1.", "layers.61."): tensor for key, tensor in tensors.items() if "layers.1." in key}
    expected = logits(load_pretrained(tmp_path))
    write(tmp_path, tensors | extra)
    assert torch.equal(logits(load_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": None}, "no quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        ({"quantization_config": DEEPSEEK | {"weight_block_size": [64, 64]}}, "weight_block_size"),
        ({"quantization_config": DEEPSEEK | {"activation_scheme": "calibrated"}}, "activation_scheme"),
        ({"quantization_config": DEEPSEEK | {"scale_fmt": "e4m3"}}, "scale_fmt"),
        ({"architectures": ["AutoConfig"]}, "architectures"),
    ],
)
def test_an_unsupported_config_is_named(tmp_path, changes, message):
    publish(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path)


def test_bad_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        load_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load_pretrained(tmp_path)
    publish(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load_pretrained(tmp_path)
    file.unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {WEIGHT: "../other"}}))
    with pytest.raises(ValueError, match="in its own folder"):
        load_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(ValueError, match="must be JSON with a weight_map"):
        load_pretrained(tmp_path)
    build("qwen3_moe").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=DEEPSEEK)
    with pytest.raises(ValueError, match="no FP8 weight"):
        load_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"^device must"):
        load_pretrained(tmp_path, device="auto")


def test_a_refused_save_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match="must have a frozen layer"):
        save_pretrained(build("llama"), tmp_path / "out")
    with pytest.raises(TypeError, match="must be a transformers model"):
        save_pretrained(torch.nn.Linear(1, 1), tmp_path / "out")
    for size in ("1GiB", "-1GB"):
        with pytest.raises(ValueError, match=r"^max_shard_size must"):
            save_pretrained(frozen("llama"), tmp_path / "out", max_shard_size=size)
    assert list(tmp_path.iterdir()) == []
