from torch import Tensor

from fusedfp8._ops.contract import Scalar, epilogue


# Not `fminf`, which would hide a NaN.
@epilogue(
    cuda="""
    const float low_gate = gate > limit ? limit : gate;
    const float low_up = up > limit ? limit : up < -limit ? -limit : up;
    return low_gate * fast_sigmoid(alpha * low_gate) * (low_up + 1);
    """
)
def clamped_swiglu(gate: Tensor, up: Tensor, alpha: Scalar = 1.702, limit: Scalar = 7.0) -> Tensor:
    """gpt-oss's gate."""
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)  # type: ignore[arg-type]
