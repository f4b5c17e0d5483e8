from torch import Tensor
from torch.nn import functional

from fusedfp8._ops.contract import epilogue


@epilogue(cuda="return x * fast_sigmoid(x);")
def silu(x: Tensor) -> Tensor:
    return functional.silu(x)
