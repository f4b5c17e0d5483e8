"""Every call becomes a list of steps, each one kernel launch. `gemm_step` packs the struct of every GEMM among them."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

from .._jit import driver
from .._jit.render import Program
from .._planning.arguments import ExpertRows, Plan, TrainingStep
from .launch import Launch
from .operands import Located, Rows, caster_maps, product_argument, staged_argument, tokens_argument, weights_argument

NO_EXPERTS, NO_TRAINING = bytes(ExpertRows()), bytes(TrainingStep())
PADDING = bytes(128)  # the kernel's struct is rounded up to its tensor maps' alignment, and holds at least one operand
_pack_addresses = struct.Struct("2P").pack

Step = tuple[driver.Handle, driver.Grid, Sequence[bytes]]  # a kernel, its grid, and its parameters


def gemm_step(
    launch: Launch,
    rows: int,  # of x, and of each product
    x: Located,
    weights: tuple[Located, ...],
    products: Sequence[Rows],
    operands: Sequence[Any],  # `OpOperand`s, or their bytes: the ops', and then joint weights' biases
    workspace: int,  # of the launch's `workspace_bytes`
    counters: int,
    *,
    product_scales: int = 0,  # if it is FP8
    product_rows: int = 0,  # if they are not x's
    sources: int = 0,  # of gathered rows
    expert_rows: ExpertRows | bytes = NO_EXPERTS,
    training: TrainingStep | bytes = NO_TRAINING,
    stored_weights: Sequence[tuple[Rows, int]] = (),  # for casters: every one as it is stored, with its number of rows
) -> Step:
    """From where the operands lie. It writes the struct in the order that `gemm_arguments` declares."""
    kernel = launch.kernel
    parts = [
        caster_maps(kernel, rows, x[0], operands, stored_weights) if kernel.config.casters else b"",
        tokens_argument(launch, rows, x[0], x[1], sources, workspace),
        weights_argument(kernel, launch.problem.k, weights, kernel.weight_workspace.size and workspace),
    ]
    for index, product in enumerate(products):
        parts.append(product_argument(launch, product_rows or rows, index, product, product_scales))
    if kernel.layout.stages_operand and (staged := launch.problem.stageable_operand) is not None:
        parts.append(staged_argument(launch, rows, operands[staged]))
    slice_sums = workspace and workspace + launch.slice_offset
    parts.append(after_matrices(launch.plan, counters, slice_sums, expert_rows, training, operands))
    return kernel.handle, launch.grid, (b"".join(parts),)


def after_matrices(
    plan: Plan | bytes,
    counters: int,
    slice_sums: int,
    expert_rows: ExpertRows | bytes,
    training: TrainingStep | bytes = NO_TRAINING,
    operands: Sequence[Any] = (),
) -> bytes:
    return b"".join((plan, _pack_addresses(counters, slice_sums), expert_rows, training, *operands, PADDING))


def small_step(device: int, program: Program, grid: driver.Grid, *parameters: Any) -> Step:
    """For a kernel that is no GEMM. Its parameters are ctypes objects or bytes."""
    return driver.load(program, device, grid.shared_bytes), grid, [*map(bytes, parameters)]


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
