"""How far the cost model's pick is from the best of the legal kernels, on the menu or not."""

import dataclasses

import torch

from .._calls.call import LinearCall, Weight
from .._jit.parallel import compile_all
from .._launch.launcher import Launcher
from .._launch.planner import card_of
from .._ops.chain import NO_OPS
from .._planning.card import Card
from .._planning.choice import choose, tilings
from .._planning.config import legal_configs
from .._planning.cost import predict
from .._planning.problem import Problem
from .._planning.source import gemm_source
from .._planning.tiling import Tiling
from .linear import cold_operands
from .timing import Contender, Method, Row, race_after_a_kernel

# Attention's input and output projections, then the MLP's; DeepSeek-V3's are its low-rank ones and an expert's.
MODELS = {
    "Llama-3 8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Llama-3 70B": ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
    "Qwen3 4B": ((6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)),
    "DeepSeek-V3": ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)),
}
SWEEP_WEIGHTS = tuple(shape for shapes in MODELS.values() for shape in shapes)
SWEEP_TOKENS = (1, 13, 32, 57, 128, 203, 512, 1111, 4096)
# A kernel predicted to be this much slower than the best is not worth timing.
HOPELESS = 1.3
MOST_RIVALS = 24


def rivals(problem: Problem, m: int, card: Card) -> list[Tiling]:
    options = sorted(tilings(problem, m, legal_configs(problem), card), key=lambda each: predict(problem, m, each))
    limit = HOPELESS * predict(problem, m, options[0])
    return [each for each in options[:MOST_RIVALS] if predict(problem, m, each) <= limit]


def pick_against_best(m: int, n: int, k: int, method: Method) -> Row:
    (x, *_), weights = cold_operands(m, n, k)
    calls = [LinearCall(x, None, [Weight(w.data, w.scale)], NO_OPS, x.dtype) for w in weights]
    problem, card = Problem.of(calls[0]), card_of(torch.cuda.current_device())
    pick = choose(problem, m, card)
    options = [pick, *rivals(problem, m, card)]
    compile_all(gemm_source(problem, each.config) for each in options)

    def contender(tiling: Tiling) -> Contender:
        launcher = Launcher(calls[0])
        launcher.after_cast = None
        launcher.choose = lambda _: (tiling.config, tiling.split)
        return lambda i: launcher(calls[i])

    quick = dataclasses.replace(method, rounds=3, pause_ms=2)
    times = race_after_a_kernel({each: contender(each) for each in options}, x, len(calls), quick)
    best = min(times, key=times.__getitem__)
    shown = {"predicted": predict(problem, m, pick), "pick": times[pick], "best": times[best]}
    return Row(
        m, (n, k), shown, {"pick / best": times[pick] / times[best]}, {"picked": pick.name, "fastest": best.name}
    )
