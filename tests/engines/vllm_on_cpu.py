"""Lets vLLM's CUDA wheel serve on a CPU: a platform, and PyTorch stand-ins for the C++ ops of vLLM's CPU runner.

Sampling is greedy and attention is causal. Everything else, from the scheduler to the compiler, is vLLM's own.
"""

import gc
import os
from pathlib import Path

import torch

ENTRY_POINTS = """
[vllm.platform_plugins]
on_cpu = vllm_on_cpu:platform_name
[vllm.general_plugins]
on_cpu = vllm_on_cpu:install_ops
"""
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def set_up(folder, monkeypatch):
    """For this process and those that it starts. With a GPU, vLLM keeps its own platform and ops."""
    if not torch.cuda.is_available():
        package = folder / "vllm_on_cpu-0.dist-info"
        package.mkdir()
        (package / "METADATA").write_text("Name: vllm_on_cpu\nVersion: 0\n")
        (package / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(folder)
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (folder, here, here.parent))), prepend=os.pathsep)
    for name, value in (ENVIRONMENT | {"VLLM_CACHE_ROOT": str(folder / "cache")}).items():
        monkeypatch.setenv(name, value)


def platform_name():
    return "vllm_cpu_platform.Platform"


def requests(indices, starts):
    """Each one's row in the batch, its row in the runner's state, and its tokens' range."""
    return zip(range(len(indices)), indices.tolist(), starts.tolist(), starts[1:].tolist())


class Ops:
    def gather_block_table_cpu(table, out, indices, block_counts, _):
        for row, state in enumerate(indices.tolist()):
            out[row, : block_counts[state]] = table[state, : block_counts[state]]

    def compute_slot_mapping_cpu(table, slots, indices, starts, positions, block_size, _, padding):
        slots.fill_(padding)
        for _, state, start, end in requests(indices, starts):
            at = positions[start:end]
            slots[start:end] = table[state, at // block_size] * block_size + at % block_size

    def prepare_prefill_inputs_cpu(ids, _, indices, starts, tokens, prompt_lengths, computed):
        for _, state, start, end in requests(indices, starts):
            if computed[state] < prompt_lengths[state]:
                ids[start:end] = tokens[state, computed[state] :][: end - start]

    def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
        lengths.zero_()
        for row, state, start, end in requests(indices, starts):
            positions[start:end] = computed[state] + torch.arange(end - start)
            lengths[row] = computed[state] + end - start

    def combine_sampled_and_draft_tokens_cpu(ids, indices, last_sampled, starts, lengths, prompt_lengths, *_):
        for row, state, _, end in requests(indices, starts):
            if lengths[row] > prompt_lengths[state]:
                ids[end - 1] = last_sampled[state].item()
        return starts[1 : len(indices) + 1].long() - 1

    def post_update_cpu(indices, computed, last_sampled, _, sampled, counts, rejected, starts, tokens, lengths):
        for row, state, start, end in requests(indices, starts):
            if counts[row]:
                last_sampled[state] = tokens[state, lengths[state]] = sampled[row, 0].item()
                lengths[state] += 1
            computed[state] += end - start

    def apply_logit_bias_cpu(*_):
        """No test asks for one."""

    def gumbel_sample_cpu(logits, *_):
        return logits.argmax(-1)

    def cpu_attn_get_scheduler_metadata(**_):
        """The attention below needs none."""

    def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
        real = (slots >= 0).nonzero()[:, 0]
        blocks, offsets = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
        key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = keys[real], values[real]

    def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
        for row, length in enumerate(seq_lens.tolist()):
            start, end = query_start_loc[row : row + 2].tolist()
            blocks = options["block_table"][row, : -(-length // key_cache.shape[2])]
            keys, values = (each[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for each in (key_cache, value_cache))
            visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                query[start:end].transpose(0, 1), keys, values, visible, scale=options["scale"], enable_gqa=True
            ).transpose(0, 1)

    def mla_decode_kvcache_cpu(out, query, cache, scale, block_table, lengths):
        for row, length in enumerate(lengths.tolist()):
            latents = cache[block_table[row, : -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()
            out[row] = (query[row].float() @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


def concat_and_cache_mla(latents, rotated_keys, cache, slots, *_, **__):
    real = slots >= 0
    cache.view(-1, cache.shape[-1])[slots[real]] = torch.cat([latents, rotated_keys], -1)[: len(slots)][real]


def install_ops():
    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.layers import utils
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.worker.cpu import warmup

    for name, function in vars(Ops).items():
        if not name.startswith("_"):
            assert hasattr(_cpu_ops, name), name
            setattr(_cpu_ops, name, function)
    _custom_ops.concat_and_cache_mla = concat_and_cache_mla
    CPUAttentionBackend.supports_batch_invariance = lambda: True
    gc.collect = lambda *_: 0  # its many calls would be most of an engine's start
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    utils.check_cpu_sgl_kernel = lambda *_: False  # on a CPU with AMX, it would choose a GEMM that the wheel lacks
    warmup.warmup_kernels = lambda *args, **kwargs: None  # it samples in ways that have no stand-in
