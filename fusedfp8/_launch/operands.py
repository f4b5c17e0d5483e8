"""A launch's operands, as the bytes of its arguments: where their floats, values and scales lie, and how TMA sees them.

Each is a pure function of addresses and strides, and torch's allocator hands the same ones out again and again.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from .._calls.call import Weight
from .._formats.blocks import BLOCK, FP4, FP8, ROW_ALIGNMENT, round_up, scale_block_stride
from .._formats.recipe import has_whole_rows, scales_along
from .._jit.tensor_map import MAP_BYTES, NO_MAP, matrix_map
from .._ops.chain import Chain
from .._ops.contract import Kind
from .._planning.arguments import Input, Matrix, OpOperand, Product
from .._planning.config import MATH_WARPS, Source, scale_box, weight_run
from .._planning.problem import Problem
from .addressing import locate_rows, locate_scales, matrix_strides
from .launch import Kernel, Launch

Rows = tuple[int, int]  # an address, and the stride between rows
Scales = tuple[int, int, int]  # an address, and the strides between rows and between blocks
Located = tuple[Rows, Scales | None]
Loads = tuple[int, bool]  # the bytes that TMA brings to a stage, and whether those include the scales
REMEMBERED = 4096
# For what a new token count adds to. A small cache reuses memory that the CPU still has at hand, and a miss is cheap.
RECENT = 512
PLAIN, SWIZZLED = False, True
STORE_ROWS = 16  # of one TMA store
NO_OPERAND = bytes(OpOperand())


def locate(data: torch.Tensor, scale: torch.Tensor | None, held: list[torch.Tensor]) -> Located:
    """Any copy that the kernels need is added to `held`."""
    if scale is None:
        return locate_rows(data, held), None
    is_plain = scale.is_contiguous() and scale.dtype != FP4
    scales = (scale.data_ptr(), scale.shape[-1], 1) if is_plain else locate_scales(scale, held)
    return locate_rows(data, held), scales


def _format(kind: Any) -> str:
    return "".join(_format(each) for _, each in kind._fields_) if issubclass(kind, ctypes.Structure) else kind._type_


# These take their tensor maps and then every field in turn, and are several times as fast as the structs' constructors.
_pack_input = struct.Struct(f"{2 * MAP_BYTES}s{_format(Input)}").pack
pack_matrix = struct.Struct(_format(Matrix)).pack
pack_training = struct.Struct(_format(Matrix) + "PPi0P").pack  # a `TrainingStep`, up to its stacked weights
_pack_product = struct.Struct(f"{MAP_BYTES}s{_format(Product)}").pack


def _scale_map(scales: Scales, blocks: int, rows: int, box: int) -> bytes:
    return matrix_map(scales[0], 4, (blocks, rows), scales[2], (1, box), PLAIN)


def scales_suit_tma(scales: Scales, rows: int) -> bool:
    """Whether they lie as `empty_token_scales` lays them."""
    address, row_stride, block_stride = scales
    aligned = address % ROW_ALIGNMENT == 0 and 4 * block_stride % ROW_ALIGNMENT == 0
    return aligned and block_stride >= rows and (row_stride == 1 or rows == 1)


@functools.lru_cache(RECENT)
def tokens_argument(launch: Launch, m: int, rows: Rows, scales: Scales | None, sources: int, workspace: int) -> bytes:
    problem, config = launch.problem, launch.kernel.config
    address, stride = rows
    # TMA is slow to fill rows past the end with zeros, and nothing needs them.
    stage_rows = config.tile_m if config.multicast == "tokens" else min(config.tile_m, m)

    if config.token_source is Source.IN_STAGE:
        halves, item_bytes = 2 if problem.gated_input else 1, problem.x_dtype.itemsize
        floats_map = matrix_map(address, item_bytes, (m, halves * problem.k), stride, (stage_rows, BLOCK), PLAIN)
        stage_bytes = halves * stage_rows * BLOCK * item_bytes
        return _pack_input(floats_map + NO_MAP, address, 0, 0, stride, 0, 0, 0, m, 0, stage_bytes, False)

    if scales is None:
        maps, values, scales, loads = _workspace_tokens(launch, stage_rows, workspace)
    elif problem.gathered:  # the cast warps copy these, so TMA has no part
        return _pack_input(2 * NO_MAP, 0, address, scales[0], 0, stride, *scales[1:], m, sources, 0, False)
    else:
        values = rows
        maps, loads = _fp8_token_maps(launch, launch.token_rows or m, stage_rows, values, scales)
    return _pack_input(maps, address, values[0], scales[0], stride, values[1], scales[1], scales[2], m, sources, *loads)


@functools.lru_cache(REMEMBERED)
def _workspace_tokens(launch: Launch, stage_rows: int, workspace: int) -> tuple[bytes, Rows, Scales, Loads]:
    """What the shared pass or a cast kernel writes, which is alike for all the token counts of a launch."""
    values, scales = launch.tokens_in(workspace)
    maps, loads = _fp8_token_maps(launch, launch.token_rows, stage_rows, values, scales)
    return maps, values, scales, loads


def _fp8_token_maps(launch: Launch, rows: int, stage_rows: int, values: Rows, scales: Scales) -> tuple[bytes, Loads]:
    problem, config = launch.problem, launch.kernel.config
    box = (stage_rows // 2 if config.multicast == "tokens" else stage_rows, BLOCK)
    values_map = matrix_map(values[0], 1, (rows, problem.k), values[1], box, SWIZZLED)
    planes = int(not has_whole_rows(problem.recipe)) + int(problem.sums_rows)  # of scales and of sums, in a stage
    if not (planes and scales_suit_tma(scales, rows)):
        return values_map + NO_MAP, (stage_rows * BLOCK, False)
    scales_box = scale_box(problem, config)
    scale_map = _scale_map(scales, problem.token_scale_blocks, rows, scales_box)
    return values_map + scale_map, (stage_rows * BLOCK + planes * 4 * scales_box, True)


@functools.lru_cache(REMEMBERED)
def weights_argument(kernel: Kernel, k: int, weights: tuple[Located, ...], workspace: int) -> bytes:
    """`workspace` is the start of their room."""
    return b"".join([_weight_argument(kernel, index, k, *each, workspace) for index, each in enumerate(weights)])


def _weight_argument(kernel: Kernel, index: int, k: int, rows: Rows, scales: Scales | None, workspace: int) -> bytes:
    problem, config, height = kernel.problem, kernel.config, kernel.problem.heights[index]
    values, value_stride = rows
    k_scales = scales_along(problem.recipe, k)
    if config.weight_source is Source.SHARED_PASS:
        value_offset, scale_offset = kernel.weight_workspace.offsets[index]
        values, value_stride = workspace + value_offset, round_up(k, ROW_ALIGNMENT)
        scales = scales or (workspace + scale_offset, k_scales, 1)
    scales = scales or (0, 0, 0)
    matrix = Matrix(rows[0], values, scales[0], rows[1], value_stride, *scales[1:], height)

    share = config.tile_n // 2 if config.multicast == "weights" else config.tile_n
    box = (min(share, weight_run(problem, config)), BLOCK)
    if config.weight_source is Source.FP4:
        return b"".join((_packed_map(problem, height, rows, box[0]), NO_MAP, Input(matrix)))
    dtype = problem.weight_format.dtype if config.weight_source is Source.IN_STAGE else FP8
    shape = (max(1, problem.experts) * height, k)
    values_map = matrix_map(values, dtype.itemsize, shape, value_stride, box, SWIZZLED if dtype == FP8 else PLAIN)
    scale_map = _scale_map(scales, k_scales, height, config.tile_n) if problem.weight_scales_by_tma else NO_MAP
    return b"".join((values_map, scale_map, Input(matrix)))


def _packed_map(problem: Problem, height: int, rows: Rows, box_rows: int) -> bytes:
    """Of FP4's bytes. See `map_column` in `gemm/loader.cuh`."""
    (address, stride), together = rows, 2 if problem.interleaved else 1
    shape = max(1, problem.experts) * height // together, (together - 1) * stride + problem.k // 2
    return matrix_map(address, 1, shape, together * stride, (box_rows, BLOCK // 2), PLAIN)


@functools.lru_cache(RECENT)
def product_argument(launch: Launch, m: int, index: int, rows: Rows, scales: int, box_rows: int = STORE_ROWS) -> bytes:
    (address, stride), problem = rows, launch.problem
    chunk_bytes, item_bytes = launch.kernel.layout.chunk_bytes, problem.out_dtype.itemsize
    shape, box = (m, problem.product_widths[index]), (box_rows, chunk_bytes // item_bytes)
    tensor_map = matrix_map(address, item_bytes, shape, stride, box, SWIZZLED) if chunk_bytes else NO_MAP
    return _pack_product(tensor_map, address, address, scales, stride, stride, 0, scale_block_stride(m), m, 0, 0)


def staged_argument(launch: Launch, m: int, operand: OpOperand) -> bytes:
    """An operand that lies as the product does, and that TMA brings for all math warps at once."""
    return product_argument(launch, m, 0, (operand.data, operand.row_stride), 0, MATH_WARPS * STORE_ROWS)


@functools.lru_cache(REMEMBERED)
def _block_map(rows: Rows, shape: tuple[int, int]) -> bytes:
    return matrix_map(rows[0], 2, shape, rows[1], (BLOCK, BLOCK), PLAIN)


def caster_maps(
    kernel: Kernel, m: int, x: Rows, operands: Sequence[OpOperand], weights: Sequence[tuple[Rows, int]]
) -> bytes:
    """Each weight comes with its number of rows, as it is stored."""
    problem, counts, maps = kernel.problem, kernel.caster_maps, []
    if counts.tokens:
        width = problem.prologue_width
        maps.append(_block_map(x, (m, 2 * width if problem.gated_input else width)))
        maps += (_block_map((operands[at].data, operands[at].row_stride), (m, width)) for at in problem.held_operands)
    if counts.weights:
        width = problem.n if problem.weight_transposed else problem.k
        maps += (_block_map(rows, (height, width)) for rows, height in weights)
        maps += [NO_MAP] * (counts.weights - len(weights))
    return b"".join(maps)


def operand_kinds(chain: Chain) -> list[Kind | None]:
    """For each of the ops' operands; None for a number."""
    operands = (each for op, values in chain.steps() for each in zip(op.parameters, values))
    return [parameter.kind if isinstance(value, torch.Tensor) else None for parameter, value in operands]


def op_operand(kind: Kind, tensor: torch.Tensor, held: list[torch.Tensor], tokens: int = 0) -> OpOperand:
    """Only `PerBatch` needs the `tokens`."""
    if kind is Kind.PerColumn or kind is Kind.PerElement:
        address, stride = locate_rows(tensor, held)
        return OpOperand(address, stride if kind is Kind.PerElement or tensor.ndim == 2 else 0)
    if kind is Kind.Scalar:
        return OpOperand(tensor.data_ptr())
    if kind is Kind.PerBatch:
        sample_tokens = tokens * tensor.shape[-1] // tensor.numel()
        return OpOperand.from_buffer_copy(struct.pack("P2I", *locate_rows(tensor, held), sample_tokens))
    if matrix_strides(tensor.unsqueeze(-1)) is None:
        held.append(tensor := tensor.contiguous())
    return OpOperand(tensor.data_ptr(), tensor.view(-1).stride(0))


def op_operands(kinds: list[Kind | None], chain: Chain, tokens: int, held: list[torch.Tensor]) -> list[OpOperand]:
    if not chain.numbers:
        return [op_operand(kind, tensor, held, tokens) for kind, tensor in zip(kinds, chain.tensors) if kind]
    tensors, numbers = iter(chain.tensors), iter(chain.numbers)
    return [op_operand(kind, next(tensors), held, tokens) if kind else OpOperand(0, 0, next(numbers)) for kind in kinds]


def joint_biases(weights: Sequence[Weight], held: list[torch.Tensor]) -> list[OpOperand]:
    """They follow the ops' operands."""
    return [OpOperand() if bias is None else op_operand(Kind.PerColumn, bias, held) for _, _, bias in weights]


def pack_operands(operands: Sequence[OpOperand]) -> bytes:
    """As a kernel's parameter of their own, which has one entry at least."""
    return b"".join(map(bytes, operands)) or NO_OPERAND
