"""An input gradient sums down a weight's columns, which takes 128x128 blocks. A frozen weight can be read as those."""

from collections.abc import Sequence

import torch

from .._calls.call import Weight
from .._formats.blocks import BLOCK, FP4
from .._formats.recipe import DEFAULT, Recipe, has_plain_blocks, has_whole_rows, key_of, weight_scale_shape
from .._ops.chain import NO_OPS, Chain, chain_of_steps, flatten
from .._torch_ops import library
from ..prologues.channel_scale import channel_scale


def recipe_of_gradients(recipe: Recipe) -> Recipe:
    return Recipe(power_of_two=recipe.power_of_two)


def decoded(weight: Weight) -> Weight:
    """An FP4 weight as FP8, which lasts for one GEMM. Any other as it is."""
    return Weight(*library.decode_weight(weight.data, weight.scale)) if weight.data.dtype == FP4 else weight


def in_plain_blocks(
    weights: Sequence[Weight], recipe: Recipe, chain: Chain = NO_OPS
) -> tuple[Sequence[Weight], Recipe, Chain]:
    """The same FP8 values. A 256-wide block's scale is repeated, and a channel's multiplies dy, as a last prologue."""
    if has_plain_blocks(recipe):
        return [decoded(each) for each in weights], recipe, chain
    plain, channels = [], []
    for data, scale, _ in weights:
        if scale is None:
            data, scale = library.quantize_weight(data.detach(), key_of(recipe))
        shape = weight_scale_shape(data.shape, DEFAULT)
        if has_whole_rows(recipe):
            plain.append(Weight(data, scale.new_ones(shape)))
            padding = data.shape[-2] - scale.shape[-2]  # the rows of zeros that make a stack's weights whole blocks
            channels.append(torch.nn.functional.pad(scale[..., 0], (0, padding)) if padding else scale[..., 0])
        else:
            plain.append(
                Weight(data, scale[..., torch.arange(shape[-1], device=data.device) * BLOCK // recipe.block_k])
            )
    if channels:
        last = flatten([channel_scale(channels[0] if len(channels) == 1 else torch.cat(channels))], ())
        chain = chain_of_steps([*chain.steps("prologue"), *last.steps(), *chain.steps("epilogue")])
    return plain, recipe_of_gradients(recipe), chain
