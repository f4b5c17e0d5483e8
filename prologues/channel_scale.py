from torch import Tensor

from fusedfp8._ops.contract import PerColumn, prologue


@prologue(cuda="return x * scale;")
def channel_scale(x: Tensor, scale: PerColumn) -> Tensor:
    """Multiplies each input channel by its own factor, as SmoothQuant does to tame outliers."""
    return x * scale
