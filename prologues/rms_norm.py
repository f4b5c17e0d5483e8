from torch import Tensor

from fusedfp8._ops.contract import PerColumn, Scalar, prologue


@prologue(cuda="return x * weight;", term="return x * x;", factor="return rsqrtf(sum * (1 / width) + eps);")
def rms_norm(x: Tensor, weight: PerColumn, eps: Scalar = 1e-6) -> tuple[Tensor, Tensor]:
    """RMSNorm. The division commutes with the GEMM and is done after it, so the cast never waits for a whole row."""
    return x * weight, (x.square().mean(-1, keepdim=True) + eps).rsqrt()
