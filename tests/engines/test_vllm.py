"""Real vLLM, end to end, on a CPU or a Hopper GPU: `.ci/with-engine vllm pytest tests/engines/test_vllm.py`."""

import json
import socket
import subprocess
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pydoc_data.topics import topics

import checkpoints
import four_bit
import publishing
import pytest
import torch
import transformers
import vllm_on_cpu
from agreement import TOLERANCE
from processes import run_python
from safetensors.torch import load_file
from tiny_models import distance
from vllm_runs import COMPILATION, assert_agrees, chains_in_a_run, engine, error, generate, layers_left, log_lines

import fusedfp8
from fusedfp8._bench import serving
from fusedfp8._bench.serving_engine import Workload
from fusedfp8._cli.bench_vllm import table
from fusedfp8._integrations.serving import startup
from fusedfp8._integrations.serving.hooks import is_a_known_forward
from fusedfp8._integrations.serving.model_kernels import model_kernels

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_GRAPHS = {"compilation_config": COMPILATION | {"cudagraph_mode": "NONE"}}  # a replay runs no Python


@pytest.fixture(scope="module", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        vllm_on_cpu.set_up(tmp_path_factory.mktemp("vllm"), monkeypatch)
        monkeypatch.setattr(startup, "_queue", None)
        yield


@pytest.fixture
def noting_kernels(monkeypatch):
    monkeypatch.setenv("NOTE_KERNELS", "1")


def fusions(llm):
    return {line.removeprefix("fusedfp8 fuses with a ") for line in log_lines(llm)}


def assert_precompile_covers(llm, folder, ranks=1, expert_parallel=False):
    listed = {program.text for program in model_kernels(folder, torch.bfloat16, ranks, expert_parallel)}
    for queued in llm.collective_rpc("queued_kernels"):
        missing = len(set(queued) - listed)
        assert queued and not missing


def assert_reloads_in_place(llm, old, new, **options):
    """Captured graphs hold the weights' addresses."""
    addresses = llm.collective_rpc("addresses")
    llm.collective_rpc("reload_weights", kwargs={"weights_path": new.folder})
    assert llm.collective_rpc("addresses") == addresses
    assert_agrees(llm, new.reference, **options)
    assert error(llm, old.reference) > 4 * TOLERANCE


@pytest.mark.parametrize("kind", checkpoints.KINDS)
def test_each_kind_of_checkpoint_gives_transformers_tokens_and_reloads(tmp_path, kind):
    old, new = (checkpoints.write(tmp_path / str(seed), "ragged", kind, seed) for seed in range(2))
    with engine(old.folder) as llm:
        assert not layers_left(llm) and not log_lines(llm)
        assert llm.collective_rpc("methods")[0]["model.layers.1.mlp.gate"] == "UnquantizedLinearMethod"
        assert llm.collective_rpc("is_batch_invariant") == [False]
        assert_agrees(llm, old.reference)
        assert_reloads_in_place(llm, old, new)


@pytest.mark.parametrize("kind", publishing.FORMATS)
def test_other_formats_run_on_our_kernels_and_reload(tmp_path, kind):
    old, new = (checkpoints.write(tmp_path / str(seed), "ragged", kind, seed) for seed in range(2))
    with engine(old.folder) as llm:
        assert not layers_left(llm) and log_lines(llm)[0].startswith("fusedfp8: Activations get dynamic")
        assert_agrees(llm, old.reference)
        assert_reloads_in_place(llm, old, new)


@pytest.mark.parametrize("case", checkpoints.OWN)
def test_what_fusedfp8_writes_loads_and_reloads(tmp_path, case):
    old, new = (checkpoints.write_ours(tmp_path / str(seed), case, bool(seed), seed) for seed in range(2))
    with engine(old.folder) as llm:
        assert {name.rpartition(".")[2] for name in layers_left(llm)} == checkpoints.IN_FLOATS.get(case, set())
        assert_agrees(llm, old.reference)
        assert_reloads_in_place(llm, old, new)


@pytest.mark.parametrize("name", ["self_attn.o_proj", "mlp.experts.1.up_proj"])
def test_a_sparse_update_of_floats_is_refused_and_changes_nothing(tmp_path, name):
    checkpoint = checkpoints.write(tmp_path, "moe", "bf16")
    key = f"model.layers.1.{name}.weight"
    shape = tuple(load_file(tmp_path / "model.safetensors")[key].shape)
    with engine(checkpoint.folder) as llm:
        (reason,) = llm.collective_rpc("error_for_a_sparse_update", args=(key, shape))
        assert "no sparse update" in reason
        assert_agrees(llm, checkpoint.reference)


def test_a_compiled_block_is_four_launches_and_follows_a_reload(tmp_path, noting_kernels):
    old, new = (checkpoints.write(tmp_path / str(seed), "dense", "fp8", seed) for seed in range(2))
    with engine(old.folder, compiled=True) as llm:
        assert fusions(llm) == {
            "768x256 weight: norm",
            "256x256 weight: residual",
            "1024x256 weight: norm, swiglu, FP8 output",
            "256x512 weight: FP8 input, residual",
            "256x512 weight: FP8 input",  # vLLM keeps the last norm, which the output head reads
            "fusedfp8 chains the weights 256x256, 1024x256, 256x512, 768x256 for a few tokens",
            "fusedfp8 chains the weights 256x256, 1024x256, 256x512 for a few tokens",
        }
        assert_agrees(llm, old.reference)
        assert_precompile_covers(llm, old.folder)
        assert_reloads_in_place(llm, old, new)
    with engine(old.folder, compiled=True) as llm:
        assert not fusions(llm), "the graphs should have come from vLLM's cache"
        assert_agrees(llm, old.reference)


def test_a_model_that_vllm_takes_from_transformers_is_fused_too(tmp_path, noting_kernels):
    checkpoint = checkpoints.write(tmp_path, "llama", "compressed-channel")
    with engine(checkpoint.folder, compiled=True) as llm:
        assert fusions(llm) == {
            "768x256 weight: norm",
            "256x256 weight: residual",
            "1024x256 weight: norm, swiglu",
            "256x512 weight: residual",
        }
        assert_agrees(llm, checkpoint.reference)
        assert_precompile_covers(llm, checkpoint.folder)


def test_a_compiled_moe_is_as_close_as_an_eager_one(tmp_path):
    checkpoint, errors = checkpoints.write(tmp_path, "moe", "compressed-block"), []
    for compiled in (False, True):
        with engine(checkpoint.folder, compiled) as llm:
            assert_agrees(llm, checkpoint.reference)
            errors.append(error(llm, checkpoint.reference))
    assert errors[1] < 1.25 * errors[0]


def test_shared_experts_are_added_once(tmp_path):
    checkpoint = checkpoints.write(tmp_path, "shared", "bf16")
    with engine(checkpoint.folder) as llm:
        assert not layers_left(llm)
        assert_agrees(llm, checkpoint.reference)


def test_a_compiled_model_s_shared_expert_is_one_call(tmp_path, noting_kernels):
    """It runs inside the expert layer's op, where no pass sees it. The pass still gets the dense block's MLP."""
    checkpoint = checkpoints.write(tmp_path, "glm", "bf16")
    with engine(checkpoint.folder, compiled=True, **NO_GRAPHS) as llm:
        assert not layers_left(llm) and "1024x256 weight: norm, swiglu, FP8 output" in fusions(llm)
        assert chains_in_a_run(llm) == {"512x256, 256x256"}
        assert_agrees(llm, checkpoint.reference)
        assert_precompile_covers(llm, checkpoint.folder)


@pytest.mark.parametrize(("kind", "ranks"), [("fp8", 1), ("compressed-channel", 1), ("bf16", 2)])
def test_an_uncompiled_mlp_is_one_call_and_follows_a_reload(tmp_path, noting_kernels, kind, ranks):
    old, new = (checkpoints.write(tmp_path / str(seed), "dense", kind, seed) for seed in range(2))
    with engine(old.folder, tensor_parallel_size=ranks) as llm:
        assert chains_in_a_run(llm) == {f"{1024 // ranks}x256, 256x{512 // ranks}"}
        assert_agrees(llm, old.reference)
        assert_precompile_covers(llm, old.folder, ranks)
        assert_reloads_in_place(llm, old, new)


@pytest.mark.parametrize(("kind", "ranks"), [("fp8", 1), ("bf16", 2)])
def test_deepseek_decodes_with_a_fused_mlp_and_shared_expert_and_reloads(tmp_path, kind, ranks):
    old, new = (checkpoints.write(tmp_path / str(seed), "deepseek", kind, seed) for seed in range(2))
    with engine(old.folder, tensor_parallel_size=ranks) as llm:
        assert not layers_left(llm)
        assert chains_in_a_run(llm) == {f"{2 * width // ranks}x256, 256x{width // ranks}" for width in (512, 256)}
        assert_agrees(llm, old.reference)
        assert_reloads_in_place(llm, old, new)


def test_an_mlp_with_lora_is_not_fused(tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    checkpoint = checkpoints.write(tmp_path, "dense", "bf16")
    config = peft.LoraConfig(r=8, lora_alpha=4, target_modules=["gate_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(checkpoint.reference, config)
    adapted.save_pretrained(tmp_path / "adapter")
    with engine(checkpoint.folder, enable_lora=True, lora_target_modules=["gate_up_proj"]) as llm:
        assert not chains_in_a_run(llm)
        assert_agrees(llm, adapted, lora_request=LoRARequest("adapter", 1, str(tmp_path / "adapter")))
        assert error(llm, adapted) > 2 * TOLERANCE


def test_the_mlps_of_models_that_vllm_does_not_compile_are_known():
    from vllm.model_executor.models import deepseek_v2, llama, mistral, qwen3_moe

    classes = deepseek_v2.DeepseekV2MLP, qwen3_moe.Qwen3MoeMLP, llama.LlamaMLP, mistral.MistralMLP
    assert all(is_a_known_forward(each.forward) for each in classes)


def test_two_ranks_serve_shards_that_cut_blocks(tmp_path, noting_kernels):
    checkpoint = checkpoints.write(tmp_path, "ragged", "fp8")
    with engine(checkpoint.folder, tensor_parallel_size=2) as llm:
        assert not layers_left(llm)
        assert_agrees(llm, checkpoint.reference)
        assert_precompile_covers(llm, checkpoint.folder, 2)


def test_two_ranks_share_out_experts_and_fuse_nothing_across_an_all_reduce(tmp_path, noting_kernels):
    checkpoint = checkpoints.write(tmp_path, "moe", "bf16", intermediate_size=512)
    with engine(checkpoint.folder, compiled=True, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert not layers_left(llm)
        assert fusions(llm) == {
            "384x256 weight: norm",
            "512x256 weight: norm, swiglu, FP8 output",
            "256x256 weight: FP8 input",
            "fusedfp8 chains the weights 512x256, 256x256 for a few tokens",
        }
        assert_agrees(llm, checkpoint.reference)
        assert_precompile_covers(llm, checkpoint.folder, 2, expert_parallel=True)


def test_lora_adds_to_dense_layers_beside_our_experts(tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    old, new = (checkpoints.write(tmp_path / str(seed), "ragged", "bf16", seed) for seed in range(2))
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=8, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    with engine(old.folder, enable_lora=True, lora_target_modules=["qkv_proj", "o_proj"]) as llm:
        assert not layers_left(llm)
        # With LoRA, vLLM reloads a layer at a time, through the meta device.
        assert_reloads_in_place(llm, old, new)
        adapted = peft.get_peft_model(new.reference, config)
        adapted.save_pretrained(tmp_path / "adapter")
        assert_agrees(llm, adapted, lora_request=LoRARequest("adapter", 1, str(tmp_path / "adapter")))
        assert error(llm, adapted) > 2 * TOLERANCE


def test_a_layer_that_we_cannot_take_stays_with_one_line(tmp_path):
    checkpoint = checkpoints.write(tmp_path, "dense", "bf16", intermediate_size=64)
    with engine(checkpoint.folder) as llm:
        assert layers_left(llm) == {f"model.layers.{index}.mlp.down_proj" for index in range(2)}
        (line,) = log_lines(llm)
        assert line.startswith("fusedfp8 leaves model.layers.*.mlp.down_proj on the engine's kernel: it is narrower")
        assert_agrees(llm, checkpoint.reference)


@pytest.mark.parametrize(("model", "kind"), [("dense", "bf16"), ("ragged", "bf16"), ("ragged", "fp8")])
def test_a_layerwise_reload_holds_no_dense_layer_to_its_end(tmp_path, monkeypatch, model, kind):
    from vllm.model_executor.model_loader.reload import layerwise

    old, new = (checkpoints.write(tmp_path / str(seed), model, kind, seed) for seed in range(2))
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    held = []
    monkeypatch.setattr(layerwise, "_check_requantization_source_fully_loaded", lambda layer, _: held.append(layer))
    with engine(old.folder) as llm:
        assert_reloads_in_place(llm, old, new)
    assert [each.prefix for each in held if "Linear" in type(each).__name__] == []


def test_gpt_oss_loads_from_floats(tmp_path, monkeypatch):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    if not torch.cuda.is_available():  # vLLM's own experts need an op that its wheel lacks on a CPU
        monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda self, layer: None)
    sizes = dict(checkpoints.SIZES, head_dim=64, num_local_experts=4, num_experts_per_tok=2, intermediate_size=128)
    transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes)).bfloat16().save_pretrained(tmp_path)
    with engine(str(tmp_path)) as llm:
        assert all(name.endswith("experts") for name in layers_left(llm))
        assert any("its experts have biases" in line for line in log_lines(llm))


@pytest.mark.parametrize(("ranks", "expert_parallel"), [(1, False), (2, False), (2, True)])
def test_gpt_oss_is_served_as_published_and_reloads(tmp_path, noting_kernels, ranks, expert_parallel):
    old, new = (checkpoints.write_gpt_oss(tmp_path / str(seed), seed) for seed in range(2))
    options = dict(tensor_parallel_size=ranks, enable_expert_parallel=expert_parallel, compiled=ranks == 1)
    with engine(old.folder, **options) as llm:
        assert {name.rpartition(".")[2] for name in layers_left(llm)} == {"qkv_proj", "o_proj"}  # they are floats
        assert_agrees(llm, old.reference)
        assert_reloads_in_place(llm, old, new)
        assert_precompile_covers(llm, old.folder, ranks, expert_parallel)


@pytest.mark.parametrize("lacking", ["down_proj_blocks", "down_proj_scales", "gate_up_proj_bias"])
def test_gpt_oss_without_one_of_its_tensors_is_refused(tmp_path, lacking):
    tensors = checkpoints.write_gpt_oss(tmp_path).tensors
    del tensors["model.layers.1.mlp.experts." + lacking]
    publishing.write(tmp_path / "model.safetensors", tensors)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.* the checkpoint"), engine(str(tmp_path)):
        pass


def test_two_ranks_serve_mxfp4_experts_that_are_stored_apart(tmp_path, noting_kernels):
    old, new = (checkpoints.write_fp4_apart(tmp_path / str(seed), "_scale", seed) for seed in range(2))
    with engine(old.folder, tensor_parallel_size=2) as llm:
        assert not layers_left(llm)
        assert_agrees(llm, old.reference)
        assert_reloads_in_place(llm, old, new)
        assert_precompile_covers(llm, old.folder, 2)


def test_deepseek_v4_s_experts_are_taken_with_their_limit(tmp_path):
    """Its attention needs kernels that the wheel lacks on a CPU, so one of its expert layers is built by itself."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    tensors = four_bit.publish(tmp_path, "deepseek_v4")
    reference = four_bit.dequantized_by_transformers(tmp_path).model.layers[0].mlp.experts
    options = dict(quantization="fusedfp8", skip_tokenizer_init=True, max_model_len=128, enforce_eager=True)
    config = EngineArgs(str(tmp_path), **options).create_engine_config()
    assert config.quant_config.get_name() == "deepseek_v4_fp8"
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/rendezvous", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            sizes = dict(num_experts=4, top_k=2, hidden_size=256, intermediate_size=128, params_dtype=torch.bfloat16)
            layer = FusedMoEFactory(
                **sizes, quant_config=config.quant_config, prefix="experts", swiglu_limit=1.0
            ).routed_experts
        finally:
            distributed.cleanup_dist_env_and_memory()
    for key in (key for key in tensors if key.startswith("layers.0.ffn.experts.")):
        expert, matrix, part = key.split(".")[-3:]
        name = ("w2_weight" if matrix == "w2" else "w13_weight") + "_scale" * (part == "scale")
        getattr(layer, name).weight_loader(getattr(layer, name), tensors[key], name, matrix, int(expert))
    layer.quant_method.process_weights_after_loading(layer)
    x, (weights, ids) = 2 * torch.randn(24, 256).bfloat16(), torch.rand(24, 4).topk(2)
    with torch.no_grad():
        assert distance(layer.quant_method.apply(layer, x, weights, ids), reference(x.float(), ids, weights)) < 0.08


def test_vllm_s_batch_invariant_mode_turns_on_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM cannot turn that mode off again, so the worker gets a process of its own.
    with engine(checkpoints.write(tmp_path).folder, distributed_executor_backend="mp") as llm:
        assert llm.collective_rpc("is_batch_invariant") == [True]


def test_a_checkpoint_that_lacks_a_scale_is_refused(tmp_path):
    tensors = checkpoints.write(tmp_path).tensors
    del tensors["model.layers.1.self_attn.k_proj.weight_scale_inv"]
    publishing.write(tmp_path / "model.safetensors", tensors)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.qkv_proj has scales that"), engine(str(tmp_path)):
        pass


def test_another_quantization_is_refused(tmp_path):
    checkpoint = checkpoints.write(tmp_path)
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}}
    with pytest.raises(ValueError, match="'awq' is not supported"), engine(checkpoint.folder, hf_overrides=awq):
        pass


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_an_earlier_version_is_an_error_only_for_those_who_ask(tmp_path, monkeypatch, kind):
    from vllm import EngineArgs

    checkpoint, version = checkpoints.write(tmp_path, kind=kind), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.35.0" if name == "vllm" else version(name))
    config = EngineArgs(checkpoint.folder, skip_tokenizer_init=True).create_engine_config()
    assert type(config.quant_config).__name__ == {"bf16": "NoneType", "fp8": "Fp8Config"}[kind]
    with pytest.raises(ValueError, match=r"needs vllm 0\.36 or later, but 0\.35\.0 is installed"):
        EngineArgs(checkpoint.folder, skip_tokenizer_init=True, quantization="fusedfp8").create_engine_config()


def test_a_later_version_serves_while_its_hooks_are_unchanged(tmp_path, monkeypatch):
    from vllm import EngineArgs
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    folder, version = checkpoints.write(tmp_path).folder, metadata.version

    def config_under(later):
        monkeypatch.setattr(metadata, "version", lambda name: later if name == "vllm" else version(name))
        return EngineArgs(folder, skip_tokenizer_init=True, quantization="fusedfp8").create_engine_config()

    assert type(config_under("0.37.0rc1").quant_config).__name__ == "FP8Checkpoint"
    monkeypatch.setattr(RoutedExperts, "__init__", lambda self, a_new_setting: None)
    with pytest.raises(ValueError, match=r"0\.38\.0 is installed, and has changed .*:RoutedExperts"):
        config_under("0.38.0")


def test_registering_imports_nothing():
    program = """
import sys, vllm.engine.arg_utils
before = set(sys.modules)
import fusedfp8_plugins
fusedfp8_plugins.register_vllm()
print(sorted(set(sys.modules) - before))
assert "fusedfp8" in sys.modules["vllm.model_executor.layers.quantization"].QUANTIZATION_METHODS
"""
    assert run_python("-c", program).splitlines()[-1] == "['fusedfp8_plugins']"


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_captured_graphs_serve_again_after_sleep(tmp_path, level):
    """The deeper level drops the weights."""
    old, new = (checkpoints.write(tmp_path / str(seed), "glm", "bf16", seed) for seed in range(2))
    with engine(old.folder, compiled=True, enable_sleep_mode=True) as llm:
        assert_agrees(llm, old.reference)
        llm.sleep(level)
        llm.wake_up()
        if level == 1:
            assert_agrees(llm, old.reference)
        assert_reloads_in_place(llm, old, new)


@pytest.mark.hub
@torch.no_grad()
def test_a_real_model_has_the_loss_that_it_has_in_transformers():
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(topics["execmodel"]).input_ids[:1024]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16).to(device)
    fusedfp8.convert(model, freeze=True, min_features=0)
    expected = model(text := torch.tensor([tokens], device=device), labels=text).loss.item()
    with engine(SMOLLM2, compiled=device == "cuda", max_model_len=2048, kv_cache_memory_bytes=1 << 26) as llm:
        llm.collective_rpc("note_hidden_states")
        generate(llm, [tokens])
        (loss,) = llm.collective_rpc("loss_of_first_prompt", args=(tokens,))
        print(f"the loss is {loss:.4f} in vLLM and {expected:.4f} in transformers")
        assert not layers_left(llm) and abs(loss - expected) < 0.02


@pytest.mark.hub
def test_the_http_server_answers_in_sensible_text(tmp_path):
    import requests

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", SMOLLM2]
    command += f"--quantization fusedfp8 --host 127.0.0.1 --port {port} --enforce-eager --max-model-len 128".split()
    command += ["--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.05", "-cc", json.dumps(COMPILATION)]
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    with (log := tmp_path / "log").open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-6000:]
                time.sleep(0.5)
            answer = requests.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=question | {"max_tokens": 8})
        finally:
            server.terminate()
    assert "Paris" in answer.json()["choices"][0]["message"]["content"]
    assert "FusedFP8LinearMethod" in log.read_text() and "fusedfp8 leaves" not in log.read_text()


@pytest.mark.parametrize(
    "sizes",
    [
        dict(checkpoints.MODELS["moe"], architectures=["Qwen3MoeForCausalLM"], mlp_only_layers=[], dtype="bfloat16"),
        serving.MODELS["gpt-oss-20b"] | checkpoints.SIZES | {"head_dim": 64, "num_local_experts": 4},
        serving.MODELS["deepseek-v3-shard"] | checkpoints.MODELS["deepseek"] | {"first_k_dense_replace": 0},
    ],
    ids=["fp8", "mxfp4", "deepseek"],
)
def test_the_benchmark_times_every_case_in_both_engines(sizes):
    workload = Workload(batches=(1, 3), prefill=32, context=16, steps=2, prompts=2, rounds=2)
    # vLLM's own FP8 kernels need a GPU, so both sides are ours.
    options = dict(quantization="fusedfp8", enforce_eager=True, compilation_config=COMPILATION)
    options |= dict(kv_cache_memory_bytes=1 << 24)  # its blocks are larger on a CPU
    result = serving.race(sizes | {"num_hidden_layers": 1}, workload, **options)
    assert list(result.speedups) == ["decode 1", "decode 3", "prefill 32"]
    for rounds in result.milliseconds.values():
        assert {name: len(times) for name, times in rounds.items()} == {"vllm": 2, "fusedfp8": 2}
    assert result.same_tokens == dict.fromkeys(result.speedups, 1)
    assert table(result, "").row_count == 5
