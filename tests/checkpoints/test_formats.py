"""The FP8 formats whose scales are not a recipe's own."""

import json
import re

import pytest
import torch
from publishing import E4M3, FORMATS, FP8, MXFP8, apart, grouped, publish, publish_as, stored_as
from tiny_models import RAGGED, assert_all_but_the_head_is_fp8, assert_same_bits, build, distance, logits

from fusedfp8 import FusedFP8Config, Recipe, load_pretrained

WEIGHT = "model.layers.0.mlp.down_proj.weight"
LOADS = pytest.mark.parametrize(
    "load",
    [
        lambda model, folder, **options: load_pretrained(folder, **options),
        lambda model, folder, **options: type(model).from_pretrained(
            folder, quantization_config=FusedFP8Config(), **options
        ),
    ],
    ids=["ours", "transformers"],
)


@torch.no_grad()
def tensors_of(model, form, arrange=apart):
    """The FP32 model is left with the values that they stand for. No two matrices are of one size."""
    tensors = {}
    for index, (key, weight) in enumerate(arrange(model.state_dict()).items()):
        if re.search(r"(_proj|c_attn|c_fc)(\.weight)?$", key):
            stored, meant = stored_as(form, key, weight * 1.3 ** (index % 5 - 2))
            tensors |= stored
            weight.copy_(meant)
        elif key not in model.all_tied_weights_keys:
            tensors[key] = weight.clone()
    return tensors


def assert_same_values(loaded, model, underflow=0.0):
    for name, weight in model.named_parameters():
        error = (loaded.get_parameter(name).detach() - weight).abs().max()
        assert error <= underflow * weight.abs().max(), name


@LOADS
@pytest.mark.parametrize("name", FORMATS)
def test_weights_keep_their_values_and_activations_get_our_scales(tmp_path, name, load):
    model, form = build("qwen3_moe", torch.float32, **RAGGED, num_experts_per_tok=4), FORMATS[name]
    publish_as(form, tmp_path, model, tensors_of(model, form))
    loaded, found = load(model, tmp_path, dtype=torch.float32, output_loading_info=True)
    assert_all_but_the_head_is_fp8(loaded)
    assert not found["unexpected_keys"]
    # Half of FP8's smallest step, under a scale that takes the largest value to over 224.
    assert_same_values(loaded, model, 2**-10 / 224 if name == "mxfp8" else 0)
    assert distance(logits(loaded), logits(model)) < 0.08
    assert "Activations get dynamic" in str(loaded.hf_quantizer.report)


@pytest.mark.parametrize("name", ["modelopt-file", "fbgemm", "mxfp8"])
def test_a_loaded_model_saves_in_our_format(tmp_path, name):
    model, form = build("llama", torch.float32), FORMATS[name]
    publish_as(form, tmp_path, model, tensors_of(model, form))
    (loaded := load_pretrained(tmp_path)).save_pretrained(tmp_path)
    again = load_pretrained(tmp_path)
    assert_same_bits(again.state_dict(), loaded.state_dict())
    assert not again.hf_quantizer.report.notes


