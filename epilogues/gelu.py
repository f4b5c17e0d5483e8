from torch import Tensor
from torch.nn import functional

from fusedfp8._ops.contract import BoundOp, Op, epilogue


@epilogue(cuda="return x * normal_cdf(x);")
def gelu_exact(x: Tensor) -> Tensor:
    return functional.gelu(x)


@epilogue(cuda="return x * tanh_normal_cdf(x);")
def gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def pick_form(approximate: str, exact: Op, tanh: Op) -> BoundOp:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return exact() if approximate == "none" else tanh()


def gelu(approximate: str = "none") -> BoundOp:
    return pick_form(approximate, gelu_exact, gelu_tanh)
