"""One rank of SGLang's model runner: `sglang_rank.py DEVICE RANK FOLDER SERVER_ARGUMENTS...`.

It serves each checkpoint that `FOLDER/jobs.json` lists, and then that checkpoint's successor by a reload. What it saw
goes to `FOLDER/RANK.pt`.
"""

import json
import logging.handlers
import os
import sys
from pathlib import Path
from unittest import mock

import sglang_stand_ins
import torch
from agreement import NEW_TOKENS, PROMPTS

REPLAY = torch.cuda.CUDAGraph.replay


def generate(runner):
    """Each prompt's tokens and logits, from one batch."""
    from sglang.benchmark import model_batch

    runner.req_to_token_pool.clear()
    runner.token_to_kv_pool_allocator.clear()
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(PROMPTS), None, PROMPTS, NEW_TOKENS)
    *first, batch = model_batch.extend(requests, runner)
    steps = [[each.clone() for each in first]]
    while len(steps) < NEW_TOKENS:
        steps.append([each.clone() for each in model_batch.decode(steps[-1][0], batch, runner)])
    tokens, logits = (torch.stack(each, 1) for each in zip(*steps))
    return list(zip(tokens.tolist(), logits.cpu()))


def runner_for(folder, arguments):
    from sglang.benchmark import model_batch
    from sglang.srt.runtime_context import get_resources

    get_resources().expert_location_metadata = None  # the last model's
    config = model_batch.ModelConfig.from_server_args(arguments, model_path=folder)
    runner = model_batch.ModelRunner(
        model_config=config, mem_fraction_static=0.5, gpu_id=0, nccl_port=0, server_args=arguments
    )
    runner.alloc_memory_pool()
    runner.init_attention_backends()
    runner.init_cuda_graphs()
    return runner


def error_for_a_late_clamp(model):
    """GigaChat sets one after it has built the layer."""
    for layer in (each for each in model.modules() if hasattr(each, "moe_runner_config")):
        with mock.patch.object(layer.moe_runner_config, "gemm1_clamp_limit", 7.0):
            try:
                layer.quant_method.process_weights_after_loading(layer)
            except ValueError as error:
                return str(error)
    return None


def observe(runner, successor):
    from chain_counting import counting_chains

    from fusedfp8._calls import settings

    (chains := counting_chains()).clear()

    def addresses():
        return [each.data_ptr() for each in runner.model.parameters()]

    modules = runner.model.named_modules()
    methods = {name: type(each.quant_method).__name__ for name, each in modules if hasattr(each, "quant_method")}
    seen = {"methods": methods, "batch_invariant": settings.current.batch_invariant}
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=REPLAY) as replay:
        seen["runs"] = generate(runner)
    seen |= {"chains": sorted(set(chains)), "replays": replay.call_count}
    seen["direct_update"] = runner.weight_updater.update_weights_from_tensor([], load_format="direct")
    seen["late_clamp"] = error_for_a_late_clamp(runner.model)
    if successor:
        before = addresses()
        done, message = runner.weight_updater.update_weights_from_disk(successor, "auto")
        assert done, message
        seen |= {"reloaded_runs": generate(runner), "kept_addresses": addresses() == before}
    return seen


def main(device, rank, folder, *options):
    sglang_stand_ins.set_up(device)
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    from sglang.benchmark import model_batch
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.model_executor import model_runner
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, prepare_server_args

    load_plugins()
    jobs = json.loads(Path(folder, "jobs.json").read_text())
    options = *sglang_stand_ins.ARGUMENTS[device].split(), *options
    arguments = prepare_server_args(["--model-path", jobs[0][0], *options])
    arguments.resolve_once()
    logging.getLogger("fusedfp8").addHandler(log := logging.handlers.BufferingHandler(1000))
    # Only on a CPU does SGLang pad a model's sizes. The plug-in should meet them as on a GPU.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *args, **kwargs: config
    model_batch.bootstrap._bind_threads_if_cpu = lambda device: None  # it wants a NUMA node for each rank
    attend = TorchNativeAttnBackend.forward  # it has no sinks, so gpt-oss is given ones that take nothing
    TorchNativeAttnBackend.forward = lambda *args, sinks=None, **kwargs: attend(*args, **kwargs)
    model_batch.get_tokenizer = lambda *args, **kwargs: None
    first = model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, int(rank), False)[0].torch_runner
    seen = [observe(first, jobs[0][1])]
    seen += [observe(runner_for(checkpoint, arguments), successor) for checkpoint, successor in jobs[1:]]
    torch.save((seen, [record.getMessage() for record in log.buffer]), Path(folder, f"{rank}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
