from torch import Tensor
from torch.nn import functional

from fusedfp8._ops.contract import BoundOp, epilogue

from .gelu import pick_form


@epilogue(cuda="return gate * normal_cdf(gate) * up;")
def geglu_exact(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate) * up


@epilogue(cuda="return gate * tanh_normal_cdf(gate) * up;")
def geglu_tanh(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def geglu(approximate: str = "none") -> BoundOp:
    """Halves the width: the first half of the columns gates the second."""
    return pick_form(approximate, geglu_exact, geglu_tanh)
