"""A GEMM of which only two addresses change from call to call, as in every step of decoding.

Such a call is bound by the host. What depends on those addresses is kept apart from the weights' arguments, so that all
layers of a shape share it: for one layer, the addresses seldom recur.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .._base.blocks import scale_block_stride
from .._jit import driver
from .launch import Launch
from .operands import product_argument, tokens_argument

MOST_ADDRESSES, MOST_SHAPES = 2048, 64
SteadyGemm = Callable[[int, int], None]  # takes the addresses of the tokens and of the product


class Placement(NamedTuple):
    """How a matrix lies, from its address on."""

    row_stride: int
    scale_offset: int = 0  # if it is FP8


class _ByAddress(dict[int, bytes]):
    def __init__(self, make: Callable[[int], bytes]) -> None:
        self.make = make

    def __missing__(self, address: int) -> bytes:
        if len(self) >= MOST_ADDRESSES:
            self.clear()
        return self.setdefault(address, self.make(address))


@functools.lru_cache(MOST_SHAPES)
def _shared_parts(
    device: int, launch: Launch, m: int, x: Placement, out: Placement
) -> tuple[_ByAddress, _ByAddress, Callable[[bytes], None]]:
    def tokens(address: int) -> bytes:
        scales = (address + x.scale_offset, 1, scale_block_stride(m)) if x.scale_offset else None
        return tokens_argument.__wrapped__(launch, m, (address, x.row_stride), scales, 0, 0)

    def product(address: int) -> bytes:
        scales = address + out.scale_offset if out.scale_offset else 0
        return product_argument.__wrapped__(launch, m, 0, (address, out.row_stride), scales)

    return _ByAddress(tokens), _ByAddress(product), driver.prepare(launch.kernel.handle, launch.grid, device)


def steady_gemm(
    device: int, launch: Launch, m: int, x: Placement, out: Placement, weights: bytes, rest: bytes
) -> SteadyGemm:
    """For a launch that needs no workspace. `rest` is what follows the matrices in its struct."""
    tokens, products, start = _shared_parts(device, launch, m, x, out)
    return lambda x_address, out_address: start(b"".join((tokens[x_address], weights, products[out_address], rest)))
