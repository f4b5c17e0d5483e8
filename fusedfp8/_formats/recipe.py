"""`Recipe`: which values share a scale."""

import functools
from dataclasses import dataclass

import torch

from .blocks import BLOCK, FP8, ceil_div, empty_token_scales


@dataclass(frozen=True)
class Recipe:
    """How operands are cast to FP8. The default is DeepSeek-V3's.

    Args:
        activations: `"block"` gives a scale to each 1 x `block_k` of the activations, and `"token"` one to each row.
        weights: `"block"` gives a scale to each 128 x `block_k` of the weight, and `"channel"` one to each row.
        block_k: 128 or 256. With any scales, partial sums move to FP32 every `block_k` columns.
        power_of_two: round scales up to powers of two.
    """

    activations: str = "block"
    weights: str = "block"
    block_k: int = BLOCK
    power_of_two: bool = False

    def __post_init__(self) -> None:
        if (self.activations, self.weights) not in (("block", "block"), ("token", "channel")):
            raise ValueError(
                "activations and weights must be 'block' and 'block', or 'token' and 'channel'; "
                f"activations={self.activations!r} with weights={self.weights!r} is not supported"
            )
        if not isinstance(self.block_k, int) or self.block_k not in (BLOCK, 2 * BLOCK):
            raise ValueError(f"block_k must be 128 or 256, not {self.block_k!r}")
        if not isinstance(self.power_of_two, bool):
            raise TypeError(f"power_of_two must be a bool, not {type(self.power_of_two).__name__}")

    def __deepcopy__(self, memo: object) -> "Recipe":
        """Compiled code compares each frozen weight's recipe with a deep copy, at every call. Identity is quicker."""
        return self


DEFAULT = Recipe()


def check_recipe(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a fusedfp8.Recipe or None, not {type(recipe).__name__}")


def key_of(recipe: Recipe) -> str:
    """For a torch op, which takes no object."""
    block_k = " 128" if recipe.block_k == BLOCK else " 256"
    return recipe.activations + " " + recipe.weights + block_k + (" 1" if recipe.power_of_two else " 0")


@functools.cache
def recipe_of(key: str) -> Recipe:
    activations, weights, block_k, power_of_two = key.split()
    return Recipe(activations, weights, int(block_k), power_of_two == "1")


def has_whole_rows(recipe: Recipe) -> bool:
    return recipe.activations == "token"


def has_plain_blocks(recipe: Recipe) -> bool:
    """Only 128-wide blocks transpose, as gradients need, and fit the tile that makes an FP8 output."""
    return not has_whole_rows(recipe) and recipe.block_k == BLOCK


def dtype_between_gemms(recipe: Recipe) -> torch.dtype:
    """If the first GEMM's epilogue cannot cast its output, the second's producers do."""
    return FP8 if has_plain_blocks(recipe) else torch.bfloat16


def scales_along(recipe: Recipe, width: int) -> int:
    return 1 if has_whole_rows(recipe) else ceil_div(width, recipe.block_k)


def weight_scale_rows(recipe: Recipe) -> int:
    return 1 if has_whole_rows(recipe) else BLOCK


def token_scale_shape(shape: tuple[int, ...], recipe: Recipe) -> tuple[int, ...]:
    return (*shape[:-1], scales_along(recipe, shape[-1]))


def weight_scale_shape(shape: tuple[int, ...], recipe: Recipe) -> tuple[int, ...]:
    return (*shape[:-2], ceil_div(shape[-2], weight_scale_rows(recipe)), scales_along(recipe, shape[-1]))


def empty_scales_for(x: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    return empty_token_scales(x, token_scale_shape(x.shape, recipe))


def block_in_words(recipe: Recipe, rows: int) -> str:
    return "whole-row" if has_whole_rows(recipe) else f"{rows}x{recipe.block_k}"
