"""transformers' eager `generate()`, whose speed at a small batch is the host's. The models have random weights."""

import copy
import functools
from typing import Any

import torch

from .._convert.convert import convert
from .._precompile.precompile import precompile
from .timing import Method, Row, host_microseconds

QWEN3_8B = (4096, 12288)  # hidden, intermediate
QWEN3_30B_A3B = (128, 2048, 768)  # experts, hidden, intermediate
COMMON_SIZES = {"num_hidden_layers": 8, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}
TOP_K = 8
PROMPT_TOKENS, NEW_TOKENS = 8, 32


def dense_model(batch: int, hidden: int, intermediate: int, method: Method) -> Row:
    model = _random_model("qwen3", hidden_size=hidden, intermediate_size=intermediate, num_key_value_heads=8)
    return _against_bf16(model, batch, (hidden, intermediate), method)


def expert_model(batch: int, experts: int, hidden: int, intermediate: int, method: Method) -> Row:
    model = _random_model(
        "qwen3_moe",
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        num_key_value_heads=4,
        num_experts=experts,
        num_experts_per_tok=min(TOP_K, experts),
        norm_topk_prob=True,
    )
    return _against_bf16(model, batch, (experts, hidden, intermediate), method)


def _random_model(kind: str, **sizes: int) -> Any:
    import transformers

    # With no end token, every call makes the same number of steps.
    config = transformers.AutoConfig.for_model(kind, **COMMON_SIZES, **sizes, eos_token_id=None)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def _against_bf16(plain: Any, batch: int, shape: tuple[int, ...], method: Method) -> Row:
    models = {"BF16": plain, "FP8": copy.deepcopy(plain)}
    convert(models["FP8"], freeze=True)
    precompile(models["FP8"], progress=False)  # on all cores, where the first call would use one
    prompt = torch.randint(plain.config.vocab_size, (batch, PROMPT_TOKENS), device=plain.device)
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW_TOKENS, "do_sample": False}
    runs = {name: functools.partial(model.generate, prompt, **settings) for name, model in models.items()}
    for run in runs.values():
        run()
    # `generate` waits for the GPU at every step, so its host time is its whole time.
    times = {name: time / NEW_TOKENS for name, time in host_microseconds(runs, method.rounds, calls=1).items()}
    return Row(batch, shape, times, {"vs BF16": times["BF16"] / times["FP8"]})
