from torch import Tensor

from fusedfp8._ops.contract import epilogue


@epilogue(cuda="return x < 0 ? 0 : x * x;")
def relu_squared(x: Tensor) -> Tensor:
    return x.relu().square()
