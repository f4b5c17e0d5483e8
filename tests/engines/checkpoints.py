"""Tiny checkpoints of each kind, and the transformers model that each stands for."""

import copy
from typing import Any, NamedTuple

import four_bit
import publishing
import tiny_models
import torch
import transformers

import fusedfp8
from fusedfp8._cli.main import main

BLOCK_GROUP = {
    "targets": ["Linear"],
    "weights": publishing.E4M3 | {"strategy": "block", "block_structure": [128, 128]},
    "input_activations": publishing.E4M3 | {"strategy": "group", "group_size": 128, "dynamic": True},
}
# The config, the scheme that `publishing.cast` follows, and what ends a scale's name.
KINDS = {
    "bf16": (None, publishing.BLOCKS, None),
    "fp8": (publishing.BLOCKS, publishing.BLOCKS, "_scale_inv"),
    "compressed-block": (
        publishing.CHANNELS | {"config_groups": {"group_0": BLOCK_GROUP}},
        publishing.BLOCKS,
        "_scale",
    ),
    "compressed-channel": (publishing.CHANNELS, publishing.CHANNELS, "_scale"),
}
PROJECTIONS = "_proj.weight", "_proj_with_mqa.weight"
SIZES = dict(tiny_models.SIZES, vocab_size=256, head_dim=128, max_position_embeddings=128)
EXPERTS = dict(SIZES, model_type="qwen3_moe", num_experts=4, num_experts_per_tok=4, mlp_only_layers=[0])
MODELS = {
    "dense": dict(SIZES, model_type="qwen3", intermediate_size=512),
    "llama": dict(SIZES, model_type="llama", intermediate_size=512),  # vLLM runs transformers' own code for it
    # Every expert is chosen: a random router is full of near ties, which any rounding may flip.
    "moe": dict(EXPERTS, moe_intermediate_size=256, norm_topk_prob=True),
    "shared": dict(EXPERTS, model_type="qwen2_moe", moe_intermediate_size=128, shared_expert_intermediate_size=256),
    # The engines' own code has this one's shared expert, and vLLM takes the one above from transformers.
    "glm": dict(
        SIZES,
        model_type="glm4_moe",
        n_routed_experts=4,
        num_experts_per_tok=4,
        first_k_dense_replace=1,
        intermediate_size=512,
        moe_intermediate_size=256,
        partial_rotary_factor=0.5,
    ),
    "deepseek": dict(
        {key: value for key, value in SIZES.items() if key not in ("head_dim", "num_key_value_heads")},
        model_type="deepseek_v3",
        num_key_value_heads=SIZES["num_attention_heads"],
        q_lora_rank=128,
        n_routed_experts=4,
        num_experts_per_tok=4,
        n_group=1,
        topk_group=1,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        first_k_dense_replace=1,
        intermediate_size=512,
        moe_intermediate_size=256,
    ),
    # On one rank and on two, every shard cuts a block.
    "ragged": dict(
        EXPERTS,
        hidden_size=192,
        head_dim=64,
        num_attention_heads=6,
        num_key_value_heads=1,
        attention_bias=True,
        intermediate_size=400,
        moe_intermediate_size=144,
    ),
}


class Checkpoint(NamedTuple):
    folder: str
    tensors: dict[str, torch.Tensor]
    reference: Any  # in FP32, with the values that the FP8 weights stand for


