from torch import Tensor

from fusedfp8._ops.contract import PerElement, epilogue


@epilogue(cuda="return x + tensor;")
def residual(x: Tensor, tensor: PerElement) -> Tensor:
    """Adds a tensor of the output's shape."""
    return x + tensor
