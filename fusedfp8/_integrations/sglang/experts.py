"""SGLang's expert layers. Its dispatcher makes the ids local, and the model sums over the ranks."""

from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_lora, get_model
from sglang.srt.utils import is_cpu

from ..._frozen.fp4_layout import GPT_OSS
from ..._ops.contract import BoundOp
from ..serving.experts import gate_for
from ..serving.fp4_experts import GptOssExperts, experts_class
from ..serving.kernels import compile_experts_ahead
from ..serving.methods import ExpertsMethod
from ..serving.storage import Storage, refuse_any


class FusedFP8MoEMethod(ExpertsMethod, FusedMoEMethodBase):
    def __init__(self, layer: Any, name: str, storage: Storage) -> None:
        self.storage = storage
        sizes = layer.num_local_experts, layer.hidden_size, layer.intermediate_size_per_partition * layer.moe_tp_size
        described = self.gate_of(layer), sizes, layer.moe_tp_size, layer.params_dtype, layer.moe_tp_rank
        self.experts = experts_class(storage)(name, storage, *described)
        if isinstance(self.experts, GptOssExperts):
            self.experts.bias_names = "w13_weight_bias", "w2_weight_bias"

    def gate_of(self, layer: Any) -> BoundOp:
        moe, runner = layer.moe_runner_config, get_moe_runner_backend()
        settings = moe.gemm1_clamp_limit, moe.gemm1_alpha, moe.gemm1_beta, moe.swiglu_limit
        is_gpt_oss = self.storage.fp4 == GPT_OSS
        # Those of the settings that our gate has.
        clamp, alpha = settings[:2] if is_gpt_oss else (None, None)
        limit = moe.swiglu_limit if self.storage.fp4 and not is_gpt_oss else None
        is_like_gpt_oss = layer.with_bias and moe.gate_up_interleaved and None not in (clamp, alpha)
        obstacles = {
            "LoRA is on": get_lora().enable_lora or get_lora().lora_paths,
            "its tokens arrive through all-to-all kernels": not get_moe_a2a_backend().is_none(),
            f"--moe-runner-backend asks for {runner.value}": not runner.is_auto(),
            "its experts have biases": layer.with_bias and not is_gpt_oss,
            "its MXFP4 is not gpt-oss's": is_gpt_oss and not is_like_gpt_oss,
            "shared experts are stacked with its MXFP4": self.storage.fp4 and layer.num_fused_shared_experts,
            "its experts have no gate": not moe.is_gated,
            "its gate is clamped or scaled": settings != (clamp, alpha, None, limit),
            "the router's weights multiply its input": moe.apply_router_weight_on_input,
            "the model sums the experts' rows itself": moe.no_combine or moe.no_combine_rows,
            "its checkpoint is sharded already": layer.use_presharded_weights,
        }
        refuse_any(obstacles)
        return gate_for(moe.activation, layer.num_local_experts, clamp or limit or None, alpha)

    def create_weights(self, layer: Any, *, weight_loader: Any, **sizes: Any) -> None:
        if weight_loader != layer.weight_loader:  # SGLang tells this only now, too late to leave the layer to it
            raise ValueError(
                f"--quantization fusedfp8 cannot serve {self.experts.name}, as the model loads all of its experts at "
                "once, in a layout of its own: serve this model without it"
            )

        def is_local(parameter: torch.Tensor, expert: int) -> bool:
            return bool(list(layer._weight_loader_expert_ids(parameter, expert)))

        self.experts.create_weights(layer, weight_loader, is_local)
        compile_experts_ahead(self.experts)
        if isinstance(self.experts, GptOssExperts) and get_model().load_format == "dummy":
            for scale in (layer.w13_weight_scale, layer.w2_weight_scale):  # SGLang's dummy weights leave these out
                scale.data.zero_()

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        choices, factor = dispatch_output.topk_output, self.moe_runner_config.routed_scaling_factor
        weights = choices.topk_weights
        if factor not in (None, 1) and not is_cpu():  # there, SGLang's models apply it themselves
            weights = weights * factor
        return StandardCombineInput(self.experts.apply(layer, dispatch_output.hidden_states, choices.topk_ids, weights))
