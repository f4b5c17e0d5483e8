"""A chain: a few calls, each of which reads the product of the one before. Its steps are `LinearCall`s."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._formats.blocks import FP8
from .call import LinearCall
from .outputs import Outputs

MAX_STEPS = 4


class Earlier(NamedTuple):
    """It stands for an earlier step's product, as a step's x or as an operand of its epilogue."""

    step: int


def following(step: LinearCall, earlier: Sequence[Outputs]) -> LinearCall:
    """With tensors in the place of each `Earlier`."""
    if not earlier:
        return step
    operands: Sequence[Any] = step.chain.tensors
    tensors = [earlier[each.step].products[0] if isinstance(each, Earlier) else each for each in operands]
    return step._replace(
        x=earlier[-1].products[0], x_scale=earlier[-1].scale, chain=step.chain._replace(tensors=tensors)
    )


def one_by_one(steps: Sequence[LinearCall], run: Callable[[LinearCall], Outputs]) -> list[Outputs]:
    outputs: list[Outputs] = []
    for index, step in enumerate(steps):
        outputs.append(run(following(step, outputs)))
        if index and not is_returned(steps, index - 1):
            outputs[-2] = Outputs([])  # frees them, as a graph of separate calls would
    return outputs


def is_returned(steps: Sequence[LinearCall], index: int) -> bool:
    """An FP8 product only leads to the next step."""
    return steps[index].out_dtype != FP8 or index == len(steps) - 1


def flatten_returned(steps: Sequence[LinearCall], outputs: Sequence[Outputs]) -> list[Tensor]:
    return [tensor for index, each in enumerate(outputs) if is_returned(steps, index) for tensor in each.flatten()]
