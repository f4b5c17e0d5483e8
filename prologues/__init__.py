"""Ops on the input, applied in the cast. Each file defines one, by the contract that any user's op follows."""

from .channel_scale import channel_scale
from .geglu import geglu
from .gelu import gelu
from .rms_norm import rms_norm
from .silu import silu
from .swiglu import swiglu

__all__ = ["channel_scale", "geglu", "gelu", "rms_norm", "silu", "swiglu"]
