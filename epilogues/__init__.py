"""Ops on the product. Each file defines one, by the contract that any user's op follows."""

from .bias import bias
from .column_scale import column_scale
from .geglu import geglu
from .gelu import gelu
from .relu import relu
from .residual import residual
from .row_scale import row_scale
from .silu import silu
from .softcap import softcap
from .swiglu import swiglu

__all__ = ["bias", "column_scale", "geglu", "gelu", "relu", "residual", "row_scale", "silu", "softcap", "swiglu"]
