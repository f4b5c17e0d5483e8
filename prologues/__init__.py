"""Ops on the input, applied in the cast. Each file defines one, by the contract that any user's op follows."""

from .channel_scale import channel_scale
from .geglu import geglu
from .gelu import gelu
from .layer_norm import layer_norm
from .rms_norm import rms_norm
from .silu import silu
from .swiglu import swiglu

__all__ = ["channel_scale", "geglu", "gelu", "layer_norm", "rms_norm", "silu", "swiglu"]
