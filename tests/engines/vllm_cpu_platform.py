"""Apart from `vllm_on_cpu`, which is imported before vLLM can choose its platform."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# vLLM compares each op that writes to its input, such as an expert layer, with these.
OPS_THAT_A_PASS_LOOKS_FOR = (
    "rotary_embedding",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm",
    "rms_norm_static_fp8_quant",
    "silu_and_mul",
    "silu_and_mul_quant",
    "fused_qk_norm_rope",
)


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # on x86, vLLM's runner needs Triton

    @classmethod
    def import_kernels(cls):
        """The wheel's are for CUDA, so these get a name and no kernel."""
        for name in OPS_THAT_A_PASS_LOOKS_FOR:
            if not hasattr(torch.ops._C, name):
                torch.library.define(f"_C::{name}", "(Tensor x) -> ()")

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Compiles as on a GPU: in pieces, with vLLM's IR ops and its pass manager. Its CPU platform has neither."""
        from vllm.config import CompilationMode  # which needs the platform

        compilation = vllm_config.compilation_config
        mode, compilation.mode = compilation.mode, CompilationMode.NONE
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.compile_sizes = mode, []
