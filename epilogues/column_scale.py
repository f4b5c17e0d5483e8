from torch import Tensor

from fusedfp8._ops.contract import PerColumn, epilogue


@epilogue(cuda="return x * scale;")
def column_scale(x: Tensor, scale: PerColumn) -> Tensor:
    """Multiplies each column by its own factor."""
    return x * scale
