"""Runs SGLang's model runner without the kernels that it ships compiled.

On a CPU, its attention and its small ops take their own PyTorch forms. On a GPU only RMSNorm does: SGLang compiles the
others itself, with Triton and nvcc.
"""

import gc
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path

LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENTS = {
    "cpu": {"SGLANG_USE_CPU_ENGINE": "1", "CUDA_VISIBLE_DEVICES": ""},
    "cuda": {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"},
}
COMMON = "--quantization fusedfp8 --max-total-tokens 1024 --skip-tokenizer-init --disable-prefill-cuda-graph"
ARGUMENTS = {
    "cpu": f"{COMMON} --device cpu --attention-backend torch_native --disable-decode-cuda-graph",
    "cuda": f"{COMMON} --device cuda --attention-backend triton --sampling-backend pytorch --cuda-graph-bs-decode 4",
}
MODELS = "llama", "qwen3", "qwen3_moe", "gpt_oss", "glm4_moe"
# SGLang imports these as it starts.
ABSENT = (
    "sgl_kernel",  # built for one version of torch
    "torchvision",  # likewise
    "sglang.srt.multimodal.exact_gpu_image_preprocess",  # it needs torchvision
    "sglang.kernels.ops.gemm.cutedsl_dual_gemm",  # it needs CUTLASS, and serves only SGLang's own methods
)


class Absent(types.ModuleType):
    """Any name can be imported from it, and none can be called."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")


class AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.startswith(ABSENT):
            return importlib.machinery.ModuleSpec(name, self)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def set_up(device="cpu"):
    import transformers.utils

    # Importing every model would take longer than the tests.
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    unused = ",".join(file.stem for file in models.glob("*.py") if file.stem not in MODELS)
    os.environ.update(LOOPBACK | ENVIRONMENTS[device], SGLANG_DISABLED_MODEL_ARCHS=unused)
    gc.collect = lambda *_: 0  # its many calls would be most of a model's start
    transformers.utils.is_torchvision_available()  # it remembers the true answer
    sys.meta_path.insert(0, AbsentPackages())
    if device == "cuda":
        importlib.import_module("sgl_kernel.utils").is_arch_support_pdl = lambda: False
        norm = importlib.import_module("sglang.srt.layers.layernorm").RMSNorm
        norm.forward_cuda = norm.forward_native
