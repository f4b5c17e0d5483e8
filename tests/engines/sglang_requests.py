"""What the plug-in does to SGLang before, and apart from, a model's run: `sglang_requests.py FP8_MODEL GPT_OSS`."""

import json
import sys
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang_stand_ins
import torch

IN_A_BLOCK = {"prefix": "model.layers.0.mlp.down_proj", "params_dtype": torch.bfloat16}


def only_those_who_ask_meet_fusedfp8(folder):
    import sglang.launch_server
    import sglang.srt.configs.model_config as models  # every process of a server imports these two

    before = set(sys.modules)
    sglang.launch_server.load_plugins()
    assert set(sys.modules) - before == {"fusedfp8_plugins"}, set(sys.modules) - before

    version = metadata.version
    with mock.patch.object(metadata, "version", lambda name: "0.5.9" if name == "sglang" else version(name)):
        assert models.ModelConfig(folder).quantization == "fp8"
        assert "fusedfp8" not in sys.modules
        with pytest.raises(ValueError, match=r"needs sglang 1\.0 or later, but 0\.5\.9 is installed"):
            models.ModelConfig(folder, quantization="fusedfp8")
    with mock.patch.object(metadata, "version", lambda name: "1.1.0" if name == "sglang" else version(name)):
        assert models.ModelConfig(folder, quantization="fusedfp8").quantization == "fusedfp8"
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}}
    with pytest.raises(ValueError, match="'awq' is not supported"):
        models.ModelConfig(folder, quantization="fusedfp8", model_override_args=json.dumps(awq))


def deterministic_inference_turns_on_batch_invariance():
    from sglang.srt.batch_invariant_ops import batch_invariant_ops
    from sglang.srt.layers.linear import ReplicatedLinear

    from fusedfp8._calls import settings
    from fusedfp8._integrations.sglang.config import FloatCheckpoint

    with mock.patch.object(batch_invariant_ops, "_batch_invariant_MODE", True):  # turning it on needs a GPU
        ReplicatedLinear(128, 128, **IN_A_BLOCK, quant_config=FloatCheckpoint())
    assert settings.current.batch_invariant


def an_input_that_is_cast_already_gives_the_same():
    from sglang.srt.layers.linear import ReplicatedLinear

    import fusedfp8
    from fusedfp8._integrations.sglang.config import FloatCheckpoint

    layer = ReplicatedLinear(256, 128, bias=False, **IN_A_BLOCK, quant_config=FloatCheckpoint())
    layer.weight.weight_loader(layer.weight, torch.randn(128, 256))
    x = torch.randn(3, 256).bfloat16()
    cast = fusedfp8.quantize(x)
    assert torch.equal(layer((cast.data, cast.scale))[0], layer(x)[0])


def deepseek_s_mlp_is_fused_unless_it_must_not_be():
    from chain_counting import counting_chains
    from sglang.srt.models import deepseek_v2, kimi_k3, qwen2_moe
    from sglang.srt.runtime_context import get_forward, get_parallel
    from tiny_models import distance

    import fusedfp8
    from fusedfp8._integrations.serving.hooks import is_a_known_forward
    from fusedfp8._integrations.sglang.config import FloatCheckpoint

    assert is_a_known_forward(qwen2_moe.Qwen2MoeMLP.forward) and is_a_known_forward(kimi_k3.KimiK3MLP.forward)
    torch.set_default_dtype(torch.bfloat16)
    get_parallel().override_permanently(tp_group=None, pp_size=1)
    options = {"prefix": "model.layers.0.mlp", "parallel_group": "replicated"}
    mlp = deepseek_v2.DeepseekV2MLP(256, 128, "silu", FloatCheckpoint(), **options)
    for layer in (mlp.gate_up_proj, mlp.down_proj):
        layer.weight.weight_loader(layer.weight, torch.randn(layer.weight.shape) / 16)
    x, chains = torch.randn(3, 256), counting_chains()
    fused, cast = mlp(x), fusedfp8.quantize(x)
    assert torch.equal(mlp(x, gateup_pre_quant=(cast.data, cast.scale)), fused) and len(chains) == 2
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="eager")(x), fused)
    chains.clear()

    with mlp.act_fn.register_forward_hook(lambda layer, inputs, out: out * 2):
        assert 0 < distance(mlp(x), 2 * fused) < 0.05
    with get_forward().scoped(sp_active=True):
        mlp(x)
    with get_parallel().override(pp_size=2):
        mlp(x)
    with mock.patch.object(mlp, "swiglu_limit", 1.0), mock.patch.object(deepseek_v2, "silu_and_mul_clamp") as clamp:
        mlp(x)
    assert clamp.called and not chains
    get_parallel().clear_stamp()
    torch.set_default_dtype(torch.float32)


