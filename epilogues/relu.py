from torch import Tensor

from fusedfp8._ops.contract import epilogue


# Not `fmaxf`, which would hide a NaN.
@epilogue(cuda="return x < 0 ? 0 : x;")
def relu(x: Tensor) -> Tensor:
    return x.relu()
