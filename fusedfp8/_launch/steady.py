"""A GEMM of which only two addresses change from call to call, as in every step of decoding.

Such a call is bound by the host. What depends on those addresses is kept apart from the weights' arguments, so that all
layers of a shape share it: for one layer, the addresses seldom recur.
"""

import functools
from collections.abc import Callable

from .._jit import driver
from .launch import Launch
from .operands import Located, product_argument, tokens_argument, weights_argument
from .steps import NO_EXPERTS, after_matrices

MOST_ADDRESSES, MOST_SHAPES = 2048, 64
SteadyGemm = Callable[[int, int], None]  # takes the addresses of the tokens and of the product


class _ByAddress(dict[int, bytes]):
    def __init__(self, make: Callable[[int], bytes]) -> None:
        self.make = make

    def __missing__(self, address: int) -> bytes:
        if len(self) >= MOST_ADDRESSES:
            self.clear()
        return self.setdefault(address, self.make(address))


@functools.lru_cache(MOST_SHAPES)
def _shared_parts(device: int, launch: Launch, m: int) -> tuple[_ByAddress, _ByAddress, Callable[[bytes], None]]:
    def tokens(address: int) -> bytes:
        return tokens_argument.__wrapped__(launch, m, (address, launch.problem.k), None, 0, 0)

    def product(address: int) -> bytes:
        return product_argument.__wrapped__(launch, m, 0, (address, launch.problem.n), 0)

    return _ByAddress(tokens), _ByAddress(product), driver.prepare(launch.kernel.handle, launch.grid, device)


def steady_gemm(device: int, launch: Launch, m: int, located: tuple[Located, ...], operands: list[bytes]) -> SteadyGemm:
    """`gemm_step` with all else filled in, for contiguous floats. The launch must need no workspace."""
    tokens, products, start = _shared_parts(device, launch, m)
    weights = weights_argument(launch.kernel, launch.problem.k, located, 0)
    rest = after_matrices(launch.plan, 0, 0, NO_EXPERTS, operands=operands)
    return lambda x_address, out_address: start(b"".join((tokens[x_address], weights, products[out_address], rest)))
