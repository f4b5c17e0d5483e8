"""Between a model's names and its checkpoint's. transformers renames tensors as it loads, and joins or cuts some."""

import copy
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

# A weight that a save had to write as floats has its scales under this prefix, with slashes for dots so that no
# other reader's patterns match. With them the FP8 values are recovered exactly.
KEPT_SCALES = "fusedfp8_scales/"
KEPT_UNPADDED_SCALES = "fusedfp8_unpadded_scales/"  # of experts that were quantized stacked
# A model that was loaded with MXFP4 has its checkpoint's keys and dtypes under this attribute.
STORED_KEYS = "_fusedfp8_stored_keys"


class Target(NamedTuple):
    """Where transformers would put a stored tensor."""

    name: str
    steps: tuple[type, ...] = ()  # of its conversion
    position: int = 0  # among the tensors that the conversion joins
    siblings: tuple[str, ...] = ()  # the other tensors that the conversion makes

    @property
    def is_stacked_on_load(self) -> bool:
        return self.steps in ((MergeModulelist,), (MergeModulelist, Concatenate))

    @property
    def is_transposed_on_load(self) -> bool:
        return self.steps == (Transpose,)


class Names:
    def __init__(self, model: Any, conversions: list[Any]) -> None:
        conversions = copy.deepcopy(conversions)  # they remember what they matched
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.prefix: str = model.base_model_prefix
        self.tensors: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)

    def renamed(self, key: str) -> str:
        """As a converter sees it."""
        return rename_source_key(key, self.renamings, [])[0]  # type: ignore[no-any-return]

    def with_own_prefix(self, name: str) -> str:
        """A checkpoint may be of the model with a head, or without."""
        return rename_source_key(name, [], [], self.prefix, self.tensors)[0]  # type: ignore[no-any-return]

    def as_stored(self, tensors: dict[str, torch.Tensor], stored: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
        """With the keys that they were loaded from, and those keys' float dtypes where that rounds nothing.

        transformers cannot undo all of its renamings, and widens some tensors as it loads.
        """

        def identity(key: str) -> str:
            return self.renamed(key.removeprefix(self.prefix + "."))

        keys, result = {identity(key): key for key in stored}, {}
        for key, tensor in tensors.items():
            key = keys.get(identity(key), key)
            if tensor.dtype == torch.float32 and stored.get(key) in (torch.bfloat16, torch.float16):
                narrow = tensor.to(stored[key])
                tensor = narrow if torch.equal(narrow.float(), tensor) else tensor
            result[key] = tensor
        return result

    def target(self, key: str) -> Target:
        name, pattern = rename_source_key(key, self.renamings, self.converters, self.prefix, self.tensors)
        if name not in self.tensors and key in self.tensors:
            return Target(key)
        for converter in self.converters:
            if pattern in converter.source_patterns:
                first, *others = converter.target_patterns
                steps, siblings = map(type, converter.operations), (name.replace(first, each) for each in others)
                return Target(name, tuple(steps), converter.source_patterns.index(pattern), tuple(siblings))
        return Target(name)
