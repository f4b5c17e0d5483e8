"""DeepSeek-V4's output projection, which has a matrix for each group of heads."""

from typing import Any, cast

import torch
from torch import nn

from .._calls.call import Groups
from .._formats.blocks import BLOCK
from .._functional.dense import linear_of_parts
from .._modules.freezable import Freezable

DEEPSEEK_V4 = "transformers.models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4GroupedLinear"


def replacement(module: Any) -> type[Freezable] | str | None:
    if (type(module).__module__, type(module).__name__) != DEEPSEEK_V4:
        return None
    is_whole = module.out_features % (module.n_groups * BLOCK) == 0
    return GroupedLinear if is_whole else f"each group's outputs must be whole blocks of {BLOCK}"


class GroupedLinear(Freezable, nn.Linear):
    """From `[..., groups, in]` to `[..., groups, out]`. `weight` has the groups' rows one after another."""

    _weight_names = ("weight",)
    n_groups: int

    @property
    def _input_width(self) -> int:
        return self.n_groups * self.in_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        groups, (weight, scale) = self.n_groups, self._weight_parts("weight")
        stack = weight.unflatten(0, (groups, -1)), None if scale is None else scale.unflatten(0, (groups, -1))
        by_group = x.reshape(-1, groups, self.in_features).transpose(0, 1)
        ends = torch.arange(1, groups + 1, dtype=torch.int32, device=x.device) * by_group.shape[1]
        out = linear_of_parts(by_group.flatten(0, 1), *stack, None, groups=Groups(ends), recipe=self.recipe)
        by_token: torch.Tensor = cast(torch.Tensor, out).unflatten(0, by_group.shape[:2]).transpose(0, 1)
        return by_token.reshape(*x.shape[:-2], groups, self.out_features // groups)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, n_groups={self.n_groups}, {self._state_in_words()}"
