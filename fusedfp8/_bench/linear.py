"""One linear layer: fusedfp8 beside BF16 and the unfused FP8 pipelines."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import nn

from .._formats.fp8_tensor import FP8Tensor
from .._functional.dense import linear, quantize_weight
from .._modules.linear import FusedFP8Linear
from .._ops.contract import BoundOp
from .._precompile.precompile import precompile
from ..epilogues import gelu, relu, silu
from . import baselines, engine
from .baselines import CastTokens
from .timing import Contender, Method, Row, copies_for, host_microseconds, race, race_after_a_kernel
from .warming import Job

Cast = Callable[[torch.Tensor], CastTokens]

STANDARD_WEIGHTS = ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
NEW_COUNTS = 3000
STANDARD_TOKENS = (1, 16, 64, 128, 256, 512, 4096)


def random_bf16(*shape: int) -> torch.Tensor:
    # Zeros would draw less power, and so run at higher clocks.
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def cold_operands(m: int, n: int, k: int) -> tuple[list[torch.Tensor], list[FP8Tensor]]:
    """Tokens and frozen weights, in enough copies to push each other out of L2."""
    copies = range(copies_for((m + n) * k))
    return [random_bf16(m, k) for _ in copies], [quantize_weight(random_bf16(n, k)) for _ in copies]


def contenders(x: list[torch.Tensor], n: int) -> dict[tuple[str, str], Contender]:
    """By a pipeline's name and its cast's. There is a weight for each entry of `x`."""
    m, k = x[0].shape
    w = [random_bf16(n, k) for _ in x]
    frozen = [quantize_weight(each) for each in w]
    out = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")

    def unfused(cast: Cast, gemm: baselines.Gemm) -> Contender:
        return lambda i: gemm(cast(x[i]), frozen[i], out)

    runs: dict[tuple[str, str], Contender] = {
        ("frozen", ""): lambda i: linear(x[i], frozen[i]),
        ("unfrozen", ""): lambda i: linear(x[i], w[i]),
        ("BF16", ""): lambda i: torch.mm(x[i], w[i].T, out=out),
    }
    casts: dict[str, Cast] = {
        "ours": CastTokens(m, k).fill,
        "the engine's": functools.partial(engine.launch_cast, "cast"),
    }
    for name, cast in casts.items():
        if baselines.cublaslt_accepts(m, n, k):
            runs["cast + cuBLASLt", name] = unfused(cast, baselines.run_cublaslt)
        if baselines.deep_gemm_accepts(n, k):
            runs["cast + DeepGEMM", name] = unfused(cast, baselines.run_deep_gemm)
    if baselines.deep_gemm_accepts(n, k):
        already_cast = {each: CastTokens(m, k).fill(each) for each in set(x)}
        runs["DeepGEMM alone", ""] = lambda i: baselines.run_deep_gemm(already_cast[x[i]], frozen[i], out)
    return runs


def against_unfused(m: int, n: int, k: int, method: Method) -> Row:
    if method.back_to_back or method.kernel_between:
        x = [random_bf16(m, k) for _ in range(copies_for((m + n) * k))]
        every_time = race(contenders(x, n), len(x), method)
    else:
        x = [random_bf16(m, k)] * copies_for(n * k)
        every_time = race_after_a_kernel(contenders(x, n), x[0], len(x), method)
    times = {name: min(time for (each, _), time in every_time.items() if each == name) for name, _ in every_time}
    unfused = [time for name, time in times.items() if name.startswith("cast +")]
    ratios = {"vs unfused": min(unfused) / times["frozen"]} if unfused else {}
    ratios |= {"vs BF16": times["BF16"] / times["frozen"], "unfrozen vs BF16": times["BF16"] / times["unfrozen"]}
    return Row(m, (n, k), times, ratios)


def _compile_case(m: int, n: int, k: int) -> None:
    for run in contenders([random_bf16(m, k)], n).values():
        run(0)
    torch.cuda.synchronize()


def compile_jobs(cases: Iterable[tuple[int, ...]]) -> list[Job]:
    return [functools.partial(_compile_case, *case) for case in cases]


def epilogue_cost(m: int, n: int, k: int, method: Method) -> Row:
    x, weights = cold_operands(m, n, k)
    bias = random_bf16(n)
    activations = {"ReLU": relu(), "SiLU": silu(), "GELU tanh": gelu("tanh"), "GELU": gelu()}

    def with_bias(ops: list[BoundOp]) -> Contender:
        return lambda i: linear(x[i], weights[i], bias, epilogue=ops)

    runs: dict[str, Contender] = {"plain": lambda i: linear(x[i], weights[i]), "bias": with_bias([])}
    times = race(runs | {f"bias + {name}": with_bias([op]) for name, op in activations.items()}, len(x), method)
    return Row(m, (n, k), times, {f"{name} / plain": times[name] / times["plain"] for name in list(times)[1:]})


def host_cost(m: int, n: int, k: int, method: Method) -> Row:
    x = random_bf16(m, k)
    times: dict[str, float] = {}
    ratios = {}
    for case, bias, gradients in (("no bias", False, False), ("bias", True, False), ("bias with gradient", True, True)):
        plain = nn.Linear(k, n, bias, device="cuda", dtype=torch.bfloat16)
        layers = {f"nn.Linear, {case}": plain, f"frozen, {case}": FusedFP8Linear.from_linear(plain).freeze()}
        with torch.set_grad_enabled(gradients):
            times |= host_microseconds({name: functools.partial(layer, x) for name, layer in layers.items()})
        ratios[f"frozen / nn.Linear, {case}"] = times[f"frozen, {case}"] / times[f"nn.Linear, {case}"]

    layer = FusedFP8Linear(k, n, False, device="cuda", dtype=torch.bfloat16).freeze()
    precompile(layer, progress=False)
    many = random_bf16(NEW_COUNTS, k)
    for power in range(NEW_COUNTS.bit_length()):  # loads the kernels
        layer(many[: 2**power])
    # Each count is met once.
    new, warm = [many[:count] for count in torch.randperm(NEW_COUNTS).add(1).tolist()], many[:m]
    runs = {"a warm token count": lambda: layer(warm), "a new one": lambda: layer(new.pop())}
    times |= host_microseconds(runs)
    ratios["new / warm"] = times["a new one"] / times["a warm token count"]
    return Row(m, (n, k), times, ratios)