def uneven(weight):
    """With blocks of very different sizes, so that a scale in the wrong place shows."""
    factors = 2 ** torch.empty(-(-weight.shape[0] // 128), -(-weight.shape[1] // 128)).uniform_(-1.5, 1.5)
    spread = factors.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (weight * spread[: weight.shape[0], : weight.shape[1]]).bfloat16()


@torch.no_grad()
def write(folder, model="dense", kind="fp8", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(MODELS[model]) | changes)
    built = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    form = publishing.FORMATS.get(kind)
    stated, scheme, suffix = KINDS.get(kind, KINDS["bf16"])
    tensors = {}
    for key, weight in publishing.apart(built.state_dict()).items():  # these are views of the model's parameters
        if key.endswith("o_proj.bias"):  # the engines' models have none, so it stays zero
            continue
        if weight.ndim == 1:
            weight.add_(0.2 * torch.randn(weight.shape))
        if key.endswith("e_score_correction_bias"):  # so that the router has no near tie
            weight[config.num_experts_per_tok :] -= 8
        if key.endswith(PROJECTIONS) and form:
            stored, meant = publishing.stored_as(form, key, uneven(weight))
            tensors |= stored
            weight.copy_(meant)
        elif key.endswith(PROJECTIONS):
            floats = uneven(weight)
            values, scale, meant = publishing.cast(floats, scheme)
            tensors |= {key: values, key + suffix: scale} if suffix else {key: floats}
            weight.copy_(meant)
        else:
            tensors[key] = weight.clone()
    left = ["lm_head", *(key.removesuffix(".weight") for key in tensors if key.endswith(".gate.weight"))]
    if stated:
        stated = stated | {"modules_to_not_convert" if kind == "fp8" else "ignore": left}
    folder.mkdir(exist_ok=True)
    if form:
        publishing.publish_as(form, folder, built, tensors, left)
    else:
        publishing.publish(folder, built, tensors, stated)
    return Checkpoint(str(folder), tensors, built.float())


def write_gpt_oss(folder, seed=0):
    """Two ranks get 64 and 32 of an expert's 96. The limit is the one that vLLM assumes, and the gates pass it."""
    model = four_bit.build("gpt_oss", seed, vocab_size=256, swiglu_limit=7.0)
    tensors = four_bit.gpt_oss_tensors(model)
    for key, tensor in tensors.items():
        if key.endswith("sinks"):  # the stand-ins for attention have none
            tensor.fill_(-1e4)
        elif key.endswith("gate_up_proj_bias"):
            tensor[:, ::5] += 8
    publishing.publish(folder, model, tensors, four_bit.GPT_OSS)
    return Checkpoint(str(folder), tensors, four_bit.dequantized_by_transformers(folder))


def write_fp4_apart(folder, scale_suffix, seed=0):
    """DeepSeek-V4's experts, in a model that the engines can run on a CPU."""
    _, tensors, reference = write(folder, "moe", "fp8", seed, moe_intermediate_size=96, mlp_only_layers=[])
    for key, weight in publishing.apart(reference.state_dict()).items():
        if ".experts." in key:
            values, exponents = four_bit.random_matrices(*weight.shape)
            del tensors[key + "_scale_inv"]
            tensors |= {key: values.view(torch.int8), key + scale_suffix: exponents.view(torch.float8_e8m0fnu)}
            weight.copy_(fusedfp8.FP4Tensor(values, exponents).dequantize())
    left = ["lm_head", *(key.removesuffix(".weight") for key in tensors if key.endswith(".gate.weight"))]
    stated = publishing.BLOCKS | {"expert_dtype": "fp4", "modules_to_not_convert": left}
    stated["routed_experts_quant_method"] = "mxfp4"  # SGLang reads the other only for DeepSeek-V4 itself
    publishing.publish(folder, reference, tensors, stated)
    return Checkpoint(str(folder), tensors, reference)


# What fusedfp8 writes by default: the model, its sizes, and `convert`'s options.
OWN = {
    "half blocks": ("llama", dict(hidden_size=192, head_dim=64, num_attention_heads=6, intermediate_size=320), {}),
    "half-block experts": ("moe", dict(moe_intermediate_size=192, mlp_only_layers=[]), {}),
    "ragged, with kept scales": ("dense", dict(intermediate_size=400), {}),
    "a stack in part, and the head": ("llama", dict(tie_word_embeddings=True), dict(skip="k_proj", include="lm_head")),
    "the same in channels": ("dense", {}, dict(skip="k_proj", include="lm_head", recipe="token")),
}
IN_FLOATS = {
    "ragged, with kept scales": {"gate_up_proj", "down_proj"},
    "a stack in part, and the head": {"qkv_proj"},
    "the same in channels": {"qkv_proj"},
}


def write_ours(folder, case, by_command, seed=0):
    model, sizes, options = OWN[case]
    folder.mkdir()
    source = write(folder / "floats", model, "bf16", seed, **sizes).folder
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    main(["convert", source, str(out := folder / "fp8"), "--min-features", "0", *flags])
    loaded = fusedfp8.load_pretrained(out)
    if not by_command:
        loaded.save_pretrained(out)
    reference = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(loaded.config), dtype=torch.float32).eval()
    reference.load_state_dict(
        {name: each.detach().clone() for name, each in loaded.named_parameters(remove_duplicate=False)}
    )
    return Checkpoint(str(out), {}, reference)
