"""`precompile`: fill the cache ahead of time."""

import copy
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.blocks import BLOCK, FLOAT_DTYPES, FP8
from .._base.call import LinearCall
from .._base.chain import Chain, flatten, is_gated
from .._base.contract import BoundOp, Kind
from .._jit.cache import ensure_cached
from .._jit.render import Source
from .._kernels.choice import menu
from .._kernels.problem import Problem
from .._kernels.source import gemm_source, quantize_source
from .._torch import library


class Precompiled(NamedTuple):
    kernels: int  # that the layers can need
    compiled: int  # of those, the ones that were not in the cache yet


def precompile(*a: Any) -> None: ...