@pytest.mark.parametrize("name", ["static", "mxfp8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_have_scales_of_their_own(tmp_path, name, transposed):
    model, form = build("qwen3_vl_moe", torch.float32), FORMATS[name]
    tensors = tensors_of(model, form, arrange=dict)
    if transposed:
        tensors = {key: each.mT if ".experts." in key and each.ndim == 3 else each for key, each in tensors.items()}
    publish_as(form, tmp_path, model, tensors)
    assert_same_values(load_pretrained(tmp_path, dtype=torch.float32), model, 2**-10 / 224 if name == "mxfp8" else 0)


def test_a_scale_for_each_tensor_fits_any_recipe_and_conv1d(tmp_path):
    model, form, recipe = build("gpt2", torch.float32), FORMATS["static"], Recipe("token", "channel")
    publish_as(form, tmp_path, model, tensors_of(model, form))
    loaded = load_pretrained(tmp_path, dtype=torch.float32, quantization_config=FusedFP8Config(recipe))
    assert_same_values(loaded, model)
    assert loaded.transformer.h[0].mlp.c_fc.recipe == recipe


def test_mxfp8_loses_only_what_underflows(tmp_path):
    model, form = build("llama", torch.float32), FORMATS["mxfp8"]
    tensors = tensors_of(model, form)
    tensors[WEIGHT] = torch.arange(256 * 384).remainder(127).to(torch.uint8).view(FP8).view(256, 384)
    tensors[WEIGHT + form.suffix] = (120 - torch.arange(256 * 12) % 23).to(torch.uint8).view(256, 12)
    publish_as(form, tmp_path, model, tensors)
    meant = tensors[WEIGHT].float() * (tensors[WEIGHT + form.suffix].float() - 127).exp2().repeat_interleave(32, 1)
    found = load_pretrained(tmp_path, dtype=torch.float32).get_parameter(WEIGHT).detach().clone()
    normal = meant >= 2**-6 * 2**-7  # FP8's smallest normal value, under the largest scale
    assert torch.equal(found[normal], meant[normal]) and 0 < (found - meant).abs().max() <= 2**-10 * 2**-7


def test_the_scales_of_a_kv_cache_are_left_and_the_report_says_so(tmp_path):
    model, form = build("llama", torch.float32), FORMATS["modelopt-file"]
    tensors = tensors_of(model, form) | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1e-6)}
    publish_as(form._replace(config=form.config | {"kv_cache_quant_algo": "FP8"}), tmp_path, model, tensors)
    assert "The KV cache holds floats" in str(load_pretrained(tmp_path).hf_quantizer.report)


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        ("static", WEIGHT + "_scale", None, "lacks"),
        ("static", WEIGHT + "_scale", torch.ones(2, 3), r"must be \[1, 1\], not \[2, 3\]"),
        ("static", WEIGHT + "_scale", torch.tensor(1, dtype=torch.uint8), "not torch.uint8"),
        ("modelopt", WEIGHT + "_scale_2", torch.ones(()), "cannot run"),
        ("modelopt", WEIGHT.replace("weight", "pre_quant_scale"), torch.ones(384), "cannot run"),
        ("fbgemm", WEIGHT + "_scale", torch.ones(()), r"must be \[256, 1\]"),
        ("mxfp8", WEIGHT + "_scale_inv", torch.ones(256, 12), "not torch.float32"),
        ("mxfp8", WEIGHT + "_scale_inv", torch.ones(256, 3, dtype=torch.uint8), r"must be \[256, 12\]"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, key, tensor, message):
    model, form = build("llama", torch.float32, num_hidden_layers=1), FORMATS[name]
    tensors = tensors_of(model, form) | {key: tensor}
    publish_as(form, tmp_path, model, {key: each for key, each in tensors.items() if each is not None})
    with pytest.raises(ValueError, match=message) as error:
        load_pretrained(tmp_path)
    assert key in str(error.value)


@LOADS
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo must be 'FP8'; 'NVFP4'"),
        ({"quant_method": "quark"}, "quant_method must be .*; 'quark'"),
        (grouped({"type": "int", "num_bits": 4, "strategy": "group"}, None), r"weights is not supported: it is INT4"),
        (grouped({"num_bits": 4, "strategy": "group"}, None), r"weights\.num_bits must be 8; 4"),
        (grouped({"strategy": "channel"}, E4M3 | {"type": "int"}), r"input_activations\.type"),
        (MXFP8 | {"weight_block_size": [1, 16]}, "weight_block_size"),
        (MXFP8 | {"moe_quant_algo": "NVFP4"}, "moe_quant_algo"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, config, message, load):
    model = build("llama", torch.float32, num_hidden_layers=1)
    publish(tmp_path, model, tensors_of(model, FORMATS["static"]), config)
    with pytest.raises(ValueError, match=message):
        load(model, tmp_path)


@LOADS
@pytest.mark.parametrize(
    ("text", "message"),
    [("[", r"hf_quant_config\.json must hold"), (json.dumps({"quantization": {"quant_algo": "NVFP4"}}), "'NVFP4'")],
)
def test_modelopt_s_own_file_is_checked(tmp_path, text, message, load):
    model, form = build("llama", torch.float32, num_hidden_layers=1), FORMATS["modelopt-file"]
    publish_as(form, tmp_path, model, tensors_of(model, form))
    (tmp_path / "hf_quant_config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load(model, tmp_path)
