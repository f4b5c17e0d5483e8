"""Every call becomes a list of steps, each one kernel launch. `pack` writes the struct of every GEMM among them."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._jit import driver
from .._jit.render import Program
from .._planning.arguments import ExpertRows, Plan, TrainingStep
from .launch import Launch
from .operands import Located, Rows, caster_maps, product_argument, staged_argument, tokens_argument, weight_argument

NO_EXPERTS, NO_TRAINING = bytes(ExpertRows()), bytes(TrainingStep())
PADDING = bytes(128)  # the kernel's struct is rounded up to its tensor maps' alignment, and holds at least one operand
_pack_addresses = struct.Struct("2P").pack

Step = tuple[driver.Handle, driver.Grid, Any]  # a kernel, its grid, and a pointer to the address of each parameter


class Gemm(NamedTuple):
    """Where one GEMM's operands lie. It holds no tensor."""

    rows: int  # of x, and of each product
    x: Located
    weights: Sequence[Located]
    products: Sequence[Rows]
    operands: Sequence[Any] = ()  # `OpOperand`s, or their bytes: the ops', and then joint weights' biases
    workspace: int = 0  # of the launch's `workspace_bytes`
    counters: int = 0
    product_scales: int = 0  # if it is FP8
    sources: int = 0  # of gathered rows
    expert_rows: ExpertRows | bytes = NO_EXPERTS
    training: TrainingStep | bytes = NO_TRAINING
    stored_weights: Sequence[tuple[Rows, int]] = ()  # for casters: every one as it is stored, with its number of rows
    product_rows: int = 0  # if they are not x's


class Parameters(NamedTuple):
    """A GEMM kernel's struct, in the order that `gemm_arguments` declares."""

    caster_maps: bytes
    tokens: bytes
    weights: bytes
    products: bytes
    rest: bytes


def pack(launch: Launch, at: Gemm) -> Parameters:
    kernel, problem, m, workspace = launch.kernel, launch.problem, at.rows, at.workspace
    room, rows = workspace if kernel.weight_workspace.size else 0, at.product_rows or m
    products = [product_argument(launch, rows, i, each, at.product_scales) for i, each in enumerate(at.products)]
    if kernel.layout.stages_operand and problem.stageable_operand is not None:
        products.append(staged_argument(launch, m, at.operands[problem.stageable_operand]))
    slice_sums = workspace and workspace + launch.slice_offset
    return Parameters(
        caster_maps(kernel, m, at.x[0], at.operands, at.stored_weights) if kernel.config.casters else b"",
        tokens_argument(launch, m, *at.x, at.sources, workspace + kernel.weight_workspace.size),
        b"".join([weight_argument(kernel, i, problem.k, *each, room) for i, each in enumerate(at.weights)]),
        b"".join(products),
        after_matrices(launch.plan, at.counters, slice_sums, at.expert_rows, at.training, at.operands),
    )


def after_matrices(
    plan: Plan | bytes,
    counters: int,
    slice_sums: int,
    expert_rows: ExpertRows | bytes,
    training: TrainingStep | bytes = NO_TRAINING,
    operands: Sequence[Any] = (),
) -> bytes:
    return b"".join((plan, _pack_addresses(counters, slice_sums), expert_rows, training, *operands, PADDING))


def gemm_step(launch: Launch, at: Gemm) -> Step:
    return launch.kernel.handle, launch.grid, one_struct(*pack(launch, at))


def small_step(device: int, program: Program, grid: driver.Grid, *parameters: Any) -> Step:
    """For a kernel that is no GEMM. Its parameters are ctypes objects."""
    copies = (ctypes.c_char_p * len(parameters))(*map(bytes, parameters))
    return driver.load(program, device, grid.shared_bytes), grid, copies


def one_struct(*parts: Any) -> Any:
    return ctypes.byref(ctypes.c_char_p(b"".join(parts)))


def run(steps: Iterable[Step], stream: int) -> None:
    """Their device must be current."""
    for kernel, grid, parameters in steps:
        driver.launch(kernel, grid, stream, parameters)


def launch_once(
    program: Program, device: int, parameters: Sequence[Any], ctas: int, threads: int, shared_bytes: int = 0
) -> None:
    """A call of one small step, on torch's current stream."""
    grid = driver.Grid((ctas, 1), threads, shared_bytes)
    driver.on_device(
        device, lambda: run([small_step(device, program, grid, *parameters)], driver.current_stream(device))
    )
