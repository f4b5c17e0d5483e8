"""vLLM with fusedfp8 against vLLM with its own kernels, on random weights.

Each engine has a process, and starts alone with empty caches. Both then stay loaded, and take turns at each case.
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .serving_engine import Engine, Workload

THEIRS, OURS = "vllm", "fusedfp8"
QUANTIZATIONS = {THEIRS: None, OURS: "fusedfp8"}  # left to itself, vLLM goes by the checkpoint
_QWEN3 = {
    "vocab_size": 151936,
    "head_dim": 128,
    "num_attention_heads": 32,
    "max_position_embeddings": 40960,
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": {
        **_QWEN3,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    # One of eight tensor-parallel ranks' share of the heads, widths and vocabulary, in 10 of the 61 layers.
    "deepseek-v3-shard": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 129280 // 8,
        "num_hidden_layers": 10,
        "first_k_dense_replace": 3,
        "hidden_size": 7168,
        "intermediate_size": 18432 // 8,
        "moe_intermediate_size": 2048 // 8,
        "num_attention_heads": 128 // 8,
        "num_key_value_heads": 128 // 8,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "max_position_embeddings": 163840,
        "dtype": "bfloat16",
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "head_dim": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    },
}
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR", "FUSEDFP8_CACHE_DIR")


class Result(NamedTuple):
    start_seconds: dict[str, float]
    milliseconds: dict[str, dict[str, list[float]]]  # by case and engine, for each round
    same_tokens: dict[str, float]  # by case, the share in which the engines agree

    @property
    def speedups(self) -> dict[str, float]:
        medians = {case: {k: statistics.median(v) for k, v in each.items()} for case, each in self.milliseconds.items()}
        return {case: each[THEIRS] / each[OURS] for case, each in medians.items()}


class EngineProcess:
    """It starts at once, and its first answer is how many seconds that took. `build` is given an empty folder."""

    def __init__(self, name: str, build: Callable[[str], Engine]) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.folder = name, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, self.folder.name, build))
        self.process.start()
        far_end.close()

    def answer(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            raise OSError(f"the engine with {self.name}'s kernels has ended; its error is above") from None

    def ask(self, method: str, *arguments: Any) -> Any:
        self.pipe.send((method, arguments))
        return self.answer()

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.folder.cleanup()


def race(config: Mapping[str, Any], workload: Workload, **engine_options: Any) -> Result:
    with contextlib.ExitStack() as stack:
        engines, result = {}, Result({}, {}, {})
        for name, quantization in QUANTIZATIONS.items():
            build = functools.partial(Engine, config, workload, {"quantization": quantization, **engine_options})
            engines[name] = stack.enter_context(contextlib.closing(EngineProcess(name, build)))
            result.start_seconds[name] = engines[name].answer()
        result.same_tokens.update(same_tokens(*(each.ask("first_tokens") for each in engines.values())))
        for index in range(workload.rounds):
            for kind, size in workload.cases:
                for name in list(engines)[:: -1 if index % 2 else 1]:
                    times = result.milliseconds.setdefault(f"{kind} {size}", {}).setdefault(name, [])
                    times.append(1000 * engines[name].ask(kind, size))
        return result


def same_tokens(theirs: Mapping[str, list[list[int]]], ours: Mapping[str, list[list[int]]]) -> dict[str, float]:
    """By case, of the requests whose earlier tokens are the same, the share whose last is too."""
    shares = {}
    for case in theirs:
        same = [a[-1] == b[-1] for a, b in zip(theirs[case], ours[case], strict=True) if a[:-1] == b[:-1]]
        shares[case] = sum(same) / max(1, len(same))
    return shares


def _serve(pipe: Connection, folder: str, build: Callable[[str], Engine]) -> None:
    os.dup2(2, 1)  # vLLM logs to standard output, where the report goes
    os.environ |= {name: os.path.join(folder, name) for name in CACHES}
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    # Decoding is greedy, so it needs no such sampler, and vLLM does not start if it is asked for one that it lacks.
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    engine = build(folder)
    pipe.send(engine.start_seconds)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(engine, method)(*arguments))
