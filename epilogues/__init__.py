"""Ops on the product. Each file defines one, by the contract that any user's op follows."""

from .bias import bias
from .clamped_swiglu import clamped_swiglu
from .column_scale import column_scale
from .geglu import geglu
from .gelu import gelu
from .limited_swiglu import limited_swiglu
from .relu import relu
from .relu_squared import relu_squared
from .residual import residual
from .row_scale import row_scale
from .silu import silu
from .softcap import softcap
from .swiglu import swiglu

__all__ = [
    "bias",
    "clamped_swiglu",
    "column_scale",
    "geglu",
    "gelu",
    "limited_swiglu",
    "relu",
    "relu_squared",
    "residual",
    "row_scale",
    "silu",
    "softcap",
    "swiglu",
]
