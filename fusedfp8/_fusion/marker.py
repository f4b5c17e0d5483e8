"""The op that marks a layer's output under torch.compile. The passes start from it, and take it out."""

import hashlib
from pathlib import Path

import torch

_SOURCES = sorted(Path(__file__).parents[1].glob("**/*.py"))
# It is part of the graph, and so of the keys of Inductor's caches. Graphs with no fused layer keep their keys.
PASS_VERSION = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCES)).hexdigest()[:16]


@torch.library.custom_op("fusedfp8::fusable", mutates_args=())
def fusable(product: torch.Tensor, version: str) -> torch.Tensor:
    return product.clone()  # an op cannot return its input. Only a backend other than Inductor gets here


fusable.register_autograd(lambda ctx, gradient: (gradient, None))
MARKER = torch.ops.fusedfp8.fusable.default
