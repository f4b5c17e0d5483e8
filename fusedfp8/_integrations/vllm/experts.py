"""vLLM's expert layers. Its runner routes the tokens, runs the shared experts and sums over the ranks."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from ..._frozen.fp4_layout import GPT_OSS
from ..._ops.contract import BoundOp
from ..serving.experts import gate_for
from ..serving.fp4_experts import experts_class
from ..serving.kernels import compile_experts_ahead
from ..serving.methods import ExpertsMethod
from ..serving.storage import Storage, refuse_any

GPT_OSS_GATE = 7.0, 1.702  # the limit and the alpha that "swigluoai" stands for


class FusedFP8MoEMethod(ExpertsMethod, FusedMoEMethodBase):
    supports_pre_processed_weights = True  # nothing is done to them after loading
    supports_eplb = True  # every parameter is a stack of experts

    def __init__(self, layer: Any, name: str, storage: Storage) -> None:
        super().__init__(layer.moe_config)
        moe = layer.moe_config
        sizes = moe.num_local_experts, moe.hidden_dim, moe.intermediate_size
        self.storage, described = storage, (sizes, moe.tp_size, layer.params_dtype, moe.tp_rank)
        self.experts = experts_class(storage)(name, storage, self.gate_of(layer), *described)
        self.first_expert = _first_of_a_run(layer.expert_map_manager)
        if storage.fp4 == GPT_OSS:
            self.weight_dtype = "gpt_oss_mxfp4"  # by this, the model cuts a single expert in whole groups

    def gate_of(self, layer: Any) -> BoundOp:
        moe, is_gpt_oss = layer.moe_config, self.storage.fp4 == GPT_OSS
        limit = layer.swiglu_limit if self.storage.fp4 and not is_gpt_oss else None
        settings = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        obstacles = {
            "LoRA targets it; --lora-target-modules can leave it out": moe.is_lora_enabled,
            "its tokens arrive through all-to-all kernels": moe.moe_parallel_config.use_all2all_kernels,
            f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
            "its experts have biases": moe.has_bias and not is_gpt_oss,
            "its gate is clamped or scaled": settings != (limit, None, None),
            "the router's weights multiply its input": layer.apply_router_weight_on_input,
            "shared experts are stacked with its own": layer.expert_map_manager.num_fused_shared_experts,
        }
        refuse_any(obstacles)
        if is_gpt_oss and moe.activation.value == "swigluoai":
            return gate_for("silu", moe.num_local_experts, *GPT_OSS_GATE)
        return gate_for(moe.activation.value, moe.num_local_experts, limit or None)

    def create_weights(self, layer: Any, *, weight_loader: Any, **sizes: Any) -> None:
        def is_local(parameter: torch.Tensor, expert: int) -> bool:
            return bool(layer._map_global_expert_id_to_local_expert_id(expert) >= 0)

        self.experts.create_weights(layer, weight_loader, is_local)
        compile_experts_ahead(self.experts)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared_experts: Any
    ) -> torch.Tensor:
        if self.first_expert is None:
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        elif self.first_expert:
            topk_ids = topk_ids - self.first_expert
        return self.experts.apply(layer, x, topk_ids, topk_weights)


def _first_of_a_run(manager: Any) -> int | None:
    """This rank's first expert, if its others follow that one, as they do by default. `moe` skips ids outside them."""
    own = [each for each in range(manager.global_num_experts) if manager.is_local_expert(each)]
    return own[0] if all(manager.map_global_to_local(each) == each - own[0] for each in own) else None
