"""What the plug-in does to SGLang before, and apart from, any model's run: `sglang_requests.py FP8_CHECKPOINT`."""

import json
import sys
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang_on_cpu
import torch


def only_those_who_ask_meet_fusedfp8(folder):
    import sglang.launch_server
    import sglang.srt.configs.model_config as models  # every process of a server imports these two

    before = set(sys.modules)
    sglang.launch_server.load_plugins()
    assert set(sys.modules) - before == {"fusedfp8_plugins"}, set(sys.modules) - before

    version = metadata.version
    with mock.patch.object(metadata, "version", lambda name: "2.0.0" if name == "sglang" else version(name)):
        assert models.ModelConfig(folder).quantization == "fp8"
        assert "fusedfp8" not in sys.modules
        with pytest.raises(ValueError, match=r"needs sglang 1\.0\.x, but 2\.0\.0 is installed"):
            models.ModelConfig(folder, quantization="fusedfp8")
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}}
    with pytest.raises(ValueError, match="'awq' is not supported"):
        models.ModelConfig(folder, quantization="fusedfp8", model_override_args=json.dumps(awq))


def deterministic_inference_turns_on_batch_invariance():
    from sglang.srt.batch_invariant_ops import batch_invariant_ops
    from sglang.srt.layers.linear import ReplicatedLinear

    from fusedfp8._calls import settings
    from fusedfp8._integrations.sglang.config import FloatCheckpoint

    with mock.patch.object(batch_invariant_ops, "_batch_invariant_MODE", True):  # turning it on needs a GPU
        ReplicatedLinear(128, 128, params_dtype=torch.bfloat16, quant_config=FloatCheckpoint())
    assert settings.current.batch_invariant


def an_input_that_is_cast_already_gives_the_same():
    from sglang.srt.layers.linear import ReplicatedLinear

    import fusedfp8
    from fusedfp8._integrations.sglang.config import FloatCheckpoint

    layer = ReplicatedLinear(256, 128, bias=False, params_dtype=torch.bfloat16, quant_config=FloatCheckpoint())
    layer.weight.weight_loader(layer.weight, torch.randn(128, 256))
    x = torch.randn(3, 256).bfloat16()
    cast = fusedfp8.quantize(x)
    assert torch.equal(layer((cast.data, cast.scale))[0], layer(x)[0])


def on_a_gpu_the_experts_apply_the_routed_scaling_factor():
    from fusedfp8._integrations.sglang import experts

    method = object.__new__(experts.FusedFP8MoEMethod)
    method.experts = SimpleNamespace(apply=lambda layer, x, ids, weights: weights)
    method.create_moe_runner(None, SimpleNamespace(routed_scaling_factor=2.5))
    choices = SimpleNamespace(topk_ids=None, topk_weights=torch.ones(1))
    with mock.patch.object(experts, "is_cpu", lambda: False):
        assert method.apply(None, SimpleNamespace(hidden_states=None, topk_output=choices)).hidden_states == 2.5


if __name__ == "__main__":
    sglang_on_cpu.set_up()
    only_those_who_ask_meet_fusedfp8(sys.argv[1])
    deterministic_inference_turns_on_batch_invariance()
    an_input_that_is_cast_already_gives_the_same()
    on_a_gpu_the_experts_apply_the_routed_scaling_factor()
