"""Publishers' layouts, damaged checkpoints, and what other readers make of ours."""

import itertools
import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from processes import run_python
from publishing import BLOCKS, CHANNELS, FP8, apart, cast, publish, quantized, write
from safetensors.torch import load_file
from tiny_models import (
    CONFIGS,
    HALF_BLOCKS,
    RAGGED,
    UNUSUAL_CONFIGS,
    assert_same_bits,
    build,
    frozen,
    logits,
    own_save,
    raw,
)
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fusedfp8 import FusedFP8Config, FusedFP8MLP, Recipe, convert, load_pretrained, save_pretrained

SAVES = pytest.mark.parametrize("save", [save_pretrained, own_save], ids=["ours", "own"])
MODELS = [
    *((kind, {}) for kind in CONFIGS | UNUSUAL_CONFIGS),
    ("llama", HALF_BLOCKS),
    ("qwen3_moe", HALF_BLOCKS),
    ("qwen3_moe", RAGGED),
    ("gemma4_text", {"moe_intermediate_size": 192}),
]


def is_projection(key):
    return "_proj" in key and "bias" not in key


def with_experts_of(kind, size):
    if kind != "qwen3_vl_moe":
        return build(kind, moe_intermediate_size=size)
    return build(kind, text_config=UNUSUAL_CONFIGS[kind]["text_config"] | {"moe_intermediate_size": size})


@pytest.mark.parametrize("scheme", [BLOCKS, CHANNELS], ids=["blocks", "channels"])
@pytest.mark.parametrize("size", [128, 200, 256], ids=["square_gate_up", "ragged", "square_down"])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_vl_moe", "transposed"),
        ("qwen3_vl_moe", "apart"),
        ("gemma4_text", "stacked"),
        ("gemma4_text", "apart"),
        ("qwen3_moe", "stacked"),
    ],
)
def test_experts_load_and_save_in_each_layout(tmp_path, kind, layout, size, scheme):
    model = with_experts_of(kind, size)
    floats = {key: each for key, each in model.state_dict().items() if key not in model.all_tied_weights_keys}
    stacks = [key for key in floats if ".experts." in key]
    tensors = quantized(apart(floats) if layout == "apart" else floats, lambda key: ".experts." in key, scheme)
    if layout == "transposed":
        tensors = {key: each.mT if ".experts." in key else each for key, each in tensors.items()}
    publish(tmp_path, model, tensors, scheme)

    loaded = load_pretrained(tmp_path, transparent=True)
    for key in stacks:
        halves = floats[key].chunk(2, 1) if layout == "apart" and "gate_up" in key else [floats[key]]
        assert torch.equal(loaded.get_parameter(key), torch.cat([cast(each, scheme)[2] for each in halves], 1))
    for portable in (True, False):
        save_pretrained(loaded, tmp_path / "again", portable=portable)
        again = load_pretrained(tmp_path / "again")
        assert torch.equal(logits(again), logits(loaded))
        assert all(again.state_dict()[key].dtype == FP8 for key in stacks)
    stored = load_file(tmp_path / "again" / "model.safetensors")
    assert FP8 in {each.dtype for key, each in stored.items() if ".experts." in key}


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        (BLOCKS | {"fmt": "float8_e4m3fn"}, {}),
        (BLOCKS, {"model_type": "kimi_k2"}),
        (CHANNELS | {"sparsity_config": {"format": "dense", "global_sparsity": 0.0}}, {}),
        (CHANNELS, {"quantization_config": None, "compression_config": CHANNELS}),
    ],
    ids=["minimax", "kimi", "dense", "compression_config"],
)
def test_a_publisher_s_spelling_of_the_config_is_read(tmp_path, scheme, settings):
    model = build("deepseek_v3")
    tensors = quantized(apart(model.state_dict()), is_projection, scheme)
    publish(tmp_path, model, tensors, BLOCKS if "fmt" in scheme else CHANNELS)
    expected = logits(load_pretrained(tmp_path))
    publish(tmp_path, model, tensors, scheme, **settings)
    assert torch.equal(logits(load_pretrained(tmp_path)), expected)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path, quantization_config=FusedFP8Config())), expected)


def test_a_model_under_a_publisher_s_type_saves_under_its_class_s(tmp_path):
    model = frozen("mixtral")
    model.config.model_type = "qwen2_moe"
    model.save_pretrained(tmp_path)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())
    assert any(".w1." in key for key in load_file(tmp_path / "model.safetensors"))


