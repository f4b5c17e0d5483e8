"""Small transformers models with random weights."""

import copy

import pytest
import torch
import transformers

import fusedfp8

SIZES = dict(vocab_size=96, hidden_size=256, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
SIZES |= dict(intermediate_size=384, bos_token_id=1, eos_token_id=2, pad_token_id=0)
EXPERTS = dict(moe_intermediate_size=128, num_experts_per_tok=2)
CONFIGS = {
    "llama": dict(SIZES, tie_word_embeddings=True, attention_bias=True),
    "qwen3_moe": dict(SIZES, **EXPERTS, num_experts=4, mlp_only_layers=[0]),
    "mixtral": dict(SIZES, num_local_experts=4),
    "deepseek_v3": dict(
        SIZES,
        **EXPERTS,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=128,
        kv_lora_rank=128,
        qk_rope_head_dim=128,
        qk_nope_head_dim=128,
        v_head_dim=128,
    ),
    "gpt2": dict(vocab_size=96, n_embd=192, n_layer=2, n_head=2, n_positions=32, bos_token_id=1, eos_token_id=2),
}
VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=256)
ROPE = dict(rope_type="default", rope_theta=10000.0, mrope_section=[24, 20, 20], mrope_interleaved=True)
CLIP = dict(model_type="clip_vision_model", hidden_size=128, intermediate_size=128, num_hidden_layers=2)
ONE_LAYER = dict(SIZES, num_hidden_layers=1, head_dim=128)
# Each has something of its own in its checkpoints.
UNUSUAL_CONFIGS = {
    "qwen3_vl_moe": dict(
        text_config=dict(ONE_LAYER, **EXPERTS, num_experts=4, rope_parameters=ROPE),
        vision_config=dict(VISION, deepstack_visual_indexes=[0]),
    ),
    "gemma4_text": dict(
        ONE_LAYER,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=4,
        moe_intermediate_size=128,
        hidden_size_per_layer_input=0,
        layer_types=["full_attention"],
    ),
    "llava": dict(
        text_config=dict(ONE_LAYER, model_type="llama"),
        vision_config=dict(CLIP, num_attention_heads=2, image_size=28, patch_size=14),
        image_token_index=95,
    ),
    "zamba2": dict(
        SIZES,
        layers_block_type=["hybrid"] * 2,
        num_mem_blocks=1,
        n_mamba_heads=8,
        mamba_d_state=16,
        chunk_size=16,
        adapter_rank=8,
        use_mamba_kernels=False,
    ),
    "llama4_text": dict(ONE_LAYER, num_local_experts=4, intermediate_size_mlp=384),
}
RAGGED = dict(hidden_size=192, intermediate_size=200, moe_intermediate_size=72)
HALF_BLOCKS = dict(hidden_size=192, intermediate_size=320, moe_intermediate_size=64)
# Random routers are full of near ties, which any rounding may flip. With every expert chosen, a model is continuous.
ALL_EXPERTS = dict(num_experts_per_tok=4)
TOKENS = torch.arange(3, 27).view(2, 12)


def on_devices(names, cases, also_on_gpu):
    """Parametrizes over `names` and `device`. Few cases run on the GPU, as each new shape compiles a kernel."""
    on_gpu = [pytest.param(*case, "cuda", marks=pytest.mark.gpu) for case in also_on_gpu]
    return pytest.mark.parametrize((*names, "device"), [*((*case, "cpu") for case in cases), *on_gpu])


def build(kind, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy((CONFIGS | UNUSUAL_CONFIGS)[kind]) | changes)
    auto = (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "vision_config")
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, dtype=dtype).eval()
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):  # FP32 in DeepSeek-V3's checkpoints, and whenever it is loaded
            module.e_score_correction_bias = torch.linspace(0, 1e-3, len(module.e_score_correction_bias))
    return model


def frozen(kind, **changes):
    model = build(kind, **changes)
    fusedfp8.convert(model, freeze=True, min_features=0)
    return model


def raw(kind, **changes):
    model = build(kind, **changes)
    fusedfp8.convert(model, freeze=True, transparent=False, min_features=0)
    return model


def own_save(model, folder, **options):
    model.save_pretrained(folder, **options)


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS.to(model.device), use_cache=False).logits.float().cpu()


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(each.cpu().flatten().view(torch.uint8) for each in (actual[name], tensor))), name


def assert_all_but_the_head_is_fp8(model):
    """Routers and embeddings are the only other matrices."""
    state = model.state_dict()
    floats = {name for name, p in model.named_parameters() if p.ndim > 1 and state[name].dtype != torch.float8_e4m3fn}
    assert {name.split(".")[-2] for name in floats} <= {"embed_tokens", "wte", "wpe", "lm_head", "gate"}
