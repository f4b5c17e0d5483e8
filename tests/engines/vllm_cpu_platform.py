"""Apart from `vllm_on_cpu`, which is imported before vLLM can choose its platform."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # on x86, vLLM's runner needs Triton

    @classmethod
    def import_kernels(cls):
        """The wheel's are for CUDA. A pass looks for this one in each graph."""
        if not hasattr(torch.ops._C, "rotary_embedding"):
            torch.library.define("_C::rotary_embedding", "(Tensor positions) -> ()")

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Compiles as on a GPU: in pieces, with vLLM's IR ops and its pass manager. Its CPU platform has neither."""
        from vllm.config import CompilationMode  # which needs the platform

        compilation = vllm_config.compilation_config
        mode, compilation.mode = compilation.mode, CompilationMode.NONE
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.compile_sizes = mode, []
