"""transformers' `generate()`: compiled, and eager, where a small batch is bound by the host. Weights are random."""

import contextlib
import copy
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from importlib.util import find_spec
from typing import Any

import torch

from .._convert.convert import convert
from .._precompile.precompile import precompile
from .llama import TORCHAO_TUNING, cast_with_torchao
from .timing import Method, Row, host_microseconds

QWEN3_8B = (4096, 12288)  # hidden, intermediate
QWEN3_30B_A3B = (128, 2048, 768)  # experts, hidden, intermediate
COMMON_SIZES = {"num_hidden_layers": 8, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}
TOP_K = 8
PROMPT_TOKENS, NEW_TOKENS = 8, 32
QWEN3_8B_LAYERS, COMPILED_NEW_TOKENS, COMPILED_ROUNDS = 36, 128, 3


def compiled_model(batch: int, hidden: int, intermediate: int, method: Method) -> Row:
    """A whole model. Each form has a process of its own, so that they compile side by side. They run in turn."""
    forms = ["FP8", "BF16", *(["torchao"] if find_spec("torchao") else [])]
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = {form: stack.enter_context(ProcessPoolExecutor(1, context)) for form in forms}

        def start(form: str) -> Future[float]:
            return processes[form].submit(_time_compiled, form, batch, hidden, intermediate)

        for first in [*map(start, forms)]:
            first.result()
        rounds = [{form: start(form).result() for form in forms} for _ in range(COMPILED_ROUNDS)]
    times = {form: statistics.median(each[form] for each in rounds) for form in forms}
    rates = {f"{form} tokens/s": f"{batch / time * 1e6:.0f}" for form, time in times.items()}
    return Row(
        batch, (hidden, intermediate), times, {f"vs {form}": times[form] / times["FP8"] for form in forms[1:]}, rates
    )


def _time_compiled(form: str, batch: int, hidden: int, intermediate: int) -> float:
    """Of a step."""
    generate = _compiled_generate(form, batch, hidden, intermediate)
    return host_microseconds({form: generate}, rounds=1, calls=1)[form] / COMPILED_NEW_TOKENS


@functools.cache
def _compiled_generate(form: str, batch: int, hidden: int, intermediate: int) -> Callable[[], object]:
    from transformers import CompileConfig

    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": QWEN3_8B_LAYERS}
    model = _random_model("qwen3", **sizes, num_key_value_heads=8)
    settings: dict[str, Any] = {"cache_implementation": "static"}  # with which it compiles the steps of decoding
    if form == "FP8":
        convert(model, freeze=True)
    elif form == "torchao":
        cast_with_torchao(model.model)  # neither takes the output head
        settings["compile_config"] = CompileConfig(mode=None, options=TORCHAO_TUNING | {"triton.cudagraphs": True})
    torch.cuda.empty_cache()
    generate = functools.partial(model.generate, **_request(model, batch, COMPILED_NEW_TOKENS), **settings)
    generate()
    return generate


def _request(model: Any, batch: int, new_tokens: int) -> dict[str, Any]:
    prompt = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
    return {
        "inputs": prompt,
        "attention_mask": torch.ones_like(prompt),
        "max_new_tokens": new_tokens,
        "do_sample": False,
    }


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
    config = transformers.AutoConfig.for_model(kind, **COMMON_SIZES | sizes, eos_token_id=None)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def _against_bf16(plain: Any, batch: int, shape: tuple[int, ...], method: Method) -> Row:
    models = {"BF16": plain, "FP8": copy.deepcopy(plain)}
    convert(models["FP8"], freeze=True)
    precompile(models["FP8"], progress=False)  # on all cores, where the first call would use one
    request = _request(plain, batch, NEW_TOKENS)
    runs = {name: functools.partial(model.generate, **request) for name, model in models.items()}
    for run in runs.values():
        run()
    # `generate` waits for the GPU at every step, so its host time is its whole time.
    times = {name: time / NEW_TOKENS for name, time in host_microseconds(runs, method.rounds, calls=1).items()}
    return Row(batch, shape, times, {"vs BF16": times["BF16"] / times["FP8"]})
