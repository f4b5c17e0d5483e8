"""A frozen weight whose rows are padded is in the state dict as a contiguous copy, since safetensors takes no other."""

import torch

from .._base.blocks import FP8


class StateDictCopies:
    """Notices a write to one, which would reach the module's scales but not its values. It keeps none alive."""

    @torch.inference_mode(False)
    def __init__(self) -> None:
        self.witness = torch.empty(0, dtype=FP8, device="cpu")

    @torch.inference_mode(False)
    def of(self, values: torch.Tensor) -> torch.Tensor:
        copy = self.witness.detach()  # so they share a version counter
        copy.data = values.contiguous()
        return copy

    def check_unchanged(self) -> None:
        if self.witness._version:
            raise RuntimeError(
                "a frozen weight whose width is not a multiple of 16 is in the state dict as a copy, and that was "
                "changed in place: pass it to load_state_dict"
            )
