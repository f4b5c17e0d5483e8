"""Runs SGLang's model runner on a CPU, with its attention and its small ops in PyTorch."""

import gc
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path

ENVIRONMENT = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ARGUMENTS = [
    *("--quantization", "fusedfp8", "--device", "cpu", "--attention-backend", "torch_native"),
    *("--max-total-tokens", "1024", "--skip-tokenizer-init"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
]
MODELS = "llama", "qwen3", "qwen3_moe", "gpt_oss", "glm4_moe"
# SGLang imports these as it starts. The first two exist only for torch's CUDA builds, and the third needs the second.
ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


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


def set_up():
    import transformers.utils

    # Importing every model would take longer than the tests.
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    unused = ",".join(file.stem for file in models.glob("*.py") if file.stem not in MODELS)
    os.environ.update(ENVIRONMENT, SGLANG_DISABLED_MODEL_ARCHS=unused)
    gc.collect = lambda *_: 0  # its many calls would be most of a model's start
    transformers.utils.is_torchvision_available()  # it remembers the true answer
    sys.meta_path.insert(0, AbsentPackages())
