import torch
from torch import Tensor

from fusedfp8._ops.contract import Scalar, epilogue


@epilogue(cuda="return cap * tanhf(x * (1 / cap));")
def softcap(x: Tensor, cap: Scalar) -> Tensor:
    """Squeezes values smoothly into (-cap, cap)."""
    return cap * torch.tanh(x / cap)
