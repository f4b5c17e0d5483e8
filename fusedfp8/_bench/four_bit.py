"""An expert layer in MXFP4, beside Humming's on the same bytes, and ours in FP8."""

import functools
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

import torch

from .._formats.blocks import FP4, FP4_GROUP
from .._formats.fp4_tensor import FP4Tensor
from .._formats.fp8_tensor import FP8Tensor
from .._functional.experts import moe
from .._launch.routing import combine
from .._torch_ops import library
from .experts import random_routing
from .linear import random_bf16
from .timing import Contender, Method, Row, copies_for, race
from .warming import Job

STANDARD_TOKENS = 1, 32, 256, 4096
# Experts, top k, hidden, intermediate: gpt-oss-20b, Qwen3-30B-A3B, and a quarter of DeepSeek-V4-Flash's experts.
STANDARD_LAYERS = (32, 4, 2880, 2880), (128, 8, 2048, 768), (64, 6, 4096, 2048)
MXFP4 = {"dtype": "float4e2m1", "group_size": FP4_GROUP, "scale_dtype": "float8e8m0"}
SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}


def has_humming() -> bool:
    return find_spec("humming") is not None


def random_fp4(*shape: int) -> FP4Tensor:
    *rows, k = shape
    data = torch.randint(256, (*rows, k // 2), dtype=FP4, device="cuda")
    return FP4Tensor(data, torch.randint(118, 122, (*rows, k // FP4_GROUP), dtype=torch.uint8, device="cuda"))


def humming_stack(weight: FP4Tensor) -> Any:
    """For FP8 tokens, padded and repacked as vLLM has it done."""
    from humming.layer import HummingLayer

    experts, n, k = weight.shape
    with torch.device("cuda"):
        layer = HummingLayer(n, k, dict(MXFP4), {"dtype": "float8e4m3"}, 256, 128, experts, torch_dtype=torch.bfloat16)
    scale = weight.scale.view(torch.float8_e8m0fnu)
    layer.load_from_tensors({"weight": weight.data.view(torch.int32), "weight_scale": scale})
    layer.transform()
    return layer


def _humming_gemm(stack: Any, ids: torch.Tensor, top_k: int) -> Callable[..., torch.Tensor]:
    from humming.forward import may_process_input
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    # Given all its choices, it would compile them all.
    choices = get_heuristics_config(stack.humming_config, gemm_type="indexed")
    tuning = next(config for low, high, config in choices if low < ids.numel() <= high)
    routing = generate_moe_tensors(ids, stack.num_experts, "indexed", tuning["block_shape"][0])[2:]
    options = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routing))
    options |= {"valid_shape_m": ids.numel(), "compute_config": {"gemm_type": "indexed"}, "tuning_config": tuning}

    def run(x: torch.Tensor, **activation: str) -> torch.Tensor:
        values, _, scales = may_process_input(stack.humming_config, x, **activation)
        return stack(values, input_scale=scales, top_k=top_k, **options)  # type: ignore[no-any-return]

    return run


def humming_layer(
    x: torch.Tensor, stacks: list[Any], ids: torch.Tensor, scores: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """Its routing is sorted before the clock starts. It has one scale for each token."""
    first, second = _humming_gemm(stacks[0], ids, ids.shape[1]), _humming_gemm(stacks[1], ids, 1)
    positions = torch.arange(ids.numel(), dtype=torch.int32, device="cuda").view_as(ids)
    return lambda: combine(second(first(x), **SWIGLU), positions, scores)


def _warm_layers(
    tokens: int, experts: int, top_k: int, hidden: int, intermediate: int
) -> list[dict[str, Callable[[], torch.Tensor]]]:
    """Every contender, on each set of operands."""
    expert_bytes, shapes = 3 * hidden * intermediate // 2, ((2 * intermediate, hidden), (hidden, intermediate))
    copies = copies_for(min(experts, tokens * top_k) * expert_bytes)
    # Each set has weights of its own, or a share of one stack's experts, so that none finds its weights in L2.
    sharing = max(1, experts // (tokens * top_k))
    sets = []
    for index in range(copies):
        if index % sharing == 0:
            packed = [random_fp4(experts, *shape) for shape in shapes]
            in_fp8 = [FP8Tensor(*library.decode_weight(each.data, each.scale)) for each in packed]
            stacks = [humming_stack(each) for each in packed] if has_humming() else []
        x, (ids, scores) = random_bf16(tokens, hidden), random_routing(tokens, experts // sharing, top_k, False)
        ids += index % sharing * (experts // sharing)
        runs: dict[str, Callable[[], torch.Tensor]] = {
            "fused": functools.partial(moe, x, packed[0], packed[1], ids, scores),
            "fused FP8": functools.partial(moe, x, in_fp8[0], in_fp8[1], ids, scores),
        }
        sets.append(runs | {"Humming": humming_layer(x, stacks, ids, scores)} if stacks else runs)
    for run in sets[0].values():
        run()
    torch.cuda.synchronize()
    return sets


def _compile_layer(*case: int) -> None:
    _warm_layers(*case)


def compile_jobs(cases: Iterable[tuple[int, ...]]) -> list[Job]:
    return [functools.partial(_compile_layer, *case) for case in cases]


def against_humming(tokens: int, experts: int, top_k: int, hidden: int, intermediate: int, method: Method) -> Row:
    sets = _warm_layers(tokens, experts, top_k, hidden, intermediate)

    def contender(name: str) -> Contender:
        return lambda i: sets[i][name]()

    times = race({name: contender(name) for name in sets[0]}, len(sets), method)
    ratios = {f"vs {name}": time / times["fused"] for name, time in times.items() if name != "fused"}
    return Row(tokens, (experts, top_k, hidden, intermediate), times, ratios)
