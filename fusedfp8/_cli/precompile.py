"""Compile every kernel that some layers can need, with no GPU."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._convert.convert import convert
from .._formats.blocks import FP8
from .._formats.recipe import Recipe
from .._jit.cache import cache_dir
from .._jit.parallel import compile_all
from .._modules.experts import FusedFP8Experts
from .._modules.linear import FusedFP8Linear
from .._modules.mlp import FusedFP8MLP
from .._precompile.precompile import Precompiled, precompile
from .options import DTYPES, add_dtypes, add_include, add_recipe, count, shape, stack


def shape_or_model(text: str) -> tuple[int, ...] | str:
    return shape(text) if re.fullmatch("[-0-9xX,* ]*", text) else text


def converted_models(
    source: str, dtype: torch.dtype, freeze: bool, recipe: Recipe | None, fuse: bool, include: Sequence[str] = ()
) -> list[nn.Module]:
    """The first has every layer that `convert` or `load_pretrained` could take, however small.

    What is fused depends on the layers that are left, so a second has only those that `convert` takes by default.
    """
    from .._checkpoints.files import read_blueprint

    blueprint = read_blueprint(source)
    if (stored := blueprint.config.dtype) not in (None, dtype):
        print(f"{source} loads in {stored}, but these kernels are for {dtype}: see --dtype", file=sys.stderr)
    recipe = recipe or (blueprint.scheme and blueprint.scheme.recipe)
    models: dict[tuple[str, ...], nn.Module] = {}
    for min_features in (0, None) if fuse else (0,):
        model = blueprint.on_meta(dtype).requires_grad_(False).eval()
        report = convert(model, freeze=freeze, recipe=recipe, fuse=fuse, include=include, min_features=min_features)
        models[tuple(report.converted)] = model if freeze else model.requires_grad_()
    return list(models.values())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "layers",
        nargs="*",
        type=shape_or_model,
        metavar="NxK|MODEL",
        help="weights, as in 4096x7168; or a transformers model's hub name or folder, of which only the config is read",
    )
    parser.add_argument(
        "--mlp", nargs="+", type=shape, default=[], metavar="HxI", help="FusedFP8MLPs: hidden x intermediate"
    )
    parser.add_argument("--experts", nargs="+", type=stack, default=[], metavar="ExHxI", help="FusedFP8Experts")
    parser.add_argument("--bias", action="store_true", help="the NxK layers have a bias")
    parser.add_argument(
        "--fuse", action=argparse.BooleanOptionalAction, help="cover what torch.compile fuses in the models (default)"
    )
    add_include(parser)
    add_dtypes(parser)
    add_recipe(parser, "a checkpoint's own, or block")
    parser.add_argument("--autocast", choices=("bf16", "fp16"), help="the layers run under autocast to this dtype")
    parser.add_argument(
        "--training", action="store_true", help="also the backward pass; weights that train need a float --weight-dtype"
    )
    parser.add_argument(
        "--tensor-parallel-size", type=count, metavar="N", help="the models are served by vLLM or SGLang, on N ranks"
    )
    parser.add_argument("--expert-parallel", action="store_true", help="and each of those ranks has whole experts")
    parser.add_argument("--workers", type=count, help="compiles at a time (default: one for each core)")


def run(options: argparse.Namespace) -> None:
    if not (options.layers or options.mlp or options.experts):
        raise ValueError("name at least one weight, as in 4096x7168, a model, an --mlp or --experts")
    if options.expert_parallel and not options.tensor_parallel_size:
        raise ValueError("--expert-parallel needs --tensor-parallel-size")
    result = for_engines(options) if options.tensor_parallel_size else for_modules(options)
    print(f"{result.kernels} kernels are in {cache_dir()}; {result.compiled} of them are new")


def for_engines(options: argparse.Namespace) -> Precompiled:
    from .._integrations.serving.model_kernels import model_kernels

    others = ("mlp", "experts", "bias", "recipe", "autocast", "training", "fuse", "include")
    if (
        any(getattr(options, name) for name in others)
        or options.weight_dtype != "fp8"
        or not all(isinstance(each, str) for each in options.layers)
    ):
        raise ValueError("--tensor-parallel-size goes with models, --expert-parallel, --dtype and --workers only")
    if options.dtype not in ("bf16", "fp16"):
        raise ValueError(f"the engines serve in bf16 or fp16, so --dtype cannot be {options.dtype}")
    settings = DTYPES[options.dtype], options.tensor_parallel_size, options.expert_parallel
    kernels = [kernel for source in options.layers for kernel in model_kernels(source, *settings)]
    compiled = compile_all(kernels, workers=options.workers, progress=True)
    return Precompiled(len(compiled), sum(compiled))


def for_modules(options: argparse.Namespace) -> Precompiled:
    sources = [each for each in options.layers if isinstance(each, str)]
    shapes = [each for each in options.layers if not isinstance(each, str)]
    if (options.fuse or options.include) and not sources:
        raise ValueError(f"{'--fuse' if options.fuse else '--include'} needs a model")
    dtype, weight_dtype = DTYPES[options.dtype], DTYPES[options.weight_dtype]
    if (sources or options.mlp or options.experts) and dtype == FP8:
        raise ValueError("models, --mlp and --experts take float activations, so --dtype cannot be fp8")
    floats = next(each for each in (weight_dtype, dtype, torch.bfloat16) if each != FP8)
    settings: dict[str, Any] = {"device": "meta", "dtype": floats, "recipe": options.recipe}
    linears = [FusedFP8Linear(k, n, options.bias, **settings) for n, k in shapes]
    mlps = [FusedFP8MLP(hidden, intermediate, **settings) for hidden, intermediate in options.mlp]
    experts = [FusedFP8Experts(*sizes, **settings) for sizes in options.experts]
    model = nn.ModuleList(layer.freeze() if weight_dtype == FP8 else layer for layer in (*linears, *mlps, *experts))
    for source in sources:
        fuse = options.fuse is not False
        model.extend(converted_models(source, floats, weight_dtype == FP8, options.recipe, fuse, options.include))
    autocast = DTYPES.get(options.autocast)
    return precompile(model, dtype=dtype, out_dtype=autocast, training=options.training, workers=options.workers)
