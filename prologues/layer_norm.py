from torch import Tensor, ones_like

from fusedfp8._ops.contract import BoundOp, PerColumn, Scalar, prologue

# The variance is a second sum, of the centred row: `mean(x²) - mean(x)²` would cancel where the mean is large.
SUMS = ["return x;", "const float centred = x - sum0 / width; return centred * centred;"]
NORMALIZED = "(x - sum0 / width) * rsqrtf(sum1 / width + eps)"


@prologue(cuda=f"return {NORMALIZED};", sums=SUMS)
def layer_norm_plain(x: Tensor, eps: Scalar = 1e-5) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()


@prologue(cuda=f"return {NORMALIZED} * weight;", sums=SUMS)
def layer_norm_scaled(x: Tensor, weight: PerColumn, eps: Scalar = 1e-5) -> Tensor:
    return layer_norm_plain.meaning(x, eps) * weight  # type: ignore[no-any-return]


@prologue(cuda=f"return {NORMALIZED} * weight + bias;", sums=SUMS)
def layer_norm_affine(x: Tensor, weight: PerColumn, bias: PerColumn, eps: Scalar = 1e-5) -> Tensor:
    return layer_norm_plain.meaning(x, eps) * weight + bias  # type: ignore[no-any-return]


def layer_norm(weight: Tensor | None = None, bias: Tensor | None = None, eps: float | Tensor = 1e-5) -> BoundOp:
    """LayerNorm along the last dimension. It needs the whole row before the cast, so it runs ahead of the GEMM."""
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"layer_norm's bias must be a tensor or None, not {type(bias).__name__}")
    if bias is not None:
        return layer_norm_affine(ones_like(bias) if weight is None else weight, bias, eps)
    return layer_norm_plain(eps) if weight is None else layer_norm_scaled(weight, eps)
