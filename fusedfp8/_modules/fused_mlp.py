"""Opens the MLPs that format 2 pickled with a class of their own."""

from torch import nn


def new_fused_mlp(cls: type[nn.Module]) -> nn.Module:
    """Pickles name this function. The module gets the class that it had before it was converted."""
    return object.__new__(cls)
