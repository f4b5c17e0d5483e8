"""Chains of the kinds that real blocks give, and a way to run each on a tiling of the test's choosing."""

import contextlib
from unittest import mock

import oracle
import torch
from oracle import FP8

from fusedfp8 import Recipe, epilogues, prologues, quantize_weight
from fusedfp8._calls.call import LinearCall, Weight
from fusedfp8._calls.chain_call import Earlier, flatten_returned, one_by_one
from fusedfp8._calls.outputs import empty_outputs
from fusedfp8._launch import chain
from fusedfp8._ops.chain import flatten
from fusedfp8._planning.chain import ChainTiling, chain_kernels, step_tilings
from fusedfp8._planning.problem import Problem
from fusedfp8._torch_ops import dispatch

BF16 = torch.bfloat16


class Steps(list):
    def __init__(self, m, k, device, dtype=BF16, recipe=None):
        self.x, self.width, self.recipe = oracle.tokens(m, k, device, dtype), k, recipe or Recipe()

    def vector(self, width=None):
        return torch.rand(width or self.width, device=self.x.device).add(0.5).to(self.x.dtype)

    def matrix(self, width):
        return oracle.tokens(len(self.x), width, self.x.device, self.x.dtype)

    def then(self, heights, prologue=(), epilogue=(), out_dtype=None, biases=(), residual=None):
        """`residual` is a step, whose product is added last."""
        weights = []
        for index, height in enumerate(heights):
            cast = quantize_weight(oracle.weights(height, self.width, self.x.device) * 8 / self.width**0.5, self.recipe)
            weights.append(Weight(cast.data, cast.scale, self.vector(height) if index in biases else None))
        ops = flatten(prologue, epilogue if residual is None else [*epilogue, epilogues.residual(self.x)])
        if residual is not None:
            ops.tensors[-1] = Earlier(residual)
        x = Earlier(len(self) - 1) if self else self.x
        self.append(LinearCall(x, None, weights, ops, out_dtype or self.x.dtype, self.recipe))
        self.width = self[-1].product_widths[0]
        return self


def block(m, device, hidden=1024, heads=1280, inner=2304, keys=256, norm=prologues.rms_norm, **options):
    """From attention to attention."""
    steps = Steps(m, heads, device, **options)
    steps.then([hidden], epilogue=[epilogues.residual(steps.matrix(hidden))])
    steps.then([inner, inner], [norm(steps.vector())], [epilogues.swiglu()], FP8)
    steps.then([hidden], residual=0)
    return steps.then([heads, keys, keys], [norm(steps.vector())], biases=(0, 2))


def mlp(m, device, hidden=1024, inner=1536):
    """Its gate and its up rows are one weight."""
    steps = Steps(m, hidden, device)
    steps.then([2 * inner], [prologues.rms_norm(steps.vector())], [epilogues.geglu()], FP8)
    return steps.then([hidden], epilogue=[epilogues.bias(steps.vector(hidden)), epilogues.residual(steps.x)])


def in_floats(m, device, dtype):
    """No product is FP8, and each is cast as well as stored."""
    steps = Steps(m, 712, device, dtype)
    steps.then([648], epilogue=[epilogues.bias(steps.vector(648)), epilogues.gelu()])
    steps.then([648], [prologues.silu()], [epilogues.row_scale(steps.vector(m))], residual=0)
    return steps.then([136])


def in_fp8(m, device):
    """As the middle of a longer run of layers."""
    steps = Steps(m, 640, device)
    steps.then([784], epilogue=[epilogues.relu()], out_dtype=FP8).then([523], out_dtype=FP8)
    data, scale = dispatch.quantize(steps.x, steps.recipe)
    steps[0] = steps[0]._replace(x=data, x_scale=scale)
    return steps


CHAINS = {
    "block": block,
    "ragged block": lambda *given: block(*given, hidden=584, heads=712, inner=1040, keys=72),
    "odd block": lambda *given: block(*given, hidden=523, heads=131, inner=777, keys=5),
    "block in powers of two": lambda *given: block(*given, recipe=Recipe(power_of_two=True)),
    "block of several waves": lambda *given: block(*given, hidden=2304, heads=256, inner=18432),
    "mlp": mlp,
    "ragged mlp": lambda *given: mlp(*given, hidden=2440, inner=1000),
    "fp16": lambda *given: in_floats(*given, torch.float16),
    "fp32": lambda *given: in_floats(*given, torch.float32),
    "fp8": in_fp8,
}


def problems_of(steps):
    problems = []
    one_by_one(steps, lambda call: (problems.append(Problem.of(call)), empty_outputs(call))[1])
    return tuple(problems)


@contextlib.contextmanager
def forced(cluster, place=-1):
    """Every chain is one launch, with clusters of this size. `place` picks each step's split, from the smallest."""

    def choose(problems, m, card):
        kernel = next(each for each in chain_kernels(problems) if m <= each.tile_m)
        options = [list(step_tilings(kernel, index, cluster, card)) for index in range(len(problems))]
        return ChainTiling(kernel, cluster, tuple(each[min(place, len(each) - 1)] for each in options))

    with mock.patch.object(chain, "choose_chain", choose), mock.patch.object(dispatch, "_chain_launchers", {}):
        yield


def run(steps):
    """What the torch op returns."""
    return flatten_returned(steps, dispatch.chain(steps))
