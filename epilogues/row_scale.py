from torch import Tensor

from fusedfp8._ops.contract import PerRow, epilogue


@epilogue(cuda="return x * scale;")
def row_scale(x: Tensor, scale: PerRow) -> Tensor:
    """Multiplies each token's output by its own factor."""
    return x * scale
