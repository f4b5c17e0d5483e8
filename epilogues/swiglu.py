from torch import Tensor
from torch.nn import functional

from fusedfp8._ops.contract import epilogue


@epilogue(cuda="return gate * fast_sigmoid(gate) * up;")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Halves the width: the first half of the columns gates the second."""
    return functional.silu(gate) * up
