from torch import Tensor
from torch.nn.functional import silu

from fusedfp8._ops.contract import Scalar, epilogue


# Not `fminf`, which would hide a NaN.
@epilogue(
    cuda="""
    const float low_gate = gate > limit ? limit : gate;
    return low_gate * fast_sigmoid(low_gate) * (up > limit ? limit : up < -limit ? -limit : up);
    """
)
def limited_swiglu(gate: Tensor, up: Tensor, limit: Scalar = 10.0) -> Tensor:
    """DeepSeek-V4's gate."""
    return silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)  # type: ignore[arg-type]