def on_a_gpu_the_experts_apply_the_routed_scaling_factor():
    from fusedfp8._integrations.sglang import experts

    method = object.__new__(experts.FusedFP8MoEMethod)
    method.experts = SimpleNamespace(apply=lambda layer, x, ids, weights: weights)
    method.create_moe_runner(None, SimpleNamespace(routed_scaling_factor=2.5))
    choices = SimpleNamespace(topk_ids=None, topk_weights=torch.ones(1))
    with mock.patch.object(experts, "is_cpu", lambda: False):
        assert method.apply(None, SimpleNamespace(hidden_states=None, topk_output=choices)).hidden_states == 2.5


def mixtral_keeps_its_fused_experts(folder):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader
    from sglang.srt.models.registry import ModelRegistry

    config = ModelConfig(folder, quantization="fusedfp8")
    config.hf_config.architectures = ["MixtralForCausalLM"]
    with mock.patch.multiple(
        type(ModelRegistry), is_arch_supported=lambda *_: True, resolve_model_cls=lambda _, names: (None, names[0])
    ):
        assert loader.get_model_architecture(config)[1] == "MixtralForCausalLM"
    assert config.quantization == "fusedfp8"


def symmetric_memory_leaves_shards_that_only_some_ranks_would_pad():
    from sglang.srt.layers import linear

    from fusedfp8._integrations.serving.storage import FLOATS, Unsupported
    from fusedfp8._integrations.sglang import linear as ours

    def method(width, symmetric):
        layer = object.__new__(linear.RowParallelLinear)
        vars(layer).update(input_size=width, tp_group=None)
        with (
            mock.patch.object(ours, "is_symmetric_memory_enabled", lambda: symmetric),
            mock.patch.object(linear, "get_group_rank_size", lambda group: (0, 2)),
        ):
            return ours.FusedFP8LinearMethod(layer, "down_proj", FLOATS)

    assert method(384, False) and method(512, True)
    with pytest.raises(Unsupported, match="--enable-symm-mem"):
        method(384, True)


def experts_that_load_all_at_once_are_refused():
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

    from fusedfp8._integrations.sglang import experts

    method, layer = object.__new__(experts.FusedFP8MoEMethod), object.__new__(FusedMoE)
    method.experts = SimpleNamespace(name="experts")
    with pytest.raises(ValueError, match="loads all of its experts at once"):
        method.create_weights(layer, weight_loader=layer.weight_loader_fused)


def sglang_s_own_runner_for_mxfp4_is_not_taken_for_the_user_s(folder):
    from sglang.srt.arg_groups import overrides
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import prepare_server_args

    def runner(*options):
        arguments = prepare_server_args(["--model-path", folder, "--device", "cpu", *options])
        config = overrides.model_config_of(arguments).hf_config
        with override_platform(is_sm90=True):
            declared = overrides.collect_model_override_declarations("GptOssForCausalLM", arguments, config)
        return [None, *(each["moe_runner_backend"] for _, each in declared if "moe_runner_backend" in each)][-1]

    assert runner("--quantization", "fusedfp8") == "auto"
    assert runner("--quantization", "fusedfp8", "--moe-runner-backend", "marlin") is None
    assert runner() == "marlin"


if __name__ == "__main__":
    sglang_stand_ins.set_up()
    only_those_who_ask_meet_fusedfp8(sys.argv[1])
    deterministic_inference_turns_on_batch_invariance()
    an_input_that_is_cast_already_gives_the_same()
    deepseek_s_mlp_is_fused_unless_it_must_not_be()
    mixtral_keeps_its_fused_experts(sys.argv[1])
    symmetric_memory_leaves_shards_that_only_some_ranks_would_pad()
    experts_that_load_all_at_once_are_refused()
    on_a_gpu_the_experts_apply_the_routed_scaling_factor()
    sglang_s_own_runner_for_mxfp4_is_not_taken_for_the_user_s(sys.argv[2])