def test_the_config_may_be_the_text_model_s(tmp_path):
    save_pretrained(model := frozen("llava"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())
    loaded = type(model).from_pretrained(tmp_path, quantization_config=FusedFP8Config())
    assert_same_bits(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("prefix", ["model.layers.2.", "mtp.layers.0."])
def test_fp8_tensors_of_modules_that_are_not_built_are_ignored(tmp_path, prefix):
    model = build("deepseek_v3")
    tensors = quantized(apart(model.state_dict()), is_projection)
    extra = {key.replace("model.layers.1.", prefix): each for key, each in tensors.items() if "layers.1." in key}
    publish(tmp_path, model, tensors)
    expected = logits(load_pretrained(tmp_path))
    publish(tmp_path, model, tensors | extra | {prefix + "eh_proj.weight": torch.ones(4, 4).to(torch.float8_e5m2)})
    assert torch.equal(logits(load_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("stale", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight_scale_inv"])
def test_shards_are_found_by_the_index_and_a_stale_copy_is_named(tmp_path, stale):
    save_pretrained(model := frozen("llama"), tmp_path)
    tensors = load_file(single := tmp_path / "model.safetensors")
    single.unlink()
    files = {key: f"layers-{int('layers.1.' in key)}.safetensors" for key in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    first, second = ({key: tensors[key] for key in files if files[key] == name} for name in sorted({*files.values()}))
    write(tmp_path / "layers-0.safetensors", first)
    write(tmp_path / "layers-1.safetensors", second | {stale: tensors[stale]})
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())

    write(tmp_path / "layers-1.safetensors", second | {stale: 2 * tensors[stale]})
    with pytest.raises(ValueError, match=f"{stale} is in"):
        load_pretrained(tmp_path)
    write(tmp_path / "layers-0.safetensors", {key: each for key, each in first.items() if key != stale})
    with pytest.raises(ValueError, match=f"{stale} is not in"):
        load_pretrained(tmp_path)
    save_pretrained(model, tmp_path)
    assert not list(tmp_path.glob("layers-*"))


@SAVES
@pytest.mark.parametrize("stored_once", [False, True])
def test_tied_blocks_load_tied(tmp_path, save, stored_once):
    save(model := frozen("zamba2"), tmp_path)
    if stored_once:
        tensors = load_file(tmp_path / "model.safetensors")
        followers = tuple(model.all_tied_weights_keys)
        write(
            tmp_path / "model.safetensors",
            {key: each for key, each in tensors.items() if not key.startswith(followers)},
        )
    for loaded in (load_pretrained(tmp_path), load_pretrained(tmp_path, transparent=True)):
        assert_same_bits(loaded.state_dict(), model.state_dict())
        assert len(list(loaded.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("head", ["none", "float", "fp8"])
def test_an_embedding_that_is_missing_beside_a_tied_head(tmp_path, head):
    model, embedding = build("llama"), "model.embed_tokens.weight"
    tensors = quantized(model.state_dict(), lambda key: is_projection(key) or (key, head) == ("lm_head.weight", "fp8"))
    absent = {embedding, "lm_head.weight"} if head == "none" else {embedding}
    publish(tmp_path, model, {key: each for key, each in tensors.items() if key not in absent})
    if head == "float":
        assert torch.equal(load_pretrained(tmp_path).get_parameter(embedding), model.lm_head.weight)
    else:
        with pytest.raises(ValueError, match=r"lacks (model\.embed_tokens|lm_head)\.weight"):
            load_pretrained(tmp_path)


@pytest.mark.parametrize("missing", ["layers.0.self_attn.q_proj.", "experts.3.", "experts."])
def test_a_missing_layer_is_named(tmp_path, missing):
    model = build("qwen3_moe")
    tensors = quantized(apart(model.state_dict()), is_projection)
    publish(tmp_path, model, {key: each for key, each in tensors.items() if missing not in key})
    with pytest.raises(ValueError, match=f"lacks .*{missing}"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("key", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
@pytest.mark.parametrize("with_scale", [False, True])
def test_a_uint8_weight_is_named(tmp_path, key, with_scale):
    model = build("mixtral" if key == "lm_head.weight" else "llama")
    tensors = quantized(model.state_dict(), lambda each: each == key or "q_proj.weight" in each)
    tensors[key] = tensors[key].view(torch.uint8)
    publish(tmp_path, model, {each: tensors[each] for each in tensors if with_scale or each != key + "_scale_inv"})
    with pytest.raises(ValueError, match=f"{key} must .* not torch.uint8"):
        load_pretrained(tmp_path)


def test_a_norm_that_holds_integers_is_named(tmp_path):
    model = build("llama")
    tensors = quantized(model.state_dict(), is_projection)
    publish(tmp_path, model, tensors | {"model.norm.weight": tensors["model.norm.weight"].view(torch.int16)})
    with pytest.raises(ValueError, match=re.escape("model.norm.weight must hold floats")):
        load_pretrained(tmp_path)


def assert_same_floats(stock, model):
    for key, tensor in stock.state_dict().items():
        if key in model.state_dict():
            torch.testing.assert_close(tensor.float(), model.get_parameter_or_buffer(key).float(), rtol=2**-6, atol=0)


@SAVES
@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_stock_transformers_dequantizes_what_we_save(tmp_path, kind, sizes, save):
    model = build(kind, **sizes)
    convert(model, freeze=True, transparent=True, min_features=0, skip="o_proj" if kind != "gpt2" else ())
    save(model, tmp_path)
    scheme = transformers.FineGrainedFP8Config(dequantize=True)
    stock, found = type(model).from_pretrained(tmp_path, quantization_config=scheme, output_loading_info=True)
    assert not found["missing_keys"]
    assert_same_floats(stock, model)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_stock_transformers_keeps_in_fp8_what_we_save_so(tmp_path, kind, sizes, monkeypatch):
    """As it loads on a GPU, where the skip list decides each layer's class."""
    model = build(kind, **sizes)
    convert(model, freeze=True, transparent=True, min_features=0, skip="o_proj" if kind != "gpt2" else ())
    save_pretrained(model, tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *arguments, **options: None)
    stock, found = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not found["missing_keys"]
    for name, tensor in stock.named_parameters():
        module, leaf = stock.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        if isinstance(module, (FP8Linear, FP8Experts)) and leaf != "bias":
            if leaf.endswith("_scale_inv"):
                continue
            rows, columns = module.block_size
            scale = getattr(module, leaf + "_scale_inv").repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            tensor = (tensor.float() * scale).bfloat16()
        assert torch.equal(tensor, model.get_parameter(name)), name


@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_compressed_tensors_reads_what_we_save(tmp_path, kind, sizes):
    pytest.importorskip("compressed_tensors")
    model, recipe = build(kind, **sizes), Recipe("token", "channel")
    skip = {"gpt2": (), "mixtral": "0.mlp"}.get(kind, "o_proj")
    convert(model, freeze=True, transparent=True, recipe=recipe, min_features=0, skip=skip)
    if kind == "llama4_text":
        with pytest.raises(ValueError, match="builds other layers in place of"):
            model.save_pretrained(tmp_path)
        return
    model.save_pretrained(tmp_path)
    stock, found = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not found["missing_keys"]
    logits(stock)  # which decompresses it
    assert_same_floats(stock, model)


def test_half_blocks_stay_fp8_on_disk(tmp_path):
    save_pretrained(frozen("llama", **HALF_BLOCKS), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert {each.dtype for key, each in tensors.items() if key.endswith("_proj.weight")} == {FP8}
    key = "model.layers.0.mlp.up_proj.weight_scale_inv"
    tensors[key][1, 1] *= 2
    write(tmp_path / "model.safetensors", tensors)
    with pytest.raises(ValueError, match=f"{key} must repeat"):
        load_pretrained(tmp_path)


def test_deepseek_s_ragged_projection_takes_its_partner_along(tmp_path):
    model = frozen("deepseek_v3", qk_rope_head_dim=64, qk_nope_head_dim=64)
    with pytest.warns(UserWarning, match=r"(?s)kv_a_proj_with_mqa \(2\): .* ragged.*q_a_proj \(2\): SGLang joins"):
        save_pretrained(model, tmp_path)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())


@SAVES
def test_a_save_says_what_it_stores_as_floats(tmp_path, save):
    message = r"(?s)60\.0% of the frozen weights .*mlp\.experts: stock transformers misreads.*portable=False"
    model = build("qwen3_vl_moe")
    convert(model, freeze=True, skip="visual")
    with pytest.warns(UserWarning, match=message):
        save(model, tmp_path)


def test_the_skip_list_has_the_stored_names(tmp_path):
    convert(model := build("llava"), freeze=True, min_features=0, skip=["vision_tower", "down_proj"])
    save_pretrained(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    listed = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    matrices = {key for key, each in tensors.items() if each.ndim == 2 and each.dtype == torch.bfloat16}
    assert {name + ".weight" for name in listed} == {key for key in matrices if "embed" not in key}


@SAVES
@pytest.mark.parametrize("new_shards", ["300KB", "50GB"])
def test_an_interrupted_save_leaves_the_old_model_the_new_one_or_an_error(tmp_path, save, new_shards, monkeypatch):
    old, new = (frozen("llama", num_hidden_layers=1, initializer_range=each) for each in (0.02, 0.05))
    outcomes = []
    for allowed in itertools.count():
        save(old, tmp_path / str(allowed), max_shard_size="300KB")
        steps = itertools.count()

        def dying(step, steps=steps, allowed=allowed):
            def run(*arguments, **options):
                if next(steps) >= allowed:
                    raise KeyboardInterrupt
                return step(*arguments, **options)

            return run

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying(Path.replace))
            patch.setattr(Path, "unlink", dying(Path.unlink))
            patch.setattr(
                "transformers.modeling_utils.safe_save_file", dying(transformers.modeling_utils.safe_save_file)
            )
            try:
                save(new, tmp_path / str(allowed), max_shard_size=new_shards)
                break
            except KeyboardInterrupt:
                pass
        try:
            outcomes.append(logits(load_pretrained(tmp_path / str(allowed))))
        except OSError:
            assert len(list((tmp_path / str(allowed)).glob("unfinished_save_*/model*"))) > 0
    assert outcomes and all(torch.equal(each, logits(old)) for each in outcomes)
    assert torch.equal(logits(load_pretrained(tmp_path / str(allowed))), logits(new))


@SAVES
def test_a_layer_that_no_reader_would_build_is_not_saved(tmp_path, save):
    model = frozen("llama")
    model.model.layers[0].mlp = FusedFP8MLP(256, 384).freeze()
    with pytest.raises(ValueError, match=re.escape("model.layers.0.mlp is a FusedFP8MLP")):
        save(model, tmp_path)
    assert not os.listdir(tmp_path)


def test_the_model_s_own_save_takes_its_usual_arguments(tmp_path):
    model, other = frozen("mixtral"), raw("mixtral", initializer_range=0.05)
    model.save_pretrained(tmp_path, True, other.state_dict(), variant="ema", max_shard_size="1MB")
    assert_same_bits(load_pretrained(tmp_path, variant="ema").state_dict(), other.state_dict())


def test_a_model_that_was_frozen_only_in_part_saves_itself(tmp_path):
    convert((model := build("mixtral")).model.layers[1], freeze=True, min_features=0)
    model.save_pretrained(tmp_path)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())


BY_HAND = """
import sys, fusedfp8, tiny_models
model = tiny_models.build("llama")
model.lm_head = fusedfp8.FusedFP8Linear(256, 96, bias=False).bfloat16().freeze()
model.config.tie_word_embeddings = False
model.save_pretrained(sys.argv[1])
print(tiny_models.distance(tiny_models.logits(type(model).from_pretrained(sys.argv[1])), tiny_models.logits(model)))
"""


def test_a_layer_that_was_put_in_by_hand_is_saved_readably(tmp_path):
    assert float(run_python("-c", BY_HAND, tmp_path, CUDA_VISIBLE_DEVICES="")) < 0.06


def test_weights_that_are_cut_as_they_load_are_saved_readably(tmp_path):
    config = transformers.AutoConfig.for_model(
        "hrm_text", **CONFIGS["llama"] | {"attention_bias": False, "head_dim": 128}
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=FusedFP8Config(min_features=0)
    )
    assert list(model.hf_quantizer.report.left) == ["lm_head"]
    model.save_pretrained(tmp_path)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())
    assert_same_floats(type(model).from_pretrained(tmp_path), model)


def test_a_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save_pretrained(model := frozen("llama"), "~/fp8")
    assert os.listdir(tmp_path) == ["fp8"]
    assert_same_bits(load_pretrained("~/fp8").state_dict(), model.state_dict())
