"""gpt-oss and DeepSeek-V4 as they are published, against transformers' own dequantization."""

import sys

import four_bit
import publishing
import pytest
import torch
import transformers
from four_bit import dequantized_by_transformers
from processes import run_python
from safetensors.torch import load_file
from tiny_models import assert_same_bits, distance, logits

from fusedfp8 import FusedFP8Config, load_pretrained, precompile
from fusedfp8._checkpoints.formats import read_scheme
from fusedfp8._cli.main import main
from fusedfp8._modules.frozen_layers import frozen_layers

every_kind = pytest.mark.parametrize("kind", four_bit.CONFIGS)
GPT_OSS, DEEPSEEK = "model.layers.1.mlp.experts.", "layers.1.ffn.experts.2."


@every_kind
def test_the_weights_are_transformers_own_and_so_are_the_logits(tmp_path, kind, device):
    four_bit.publish(tmp_path, kind)
    model, info = load_pretrained(tmp_path, device=device, output_loading_info=True)
    assert not any(info.values())
    reference = dequantized_by_transformers(tmp_path)
    for name, weight in reference.named_parameters():
        assert torch.equal(model.get_parameter(name).float().cpu(), weight), name
    errors = {}
    for name, layer in frozen_layers(model).items():  # each on the reference's own input

        def compare(_, inputs, output, name=name, layer=layer):
            errors[name] = distance(layer(*(each.to(device) for each in inputs)).cpu(), output)

        reference.get_submodule(name).register_forward_hook(compare)
    assert distance(logits(model), logits(reference)) < {"gpt_oss": 0.08, "deepseek_v4": 0.12}[kind]
    assert errors.keys() == frozen_layers(model).keys() and max(errors.values()) < 0.06
    assert model.model.layers[0].mlp.experts.down_proj.fp8_data.dtype == torch.uint8


@every_kind
def test_the_config_and_raw_weights_give_the_same_model(tmp_path, kind):
    four_bit.publish(tmp_path, kind)
    expected = load_pretrained(tmp_path)
    by_config = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FusedFP8Config())
    for model in (by_config, load_pretrained(tmp_path, transparent=False)):
        assert_same_bits(model.state_dict(), expected.state_dict())
        assert torch.equal(logits(model), logits(expected))


@every_kind
def test_a_save_is_the_published_checkpoint(tmp_path, kind):
    published = four_bit.publish(source := tmp_path / "source", kind)
    model = load_pretrained(source)
    model.save_pretrained(saved := tmp_path / "saved")
    assert_same_bits(load_file(saved / "model.safetensors"), published)
    assert torch.equal(logits(load_pretrained(saved)), logits(model))
    assert torch.equal(*(logits(dequantized_by_transformers(each)) for each in (source, saved)))


@every_kind
def test_precompile_needs_only_the_config(tmp_path, monkeypatch, stub_compiler, kind):
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path / "cache"))
    four_bit.publish(tmp_path, kind)
    model = load_pretrained(tmp_path, dtype=torch.bfloat16, fuse=False)
    (tmp_path / "model.safetensors").unlink()
    main(["precompile", str(tmp_path), "--no-fuse"])
    kernels, missing = precompile(model)
    assert kernels and not missing


def test_a_prediction_layer_is_ignored(tmp_path):
    tensors = four_bit.publish(tmp_path, "deepseek_v4")
    expected = logits(load_pretrained(tmp_path))
    tensors |= {key.replace("layers.", "mtp."): each for key, each in tensors.items() if key.startswith("layers.0.")}
    publishing.write(tmp_path / "model.safetensors", tensors)
    assert torch.equal(logits(load_pretrained(tmp_path)), expected)


