"""MXFP4 checkpoints as gpt-oss's and DeepSeek-V4's publishers write them. No code is shared with the product."""

import copy
import re

import publishing
import pytest
import torch
import transformers
from tiny_models import SIZES

GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
DEEPSEEK_V4 = publishing.BLOCKS | {"scale_fmt": "ue8m0"}
# Every expert is chosen, as any rounding may flip a random router's near ties. The limits are low enough to clamp.
CONFIGS = {
    "gpt_oss": dict(
        SIZES,
        hidden_size=160,
        intermediate_size=96,
        head_dim=64,
        num_local_experts=4,
        num_experts_per_tok=4,
        swiglu_limit=1.0,
        layer_types=["full_attention"] * 2,
    ),
    "deepseek_v4": dict(
        {key: value for key, value in SIZES.items() if key != "intermediate_size"},
        num_key_value_heads=1,
        head_dim=128,
        q_lora_rank=128,
        o_groups=2,
        o_lora_rank=128,
        moe_intermediate_size=128,
        n_routed_experts=4,
        num_experts_per_tok=4,
        swiglu_limit=1.0,
        layer_types=["sliding_attention", "compressed_sparse_attention"],
        index_n_heads=2,
        mlp_layer_types=["moe"] * 2,
    ),
}
# From transformers' names to DeepSeek's.
RENAMES = {
    r"^model\.": "",
    r"compressor\.indexer\.(scorer\.)?(?=weights_proj|q_b_proj)": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.gate_proj": "compressor.wgate",
    r"compressor\.kv_norm": "compressor.norm",
    "position_bias": "ape",
    "embed_tokens": "embed",
    "lm_head": "head",
    "self_attn": "attn",
    "mlp": "ffn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "sinks": "attn_sink",
    r"([qo])_([ab])_proj": r"w\1_\2",
    "kv_proj": "wkv",
    "q_a_norm": "q_norm",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def random_matrices(*shape):
    """Bytes and E8M0 bytes. Each group has a magnitude of its own, so that a scale in the wrong place shows."""
    *rows, columns = shape
    values = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8)
    return values, torch.randint(119, 123, (*rows, columns // 32), dtype=torch.uint8)


def build(kind, seed=0, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def gpt_oss_tensors(model):
    tensors = {}
    for key, tensor in model.state_dict().items():
        if key.endswith("_proj"):
            values, tensors[key + "_scales"] = random_matrices(*tensor.mT.shape)
            tensors[key + "_blocks"] = values.unflatten(-1, (-1, 16))
        else:
            tensors[key] = torch.randn_like(tensor) / 4 if key.endswith("_proj_bias") else tensor
    return tensors


def deepseek_v4_tensors(model):
    tensors = {}
    for key, tensor in publishing.apart(model.state_dict()).items():
        is_projection, in_fp32 = key.endswith("_proj.weight"), re.search("hc|sinks|_bias", key)
        for old, new in RENAMES.items():
            key = re.sub(old, new, key)
        if ".experts." in key:
            values, exponents = random_matrices(*tensor.shape)
            tensors[key] = values.view(torch.int8)
        elif is_projection and not re.search("compressor|weights_proj", key):
            exponents = torch.randint(114, 117, (len(tensor) // 128, tensor.shape[1] // 128), dtype=torch.uint8)
            tensors[key] = (64 * torch.randn(tensor.shape)).to(publishing.FP8)
        else:
            tensors[key] = tensor.float() if in_fp32 else tensor
            continue
        tensors[key.removesuffix("weight") + "scale"] = exponents.view(torch.float8_e8m0fnu)
    return tensors


def publish(folder, kind, seed=0, **changes):
    """Gives the stored tensors."""
    model = build(kind, seed, **changes)
    if kind == "gpt_oss":
        publishing.publish(folder, model, tensors := gpt_oss_tensors(model), GPT_OSS)
    else:
        # In early versions of transformers its FP32 norms give FP32, so it runs in no other dtype.
        runs_in = model.model.norm.float()(torch.ones(model.config.hidden_size, dtype=torch.bfloat16)).dtype
        settings = {"expert_dtype": "fp4", "dtype": str(runs_in).removeprefix("torch.")}
        publishing.publish(folder, model.bfloat16(), tensors := deepseek_v4_tensors(model), DEEPSEEK_V4, **settings)
    return tensors


def dequantized_by_transformers(folder, dtype=torch.float32):
    is_gpt_oss = transformers.AutoConfig.from_pretrained(folder).model_type == "gpt_oss"
    config = (transformers.Mxfp4Config if is_gpt_oss else transformers.FineGrainedFP8Config)(dequantize=True)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, output_loading_info=True
    )
    assert not info["missing_keys"]
    return model.to(dtype)
