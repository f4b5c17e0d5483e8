"""vLLM with fusedfp8 against vLLM with its own FP8 kernels, on random weights.

Each engine has a process, and starts alone with empty caches. Both then stay loaded, and take turns at each case.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from .._base.blocks import BLOCK, FP8

THEIRS, OURS = "vllm", "fusedfp8"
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
}
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR", "FUSEDFP8_CACHE_DIR")


class Workload(NamedTuple):
    batches: Sequence[int] = (1, 16, 64, 256)
    prefill: int = 4096
    context: int = 16  # tokens in each prompt before decoding
    steps: int = 64  # of decoding, that are timed
    prompts: int = 4  # of prefill, that are timed
    rounds: int = 5

    @property
    def cases(self) -> list[tuple[str, int]]:
        return [*(("decode", batch) for batch in self.batches), ("prefill", self.prefill)]


class Result(NamedTuple):
    start_seconds: dict[str, float]
    milliseconds: dict[str, dict[str, list[float]]]  # by case and engine, for each round

    @property
    def speedups(self) -> dict[str, float]:
        medians = {case: {k: statistics.median(v) for k, v in each.items()} for case, each in self.milliseconds.items()}
        return {case: each[THEIRS] / each[OURS] for case, each in medians.items()}


def race(config: Mapping[str, Any], workload: Workload, **engine_options: Any) -> Result:
    with contextlib.ExitStack() as stack:
        engines, result = {}, Result({}, {})
        for name, quantization in ((THEIRS, "fp8"), (OURS, "fusedfp8")):
            options = {"quantization": quantization, **engine_options}
            engines[name] = stack.enter_context(_in_process(config, workload, options))
            result.start_seconds[name] = _answer(name, engines[name])
        for index in range(workload.rounds):
            for kind, size in workload.cases:
                for name in list(engines)[:: -1 if index % 2 else 1]:
                    engines[name].send((kind, size))
                    times = result.milliseconds.setdefault(f"{kind} {size}", {}).setdefault(name, [])
                    times.append(1000 * _answer(name, engines[name]))
        return result


def _answer(name: str, engine: Connection) -> float:
    try:
        return float(engine.recv())
    except EOFError:
        raise OSError(f"the engine with {name}'s kernels has ended; its error is above") from None


@contextlib.contextmanager
def _in_process(config: Mapping[str, Any], workload: Workload, options: dict[str, Any]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_serve, args=(theirs, folder, config, workload, options))
        process.start()
        theirs.close()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def _serve(
    pipe: Connection, folder: str, config: Mapping[str, Any], workload: Workload, options: dict[str, Any]
) -> None:
    os.dup2(2, 1)  # vLLM logs to standard output, where the report goes
    os.environ |= {name: os.path.join(folder, name) for name in CACHES}
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    engine = _Engine(folder, config, workload, options)
    pipe.send(engine.start_seconds)
    while True:
        kind, size = pipe.recv()
        pipe.send(engine.decode(size) if kind == "decode" else engine.prefill(size))


class _Engine:
    def __init__(self, folder: str, config: Mapping[str, Any], workload: Workload, options: dict[str, Any]) -> None:
        import transformers
        import vllm

        import fusedfp8_plugins

        fusedfp8_plugins.register_vllm()  # a checkout that is not installed has no entry points
        routers = [f"model.layers.{index}.mlp.gate" for index in range(config["num_hidden_layers"])]
        fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
        described = transformers.AutoConfig.for_model(**config)
        described.quantization_config = fp8 | {"modules_to_not_convert": ["lm_head", *routers]}
        described.save_pretrained(folder)

        self.workload, self.vocabulary, self.sampling = workload, described.vocab_size, vllm.SamplingParams
        most = max(workload.batches)
        # The first requests decode while later ones are still being prefilled.
        self.new_tokens = workload.steps + most * workload.context // workload.prefill + 16
        cached_tokens = max(
            most * (workload.context + self.new_tokens + 32), workload.prompts * (workload.prefill + 32)
        )
        token_bytes = 4 * described.num_hidden_layers * described.num_key_value_heads * described.head_dim
        defaults = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_num_seqs": most,
            "max_num_batched_tokens": workload.prefill,
            "max_model_len": max(workload.prefill + 1, workload.context + self.new_tokens),
            # Two engines share the card, so neither may take what is free.
            "gpu_memory_utilization": 0.05,
            "kv_cache_memory_bytes": cached_tokens * token_bytes * 5 // 4,
            "compilation_config": {"cudagraph_capture_sizes": list(workload.batches)},
        }
        start = time.perf_counter()
        self.llm = vllm.LLM(folder, **defaults | options)
        self._every_case()
        self.start_seconds = time.perf_counter() - start
        self.llm.apply_model(_randomize)
        self._every_case()

    def decode(self, batch: int) -> float:
        """Seconds for a step in which every request of the batch gains a token."""
        engine, names = self.llm.llm_engine, [f"{time.monotonic_ns()}-{index}" for index in range(batch)]
        for name, prompt in zip(names, self._prompts(batch, self.workload.context)):
            engine.add_request(name, prompt, self._greedy(self.new_tokens))
        while len(engine.step()) < batch:
            if engine.get_num_unfinished_requests() < batch:
                raise RuntimeError(f"{batch} requests never ran in one step")
        start, tokens = time.perf_counter(), 0
        while tokens < batch * self.workload.steps:
            tokens += len(engine.step())
            if engine.get_num_unfinished_requests() < batch:
                raise RuntimeError(f"one of {batch} requests ended while they were timed")
        seconds = time.perf_counter() - start
        while engine.has_unfinished_requests():
            engine.step()
        return seconds * batch / tokens

    def prefill(self, length: int) -> float:
        """Seconds for a prompt. Each fills a step."""
        prompts = self._prompts(self.workload.prompts, length)
        start = time.perf_counter()
        self.llm.generate(prompts, self._greedy(1), use_tqdm=False)
        return (time.perf_counter() - start) / len(prompts)

    def _every_case(self) -> None:
        for batch in self.workload.batches:
            self.llm.generate(self._prompts(batch, self.workload.context), self._greedy(2), use_tqdm=False)
        self.prefill(self.workload.prefill)

    def _prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        ids = torch.randint(self.vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
        return [{"prompt_token_ids": each} for each in ids.tolist()]

    def _greedy(self, tokens: int) -> Any:
        return self.sampling(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are nearly zero, which saves power and sends all tokens to the same experts."""
    torch.manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if parameter.dtype == FP8:
            parameter.copy_(48 * torch.randn(parameter.shape, device=parameter.device, dtype=torch.bfloat16))
        elif "weight_scale" in name:
            parameter.fill_(2**-13)
        elif "norm" in name:
            parameter.fill_(1)
        elif parameter.ndim == 2:
            parameter.normal_(std=1 if "embed" in name else 0.03)
