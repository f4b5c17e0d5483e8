"""`check_op`: whether an op's CUDA computes what its PyTorch function does."""

from collections.abc import Mapping
from typing import cast

import torch

from .._jit.host import run_on_host
from .._ops.contract import BoundOp, Cuda, Kind, Op, op_of_body, shape_in_meaning
from .._torch_ops.dispatch import is_hopper
from ..epilogues import residual
from .dense import linear

ROWS, COLUMNS = 64, 128
Values = Mapping[str, torch.Tensor]


def check_op(
    op: Op | BoundOp, *, device: torch.device | str | None = None, rtol: float = 1e-4, atol: float = 1e-5
) -> None:
    """Raise an `AssertionError`, with the worst inputs, if an op's CUDA body differs from its PyTorch function.

    Both get rows of many magnitudes, a zero and a NaN. On a Hopper GPU the body runs inside a real kernel. Elsewhere
    NVRTC compiles it, and it then runs on the CPU as C++, which needs `c++` or `$CXX`.

    Args:
        op: an op, or one called with its operands. Its numbers are then the ones tried; tensors are always random.
        device: by default the GPU, if there is one.
        rtol, atol: the tolerances. `atol` grows with inputs above 1.
    """
    if not isinstance(op, (Op, BoundOp)):
        raise TypeError(f"op must be a prologue or an epilogue, not {type(op).__name__}")
    op, given = (op.op, op.operands) if isinstance(op, BoundOp) else (op, [each.default for each in op.parameters])
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    numbers = {each.name: value for each, value in zip(op.parameters, given) if isinstance(value, (int, float))}
    inputs = _inputs(op, numbers)
    # An activation's error is multiplied by `up`.
    largest_input = torch.stack([*inputs.values()][: 1 + op.gated]).abs().nan_to_num().amax(0).clamp(min=1)

    def meaning(dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        result = op.meaning(*(value.to(dtype, copy=True) for value in inputs.values()))
        return tuple(result) if op.term else (result,)

    with torch.no_grad():
        seen = inputs | {"width": torch.tensor(float(COLUMNS), device="cpu")} if op.sums else inputs
        for index, term in enumerate(op.sums):
            seen[f"sum{index}"] = _run(term, seen, device).sum(-1, keepdim=True)
        found = {"body": (seen, _run(op.body, seen, device))}
        if op.term and op.factor:
            total = _run(op.term, inputs, device).sum(-1, keepdim=True)
            of_rows = [each.name for each in op.parameters if each.kind in (Kind.Scalar, Kind.PerRow)]
            given_to_factor = {"sum": total, "width": total.new_tensor(COLUMNS)} | {n: inputs[n] for n in of_rows}
            found["term or factor"] = given_to_factor, _run(op.factor, given_to_factor, device)
        for (part, (values, actual)), exact, rounded in zip(
            found.items(), meaning(torch.float64), meaning(torch.float32)
        ):
            size = largest_input if part == "body" else 0
            # Where FP32 itself loses digits, the body may lose as many.
            slack = rtol * exact.abs() + atol * size + 4 * (rounded - exact).abs().nan_to_num(0, 0, 0)
            is_right = (actual - exact).abs() <= slack.nan_to_num(0, 0, 0)
            is_right |= (actual == rounded) | (actual.isnan() & (exact.isnan() | rounded.isnan()))
            if not is_right.all():
                raise AssertionError(f"{op.name}'s CUDA {part} {_difference(values, actual, exact, is_right)}")


def _inputs(op: Op, numbers: Mapping[str, float]) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    magnitudes = torch.logspace(-3, 2.5, ROWS, dtype=torch.float32, device="cpu")[:, None]
    inputs = {name: random(ROWS, COLUMNS) * magnitudes for name in (["gate", "up"] if op.gated else ["x"])}
    for index, value in enumerate(inputs.values()):
        value[index, 0], value[2, index] = torch.nan, 0
    for parameter in op.parameters:
        if parameter.kind is Kind.Scalar:
            inputs[parameter.name] = magnitudes.new_tensor(numbers.get(parameter.name, 0.5 + random().abs().item()))
        else:
            inputs[parameter.name] = random(*shape_in_meaning(parameter.kind, ROWS, COLUMNS))
    return inputs


def _run(body: Cuda, inputs: Values, device: torch.device) -> torch.Tensor:
    full = dict(zip(inputs, torch.broadcast_tensors(*inputs.values())))
    if not is_hopper(device):
        return run_on_host(body, full)
    # The product is zero, so an epilogue sees exactly these values, whatever the stage that the body is for.
    operands = {name: value.contiguous().to(device) for name, value in full.items()}
    rows, columns = next(iter(operands.values())).shape
    x, weight = (torch.zeros(height, 128, dtype=torch.bfloat16, device=device) for height in (rows, columns))
    first = [residual(operands.pop("x"))] if "x" in operands else []
    ops = [*first, op_of_body(body, list(operands))(*operands.values())]
    return cast(torch.Tensor, linear(x, weight, epilogue=ops, out_dtype=torch.float32)).cpu()


def _difference(inputs: Values, actual: torch.Tensor, expected: torch.Tensor, is_right: torch.Tensor) -> str:
    # A wrong number says more than a lost NaN, so it is shown first.
    worst = int((actual - expected).abs().nan_to_num(0).masked_fill(is_right, -1).argmax())

    def at_worst(tensor: torch.Tensor) -> str:
        return f"{tensor.expand(is_right.shape).flatten()[worst].item():.7g}"

    where = ", ".join(f"{name}={at_worst(value)}" for name, value in inputs.items())
    return (
        f"differs from its PyTorch function in {int((~is_right).sum())} of {is_right.numel()} values: "
        f"for {where} it gives {at_worst(actual)}, not {at_worst(expected)}"
    )
