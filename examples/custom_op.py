"""Define an epilogue and a prologue outside the package, and fuse both into one GEMM.

    python examples/custom_op.py

On Hopper the kernel runs each op's CUDA body. Elsewhere the reference runs its PyTorch meaning.
"""

import torch
from torch import Tensor

import fusedfp8
from fusedfp8 import PerColumn, Scalar


@fusedfp8.prologue(cuda="return x * (1 + scale) + shift;")
def modulate(x: Tensor, scale: PerColumn, shift: PerColumn) -> Tensor:
    """A diffusion transformer's conditioning. It runs in the cast, before the amax."""
    return x * (1 + scale) + shift


@fusedfp8.epilogue(cuda="return x < 0 ? slope * x : x;")
def leaky_relu(x: Tensor, slope: Scalar = 0.01) -> Tensor:
    """The slope is a run-time value, so a new one compiles nothing."""
    return torch.where(x < 0, slope * x, x)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = torch.randn(64, 512, device=device), torch.randn(256, 512, device=device)
    scale, shift = torch.randn(2, 512, device=device)

    fused = fusedfp8.linear(x.bfloat16(), weight, prologue=[modulate(scale, shift)], epilogue=[leaky_relu(0.2)])

    unfused = torch.nn.functional.leaky_relu((x * (1 + scale) + shift) @ weight.T, 0.2)
    print(f"Relative error against FP32, on {device}: {(fused - unfused).norm() / unfused.norm():.1%}")


if __name__ == "__main__":
    main()
