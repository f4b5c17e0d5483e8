"""Starts vLLM, and compares what it generates with transformers."""

import contextlib

import pytest
import torch
from agreement import NEW_TOKENS, PROMPTS, TOLERANCE, assert_best_tokens, expected_logits
from tiny_models import distance

# vLLM's own custom ops and fusions exist only for GPUs.
ON_A_CPU = {"custom_ops": ["none"], "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}}
COMPILATION = {} if torch.cuda.is_available() else ON_A_CPU


@contextlib.contextmanager
def engine(folder, compiled=False, **options):
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    if torch.cuda.is_available() and options.get("tensor_parallel_size", 1) > torch.cuda.device_count():
        pytest.skip("needs a GPU for each rank")
    defaults = dict(quantization="fusedfp8", skip_tokenizer_init=True, max_model_len=128, max_num_seqs=4)
    defaults |= dict(kv_cache_memory_bytes=1 << 24, gpu_memory_utilization=0.05, enable_prefix_caching=False)
    defaults |= dict(enforce_eager=not compiled, compilation_config=dict(COMPILATION), worker_cls="vllm_worker.Worker")
    try:
        llm = vllm.LLM(folder, **defaults | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()
        torch.compiler.reset()


def generate(llm, prompts, **options):
    import vllm

    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False, **options)
    return [list(each.outputs[0].token_ids) for each in outputs]


def tokens_and_logits(llm, prompt, **options):
    llm.collective_rpc("take_logits")
    (tokens,) = generate(llm, [prompt], **options)
    return tokens, torch.tensor(llm.collective_rpc("take_logits")[0])


def error(llm, reference, **options):
    tokens, logits = tokens_and_logits(llm, PROMPTS[0], **options)
    return distance(logits, expected_logits(reference, PROMPTS[0], tokens))


def assert_agrees(llm, reference, **options):
    """In one request's logits, and in a batch's tokens."""
    assert error(llm, reference, **options) < TOLERANCE
    for prompt, tokens in zip(PROMPTS, generate(llm, PROMPTS, **options), strict=True):
        assert_best_tokens(reference, prompt, tokens)


def chains_in_a_run(llm, **options):
    """The weights' shapes in each chain that the first rank's layers call. Those in a compiled graph do not count."""
    llm.collective_rpc("take_chains")
    generate(llm, PROMPTS[:1], **options)
    return set(llm.collective_rpc("take_chains")[0])


def layers_left(llm):
    """The projections and experts that are not ours, on any rank."""
    methods = [item for rank in llm.collective_rpc("methods") for item in rank.items()]
    candidates = [(name, method) for name, method in methods if name.endswith(("_proj", "routed_experts"))]
    assert candidates
    return {name for name, method in candidates if not method.startswith("FusedFP8")}


def log_lines(llm):
    """Ours, on the first rank."""
    return llm.collective_rpc("log_lines")[0]
