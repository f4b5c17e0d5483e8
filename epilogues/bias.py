from torch import Tensor

from fusedfp8._ops.contract import PerColumn, epilogue


@epilogue(cuda="return x + bias;")
def bias(x: Tensor, bias: PerColumn) -> Tensor:
    """Adds a value to each column."""
    return x + bias
