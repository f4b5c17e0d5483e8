"""One vLLM on random weights, and the cases that are timed in it."""

import functools
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._formats.blocks import BLOCK, FP4_GROUP, FP8, ceil_div, round_up

KV_BLOCK = 64  # tokens; a request takes whole blocks of vLLM's cache
COMPARED_REQUESTS = 64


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

    @property
    def new_tokens(self) -> int:
        """The first requests decode while later ones are still being prefilled."""
        return self.steps + max(self.batches) * self.context // self.prefill + 16

    @property
    def cached_tokens(self) -> int:
        decoding = max(self.batches) * round_up(self.context + self.new_tokens, KV_BLOCK)
        return max(decoding, self.prompts * round_up(self.prefill + 1, KV_BLOCK))


class Engine:
    def __init__(self, config: Mapping[str, Any], workload: Workload, options: Mapping[str, Any], folder: str) -> None:
        import transformers
        import vllm

        import fusedfp8_plugins

        fusedfp8_plugins.register_vllm()  # a checkout that is not installed has no entry points
        routers = [f"model.layers.{index}.mlp.gate" for index in range(config["num_hidden_layers"])]
        fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
        described = transformers.AutoConfig.for_model(**config)
        in_mxfp4 = "quantization_config" in config
        if not in_mxfp4:
            described.quantization_config = fp8 | {"modules_to_not_convert": ["lm_head", *routers]}
        described.save_pretrained(folder)

        self.workload, self.vocabulary, self.sampling = workload, described.vocab_size, vllm.SamplingParams
        token_bytes = 4 * described.num_hidden_layers * described.num_key_value_heads * described.head_dim
        defaults = {
            "load_format": _mxfp4_load_format() if in_mxfp4 else "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_num_seqs": max(workload.batches),
            "max_num_batched_tokens": workload.prefill,
            "max_model_len": max(workload.prefill + 1, workload.context + workload.new_tokens),
            # Two engines share the card, so neither may take what is free.
            "gpu_memory_utilization": 0.05,
            "kv_cache_memory_bytes": workload.cached_tokens * token_bytes * 5 // 4,
            "compilation_config": {"cudagraph_capture_sizes": list(workload.batches)},
        }
        start = time.perf_counter()
        self.llm = vllm.LLM(folder, **{**defaults, **options})
        self._every_case()
        self.start_seconds = time.perf_counter() - start
        self.llm.apply_model(functools.partial(_randomize, but_experts=in_mxfp4))
        self._every_case()

    def decode(self, batch: int) -> float:
        """Seconds for a step in which every request of the batch gains a token."""
        engine, names = self.llm.llm_engine, [f"{time.monotonic_ns()}-{index}" for index in range(batch)]
        for name, prompt in zip(names, self._prompts(batch, self.workload.context)):
            engine.add_request(name, prompt, self._greedy(self.workload.new_tokens))
        while len(engine.step()) < batch:
            if engine.get_num_unfinished_requests() < batch:
                raise RuntimeError(f"{batch} requests never ran in one step")
        start, tokens = time.perf_counter(), 0
        while tokens < batch * self.workload.steps:
            # The core alone: a server turns its outputs into answers in another process.
            outputs = engine.engine_core.get_output().outputs
            if any(each.finished for each in outputs):
                raise RuntimeError(f"one of {batch} requests ended while they were timed")
            tokens += len(outputs)
        seconds = time.perf_counter() - start
        while engine.has_unfinished_requests():
            engine.step()
        return seconds * batch / tokens

    def prefill(self, length: int) -> float:
        """Seconds for a prompt. Each fills a step."""
        prompts = self._prompts(self.workload.prompts, length)
        start = time.perf_counter()
        self._generate(prompts, 1)
        return (time.perf_counter() - start) / len(prompts)

    def first_tokens(self) -> dict[str, list[list[int]]]:
        """By case, each request's tokens up to the first that this case makes. Short prompts stand for the prefill."""
        workload, tokens = self.workload, {}
        # The embedding outweighs all the layers, so two engines would agree whatever those gave.
        self.llm.apply_model(lambda model: _scale_embedding(model, 2**-4))
        for batch in workload.batches:
            prompts = self._prompts(batch * ceil_div(COMPARED_REQUESTS, batch), workload.context)
            batches = (prompts[start : start + batch] for start in range(0, len(prompts), batch))
            tokens[f"decode {batch}"] = [request for each in batches for request in self._generate(each, 2)]
        tokens[f"prefill {workload.prefill}"] = [each[:1] for each in tokens[f"decode {max(workload.batches)}"]]
        self.llm.apply_model(lambda model: _scale_embedding(model, 2**4))
        return tokens

    def _every_case(self) -> None:
        for batch in self.workload.batches:
            self._generate(self._prompts(batch, self.workload.context), 2)
        self.prefill(self.workload.prefill)

    def _generate(self, prompts: list[dict[str, list[int]]], tokens: int) -> list[list[int]]:
        requests = self.llm.generate(prompts, self._greedy(tokens), use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in requests]

    def _prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        ids = torch.randint(self.vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
        return [{"prompt_token_ids": each} for each in ids.tolist()]

    def _greedy(self, tokens: int) -> Any:
        return self.sampling(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def _mxfp4_load_format() -> str:
    """vLLM pads and reorders MXFP4 for its kernels, so both engines get the same experts only if they load them."""
    from vllm.model_executor import model_loader

    class RandomExperts(model_loader.DummyModelLoader):  # type: ignore[misc]
        def load_weights(self, model: Any, model_config: Any) -> None:
            for name, parameter in model.named_parameters():
                if ".experts." not in name:
                    parameter.data.zero_()
            _randomize(model, but_experts=True)
            model.load_weights(_random_gpt_oss_experts(model_config.hf_config, next(model.parameters()).device))

    model_loader.register_model_loader(name := "fusedfp8_random_experts")(RandomExperts)
    return name


def _random_gpt_oss_experts(config: Any, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    generator, hidden, width = torch.Generator(device).manual_seed(0), config.hidden_size, config.intermediate_size
    random_bytes = functools.partial(torch.randint, dtype=torch.uint8, device=device, generator=generator)
    for layer in range(config.num_hidden_layers):
        for name, rows, columns in (("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)):
            key, groups = (
                f"model.layers.{layer}.mlp.experts.{name}",
                (config.num_local_experts, rows, columns // FP4_GROUP),
            )
            yield key + "_blocks", random_bytes(0, 256, (*groups, FP4_GROUP // 2))
            yield key + "_scales", random_bytes(117, 120, groups)  # as large as the FP8 models' weights
            yield key + "_bias", torch.randn(groups[:2], device=device, generator=generator).bfloat16() / 64


@torch.inference_mode()
def _randomize(model: torch.nn.Module, but_experts: bool) -> None:
    """vLLM's dummy weights give sums of nearly zero, which saves power and sends all tokens to the same experts."""
    for name, parameter in model.named_parameters():
        if but_experts and ".experts." in name:
            continue
        # Each has a seed of its own, so that both engines get the same values.
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        if parameter.dtype == FP8:
            parameter.copy_(
                parameter.new_empty(parameter.shape, dtype=torch.bfloat16).normal_(0, 48, generator=generator)
            )
        elif "weight_scale" in name:
            parameter.fill_(2**-13)
        elif "norm" in name:
            parameter.fill_(1)
        elif parameter.ndim == 2:
            parameter.normal_(std=1 if "embed" in name else 0.03, generator=generator)
    torch.cuda.empty_cache()


@torch.inference_mode()
def _scale_embedding(model: Any, factor: float) -> None:
    next(each for name, each in model.named_parameters() if "embed" in name).mul_(factor)