PEAK = """
import re, sys, fusedfp8
def memory(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
fusedfp8.load_pretrained(sys.argv[1])  # for its imports
before = memory("VmRSS")
model = fusedfp8.load_pretrained(sys.argv[2])
state = model.state_dict()
print(memory("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gpt_oss", dict(intermediate_size=2048, num_local_experts=16)),
        ("deepseek_v4", dict(moe_intermediate_size=2048, n_routed_experts=16)),
    ],
)
def test_peak_memory_is_the_stored_model_and_one_small_shard(tmp_path, kind, sizes):
    four_bit.publish(tmp_path / "small", kind)
    stored = sum(each.nbytes for each in four_bit.publish(tmp_path / "large", kind, hidden_size=1024, **sizes).values())
    assert stored > 100e6
    assert int(run_python("-c", PEAK, tmp_path / "small", tmp_path / "large")) < stored + 16e6


def test_gpt_oss_s_other_layers_can_be_cast_and_are_saved_as_floats(tmp_path):
    published = four_bit.publish(source := tmp_path / "source", "gpt_oss")
    model = load_pretrained(source, quantization_config=FusedFP8Config(include="self_attn"))
    assert model.model.layers[0].self_attn.q_proj.frozen
    with pytest.warns(UserWarning, match="only floats beside its experts"):
        model.save_pretrained(saved := tmp_path / "saved")
    tensors, experts = load_file(saved / "model.safetensors"), [key for key in published if ".experts." in key]
    assert_same_bits(*({key: each[key] for key in experts} for each in (tensors, published)))
    assert_same_bits(load_pretrained(saved).state_dict(), model.state_dict())
    assert distance(logits(dequantized_by_transformers(saved)), logits(model)) < 0.08


@pytest.mark.parametrize(
    ("kind", "key", "change", "message"),
    [
        (
            "gpt_oss",
            GPT_OSS + "down_proj_scales",
            None,
            "down_proj_blocks is MXFP4, but the checkpoint lacks its scales",
        ),
        ("gpt_oss", GPT_OSS + "down_proj_blocks", None, r"lacks .*experts\.down_proj"),
        ("gpt_oss", GPT_OSS + "down_proj_scales", lambda each: each.mT, r"_scales must be \[4, 160, 3\], not"),
        ("gpt_oss", GPT_OSS + "down_proj_scales", lambda each: each.float(), "_scales must be MXFP4's"),
        ("gpt_oss", GPT_OSS + "gate_up_proj_blocks", lambda each: each[:3], r"_blocks must be \[4, 192, 5, 16\]"),
        ("deepseek_v4", DEEPSEEK + "w3.weight", None, r"lacks .*experts\.2\.up_proj\.weight"),
        ("deepseek_v4", DEEPSEEK + "w3.scale", None, r"w3\.weight is MXFP4, but"),
        ("deepseek_v4", DEEPSEEK + "w2.scale", lambda each: each.view(publishing.FP8), r"w2\.scale must be MXFP4's"),
        ("deepseek_v4", DEEPSEEK + "w1.weight", lambda each: each.bfloat16(), r"w1\.weight must be"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_its_tensor(tmp_path, kind, key, change, message):
    tensors = four_bit.publish(tmp_path, kind)
    tensor = tensors.pop(key)
    publishing.write(tmp_path / "model.safetensors", tensors | ({key: change(tensor)} if change else {}))
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path)


def test_what_would_not_keep_the_experts_in_place_is_refused(tmp_path):
    four_bit.publish(tmp_path, "gpt_oss")
    with pytest.raises(ValueError, match=r"skip cannot leave .*experts"):
        load_pretrained(tmp_path, quantization_config=FusedFP8Config(skip="experts"))
    device_map = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    device_map |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    with pytest.raises(ValueError, match="MXFP4, which cannot be offloaded"):
        load_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "INT4"),
        (publishing.grouped({"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}, None), "INT4"),
        (publishing.grouped({"num_bits": 4, "strategy": "tensor_group", "group_size": 16}, None), "NVFP4"),
        (four_bit.DEEPSEEK_V4 | {"expert_dtype": "fp4", "moe_quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_other_formats_of_four_bits_are_refused_by_name(config, name):
    with pytest.raises(ValueError, match=name):
        read_scheme(config)
