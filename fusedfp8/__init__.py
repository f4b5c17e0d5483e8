"""FP8 GEMMs for Hopper that take BF16 and do the cast themselves."""

from typing import TYPE_CHECKING, Any

from . import _stored, epilogues, prologues  # noqa: F401
from ._calls.settings import set_batch_invariant, set_sm_limit
from ._convert.compare import compare
from ._convert.convert import convert
from ._formats.fp4_tensor import FP4Tensor
from ._formats.fp8_tensor import FP8Tensor
from ._formats.recipe import Recipe
from ._functional.dense import linear, quantize, quantize_weight
from ._functional.experts import grouped_linear, masked_linear, moe
from ._functional.op_check import check_op
from ._integrations import prepare as _prepare  # noqa: F401
from ._integrations.gather import gather_in_fp8
from ._integrations.transformers.pretrained import load_pretrained, register_experts, save_pretrained
from ._jit.compiler import CompileError
from ._modules.cast_once import cast_once
from ._modules.experts import FusedFP8Experts
from ._modules.explain import explain_fusion
from ._modules.linear import FusedFP8Linear
from ._modules.mlp import FusedFP8MLP
from ._ops.contract import PerBatch, PerColumn, PerElement, PerRow, Scalar, epilogue, prologue
from ._precompile.precompile import precompile

if TYPE_CHECKING:
    from ._integrations.transformers.quantizer import FusedFP8Config as FusedFP8Config

__version__ = "0.2.0"

__all__ = [
    "CompileError",
    "FP4Tensor",
    "FP8Tensor",
    "FusedFP8Experts",
    "FusedFP8Linear",
    "FusedFP8MLP",
    "PerBatch",
    "PerColumn",
    "PerElement",
    "PerRow",
    "Recipe",
    "Scalar",
    "cast_once",
    "check_op",
    "compare",
    "convert",
    "epilogue",
    "epilogues",
    "explain_fusion",
    "gather_in_fp8",
    "grouped_linear",
    "linear",
    "load_pretrained",
    "masked_linear",
    "moe",
    "precompile",
    "prologue",
    "prologues",
    "quantize",
    "quantize_weight",
    "register_experts",
    "save_pretrained",
    "set_batch_invariant",
    "set_sm_limit",
]


def __getattr__(name: str) -> Any:
    """`FusedFP8Config` needs transformers, which is optional and slow to import. So `__all__` leaves it out."""
    if name != "FusedFP8Config":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._integrations.transformers.quantizer import FusedFP8Config

    return FusedFP8Config


# Pickles name a class by its module, so they must name the public one: the private ones may move.
for _public in (CompileError, FP4Tensor, FP8Tensor, FusedFP8Experts, FusedFP8Linear, FusedFP8MLP, Recipe):
    _public.__module__ = __name__
