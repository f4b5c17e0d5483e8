"""SGLang's dense layers."""

from typing import Any

from sglang.srt.distributed.device_communicators.pynccl_allocator import is_symmetric_memory_enabled
from sglang.srt.layers import activation, linear
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.runtime_context import get_forward, get_parallel

from ..._checkpoints.grid import PER_TENSOR
from ..._formats.blocks import BLOCK
from ..._formats.fp8_tensor import FP8Tensor
from ..._formats.recipe import has_whole_rows
from ..serving import loading
from ..serving.dense import check_loader
from ..serving.methods import DenseMethod
from ..serving.storage import Storage, Unsupported


class FusedFP8LinearMethod(DenseMethod, LinearMethodBase):
    layers, activations = linear, activation

    def __init__(self, layer: Any, name: str, storage: Storage) -> None:
        check_loader(layer, linear)
        if name.endswith(".kv_b_proj"):
            raise Unsupported("the model folds its weight into attention")
        if name.endswith(".fused_qkv_a_proj_with_mqa") and storage.grid == PER_TENSOR:
            raise ValueError(
                f"--quantization fusedfp8 cannot serve {name} with a scale for each tensor: SGLang joins two matrices "
                "there, and drops the second one's scale"
            )
        if is_symmetric_memory_enabled() and _has_shards_that_cut_blocks(layer, storage):
            raise Unsupported(
                "--enable-symm-mem needs the same allocations on every rank, and only some would pad its input"
            )
        super().__init__(name, storage)

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        super().create_weights(layer, *sizes, **attributes)
        scale, other_name = "weight" + self.storage.scale_suffix, "weight" + loading.other_suffix(self.storage)
        if not (self.storage.in_floats or hasattr(layer, other_name)):  # SGLang's Llama renames a block's scales
            loading.add_inlet(layer, other_name, getattr(layer, scale).weight_loader)
        # Loaders find these among the parameters. Models that look for such an attribute would compute with it.
        vars(layer).update(dict.fromkeys(layer._parameters.keys() & {other_name, *loading.STATIC_SCALES}))

    def ranks_of(self, layer: Any) -> tuple[int, int]:
        if isinstance(layer, linear.ReplicatedLinear):
            return 0, 0
        key_group = getattr(layer, "kv_tp_group", layer.tp_group)
        return linear.get_group_rank_size(layer.tp_group)[0], linear.get_group_rank_size(key_group)[0]

    def has_bias(self, layer: Any) -> bool:
        return bool(layer.with_bias)

    def may_defer(self) -> bool:
        if get_parallel().pp_size > 1:  # a pipeline's early receive holds SMs, and a chain would wait for them
            return False
        return not get_forward().sp_active  # there the layers go around their methods' plain calls

    def tokens_of(self, x: Any) -> Any:
        """A model may have cast them already, for several layers."""
        return FP8Tensor(x[0], x[1], self.storage.recipe) if isinstance(x, tuple) else x


def _has_shards_that_cut_blocks(layer: Any, storage: Storage) -> bool:
    if not isinstance(layer, linear.RowParallelLinear) or has_whole_rows(storage.recipe):
        return False
    ranks = linear.get_group_rank_size(layer.tp_group)[1]
    return bool(ranks > 1 and layer.input_size // ranks % BLOCK)
