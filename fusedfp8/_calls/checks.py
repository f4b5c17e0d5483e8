"""What the ops accept. Every device runs the same checks, before any work."""

import math
from collections.abc import Sequence

import torch

from .._formats.blocks import BLOCK, FLOAT_DTYPES, FP4, FP8, width_of
from .._formats.fp4_tensor import check_shapes
from .._formats.recipe import Recipe, block_in_words, has_plain_blocks, token_scale_shape, weight_scale_shape
from .._ops.chain import MAX_OPERANDS, Step, is_gated
from .._ops.contract import Kind
from .call import MAX_WEIGHTS, Groups, LinearCall
from .moe_call import MoECall
from .row_call import MAX_ROW_PASS_WIDTH, RowCall

# Row and column indices are 32-bit, with room to round up to a tile. Offsets into memory are 64-bit.
MAX_ROWS = 2**30
MAX_WIDTH = 2**24
# The kernels keep a table of the experts in shared memory.
MAX_EXPERTS = 1024


def check_float(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype == FP8:
        raise TypeError(f"{name} must be BF16, FP16 or FP32; FP8 data goes in an FP8Tensor, with its scales")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be BF16, FP16 or FP32, not {tensor.dtype}")


def check_size(name: str, tensor: torch.Tensor) -> None:
    # A symbolic size is checked when the op runs; a test here would only add a guard.
    rows, width = math.prod(tensor.shape[:-1]), width_of(tensor)
    if (isinstance(rows, int) and rows > MAX_ROWS) or (isinstance(width, int) and width > MAX_WIDTH):
        raise ValueError(f"{name} may have at most {MAX_ROWS} rows and {MAX_WIDTH} columns, not {list(tensor.shape)}")


def check_quantize(x: torch.Tensor) -> None:
    check_float("x", x)
    if x.ndim < 1:
        raise ValueError("x must be [..., K], not a scalar")
    check_size("x", x)


def check_quantize_weight(weight: torch.Tensor) -> None:
    check_float("weight", weight)
    if weight.ndim not in (2, 3):
        raise ValueError(f"weight must be [N, K] or [E, N, K], not {list(weight.shape)}")
    check_size("weight", weight)


def check_linear(call: LinearCall) -> None:
    if call.training.gradient:  # its tensors come from a call that passed
        return
    x, weight, recipe = call.x, call.weight, call.recipe
    prologue, epilogue = call.chain.steps("prologue"), call.chain.steps("epilogue")
    if x.ndim < 1:
        raise ValueError("x must be [..., K], not a scalar")
    if call.groups:
        _check_groups(call, call.groups)
    elif len(call.weights) > 1:
        _check_several_weights(call, epilogue)
    elif weight.ndim != 2:
        raise ValueError(f"weight must be [N, K], not {list(weight.shape)}")
    blocks = f"{block_in_words(recipe, 1)} blocks, as `quantize` gives"
    _check_input("x", x, call.x_scale, token_scale_shape(x.shape, recipe), blocks, x)
    _check_weight("weight", weight, call.weight_scale, x, recipe)

    n, k = sum([each.data.shape[-2] for each in call.weights]), width_of(weight)
    if is_gated(prologue) and x.shape[-1] != 2 * k:
        raise ValueError(
            f"x's last dimension must be {2 * k}, twice weight's K, for a gated prologue, not {x.shape[-1]}"
        )
    if not is_gated(prologue) and x.shape[-1] != k:
        raise ValueError(
            f"x's last dimension must be weight's K: x is {list(x.shape)} and weight is {_shape_of(weight)}"
        )
    if is_gated(epilogue) and n % 2:
        raise ValueError(f"weight must have an even number of rows, [gate; up], for a gated epilogue, not {n}")
    _check_gate(epilogue, weight)
    if prologue and call.x_scale is not None:
        raise ValueError("prologue runs before the cast, so x must be a float tensor, not an FP8Tensor")
    if len(call.chain.tensors) + len(call.chain.numbers) > MAX_OPERANDS:
        raise ValueError(f"prologue, bias and epilogue may have at most {MAX_OPERANDS} operands in all")
    if call.chain.needs_row_pass:
        raise ValueError("prologue has an op that reads sums along a row, which only a row pass can run")
    _check_steps("prologue", prologue, x, x.shape[-1], weight.shape[:-2])
    _check_steps("epilogue", epilogue, x, n, weight.shape[:-2])
    _check_output(call)


def check_row_pass(call: RowCall) -> None:
    check_quantize(call.x)
    steps = call.prologue.steps()
    if call.width > MAX_ROW_PASS_WIDTH:
        raise ValueError(
            f"x may have at most {MAX_ROW_PASS_WIDTH} columns if its prologue reads sums along a row, not {call.width}"
        )
    if is_gated(steps) and call.x.shape[-1] % 2:
        raise ValueError(f"x's last dimension must be even for a gated prologue, not {call.x.shape[-1]}")
    for index, (op, _) in enumerate(steps):
        if op.sums and is_gated(steps[index:]):
            raise ValueError(f"{op.name} must come after the gated op in prologue, as it sums along a row")
    if len(call.prologue.tensors) + len(call.prologue.numbers) > MAX_OPERANDS:
        raise ValueError(f"prologue may have at most {MAX_OPERANDS} operands")
    _check_steps("prologue", steps, call.x, call.x.shape[-1], ())


def check_moe(call: MoECall) -> None:
    x, gate_up, down, ids = call.x, call.gate_up, call.down, call.ids
    if x.ndim < 1:
        raise ValueError("x must be [..., K], not a scalar")
    blocks = f"{block_in_words(call.recipe, 1)} blocks, as `quantize` gives"
    _check_input("x", x, call.x_scale, token_scale_shape(x.shape, call.recipe), blocks, x)
    for name, weight, scale in (("gate_up", gate_up, call.gate_up_scale), ("down", down, call.down_scale)):
        _check_stack(name, weight)
        _check_weight(name, weight, scale, x, call.recipe)
    experts, hidden, intermediate = down_shape = _shape_of(down)
    gate_up_shape = _shape_of(gate_up)
    steps = call.activation.steps()
    height = 2 * intermediate if is_gated(steps) else intermediate
    if gate_up_shape != [experts, height, hidden]:
        if gate_up_shape == [experts, 2 * intermediate, hidden]:
            raise ValueError("activation must hold a gated op, such as epilogues.swiglu(), for gate_up [E, 2I, H]")
        wanted = "[E, 2I, H]" if is_gated(steps) else "[E, I, H], as the activation has no gate,"
        raise ValueError(f"gate_up must be {wanted} for down [E, H, I]: {gate_up_shape}, {down_shape}")
    _check_gate(steps, gate_up)
    if x.shape[-1] != hidden:
        raise ValueError(f"x's last dimension must be the weights' H, {hidden}, not {x.shape[-1]}")

    _check_integers("expert_ids", ids, x)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"expert_ids must be [..., top_k] for x {list(x.shape)}, not {list(ids.shape)}")
    if isinstance(ids.numel(), int) and ids.numel() > MAX_ROWS:
        raise ValueError(f"expert_ids may have at most {MAX_ROWS} elements, not {ids.numel()}")
    check_float("expert_weights", call.weights)
    _check_device("expert_weights", call.weights, x)
    if call.weights.shape != ids.shape:
        raise ValueError(f"expert_weights must be {list(ids.shape)}, as expert_ids is, not {list(call.weights.shape)}")

    if call.down_bias is not None:
        check_float("down_bias", call.down_bias)
        _check_device("down_bias", call.down_bias, x)
        if call.down_bias.shape != (experts, hidden) and call.down_bias.shape != (hidden,):
            raise ValueError(f"down_bias must be [{experts}, {hidden}] or [{hidden}], not {list(call.down_bias.shape)}")
    if len(call.activation.tensors) + len(call.activation.numbers) > MAX_OPERANDS:
        raise ValueError(f"gate_up_bias and activation may have at most {MAX_OPERANDS} operands in all")
    if any(parameter.kind not in (Kind.Scalar, Kind.PerColumn) for op, _ in steps for parameter in op.parameters):
        raise ValueError("activation runs on sorted rows, so its operands must be Scalar or PerColumn")
    _check_steps("activation", steps, x, height, gate_up.shape[:-2])


def check_gradient_buffer(buffer: object, weight: torch.Tensor) -> None:
    if not isinstance(buffer, torch.Tensor) or buffer.dtype != torch.float32 or buffer.requires_grad:
        raise TypeError("weight_grad_into must be an FP32 tensor that needs no gradient")
    if weight.dtype in (FP8, FP4):
        raise ValueError("weight_grad_into needs a float weight, as an FP8 or FP4 one has no gradient")
    if buffer.shape != weight.shape or buffer.device != weight.device:
        wanted, found = (f"{list(each.shape)} on {each.device}" for each in (weight, buffer))
        raise ValueError(f"weight_grad_into must be like the weight, {wanted}, not {found}")
    check_writable("weight_grad_into", buffer)


def check_writable(name: str, tensor: torch.Tensor) -> None:
    if any([stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride())]) and tensor.numel() > 0:
        raise ValueError(f"{name} must have memory for each element, so it cannot be an expanded tensor")


def has_row_for_each_sample(operand: torch.Tensor, rows: tuple[int, ...]) -> bool:
    """One row serves any batch. Tokens that were flattened into a matrix are cut into equal runs."""
    if operand.ndim < 2 or operand.shape[-2] != 1:
        return False
    if len(rows) == 1 and operand.ndim == 3:
        return rows[0] % operand.shape[0] == 0 if operand.shape[0] > 0 else rows[0] == 0
    return operand.shape[:-2] == rows[:-1] or math.prod(operand.shape[:-1]) == 1


def _check_several_weights(call: LinearCall, epilogue: Sequence[Step]) -> None:
    first, count = call.weight, len(call.weights)
    if count > MAX_WEIGHTS:
        raise ValueError(f"weight may list at most {MAX_WEIGHTS} weights, not {count}")
    for index, (data, scale, bias) in enumerate(call.weights):
        name = f"weight[{index}]"
        if data.ndim != 2 or data.shape[0] == 0:
            raise ValueError(f"{name} must be [N, K] with at least one row, not {list(data.shape)}")
        if width_of(data) != width_of(first):
            raise ValueError(f"{name} must have weight[0]'s K, {width_of(first)}, not {width_of(data)}")
        if data.dtype != first.dtype:
            raise TypeError(f"{name} must have weight[0]'s dtype, {first.dtype}, not {data.dtype}")
        _check_weight(name, data, scale, call.x, call.recipe)
        if bias is not None:
            check_float(f"bias[{index}]", bias)
            _check_device(f"bias[{index}]", bias, call.x)
            dtype = next(each.bias.dtype for each in call.weights if each.bias is not None)
            if bias.dtype != dtype:
                raise TypeError(f"bias[{index}] must have the other biases' dtype, {dtype}, not {bias.dtype}")
            if bias.shape != data.shape[:1]:
                raise ValueError(f"bias[{index}] must be [{data.shape[0]}], as {name} has, not {list(bias.shape)}")

    if is_gated(epilogue):
        if count != 2 or call.weights[1].data.shape != first.shape:
            shapes = [list(each.data.shape) for each in call.weights]
            raise ValueError(f"weight must be [gate, up], of one shape, for a gated epilogue, not {shapes}")
        return
    if call.out_dtype == FP8 or call.accumulates:
        raise ValueError("an FP8 out_dtype and accumulate_into need a single product, not one for each weight")
    for op, _ in epilogue:
        for parameter in op.parameters:
            if parameter.kind not in (Kind.Scalar, Kind.PerRow):
                raise ValueError(
                    f"epilogue runs on each weight's product, so {op.name}'s {parameter.name} cannot be "
                    f"{parameter.kind.name}: only Scalar and PerRow operands suit them all"
                )


def _check_stack(name: str, weight: torch.Tensor) -> None:
    if weight.ndim != 3 or not 1 <= weight.shape[0] <= MAX_EXPERTS:
        raise ValueError(f"{name} must be [E, N, K] with 1 to {MAX_EXPERTS} experts, not {list(weight.shape)}")


def _check_integers(name: str, tensor: torch.Tensor, x: torch.Tensor) -> None:
    _check_device(name, tensor, x)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")


def _check_groups(call: LinearCall, groups: Groups) -> None:
    _check_stack("weight", call.weight)
    x, experts, name = call.x, call.weight.shape[0], "counts" if groups.masked else "offsets"
    if groups.masked and (x.ndim != 3 or x.shape[0] != experts):
        raise ValueError(f"x must be [E, max_m, K] with weight's E, {experts}, not {list(x.shape)}")
    if not groups.masked and x.ndim != 2:
        raise ValueError(f"x must be [M, K], not {list(x.shape)}")
    _check_integers(name, groups.bounds, x)
    if groups.bounds.shape != (experts,):
        raise ValueError(f"{name} must be [{experts}], one for each expert, not {list(groups.bounds.shape)}")
    if Kind.PerBatch in _kinds(call):
        raise ValueError("an expert's rows belong to no one sample, so its ops cannot have a PerBatch operand")
    sources = groups.sources
    if sources is not None and (sources.dtype, sources.ndim, sources.device) != (torch.int32, 1, x.device):
        raise ValueError("sources must be an int32 vector on x's device")
    if sources is not None and (call.x_scale is None or Kind.PerElement in _kinds(call)):
        raise ValueError("sources go only with FP8 tokens, and with no PerElement operand")


def _kinds(call: LinearCall) -> list[Kind]:
    return [parameter.kind for op, _ in call.chain.steps() for parameter in op.parameters]


def _check_weight(name: str, weight: torch.Tensor, scale: torch.Tensor | None, x: torch.Tensor, recipe: Recipe) -> None:
    if weight.dtype == FP4 and scale is not None:
        return _check_fp4(name, weight, scale, x, recipe)
    blocks = f"{block_in_words(recipe, BLOCK)} blocks, as `quantize_weight` gives"
    _check_input(name, weight, scale, weight_scale_shape(weight.shape, recipe), blocks, x)


def _check_fp4(name: str, data: torch.Tensor, scale: torch.Tensor, x: torch.Tensor, recipe: Recipe) -> None:
    _check_device(name, data, x)
    _check_device(f"{name}'s scale", scale, x)
    check_size(name, data)
    if scale.dtype != torch.uint8:
        raise TypeError(f"{name} is FP4, so its scale must be E8M0 bytes in uint8, not {scale.dtype}")
    check_shapes(name, data, f"{name}'s scale", scale)
    if not has_plain_blocks(recipe):
        raise ValueError(f"recipe must have 1x128 blocks, since {name} is an FP4Tensor, and not be {recipe}")


def _check_gate(epilogue: Sequence[Step], weight: torch.Tensor) -> None:
    if weight.dtype != FP4 and any([op.interleaved for op, _ in epilogue]):
        raise ValueError("only an FP4Tensor can have interleaved gate and up rows")


def _shape_of(weight: torch.Tensor) -> list[int]:
    return [*weight.shape[:-1], width_of(weight)]


def _check_device(name: str, tensor: torch.Tensor, x: torch.Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, not on {tensor.device}")


def _check_input(
    name: str,
    data: torch.Tensor,
    scale: torch.Tensor | None,
    scale_shape: tuple[int, ...],
    blocks: str,
    x: torch.Tensor,
) -> None:
    _check_device(name, data, x)
    check_size(name, data)
    if scale is None:
        return check_float(name, data)
    _check_device(f"{name}'s scale", scale, x)
    if data.dtype != FP8 or scale.dtype != torch.float32:
        raise TypeError(f"{name} must have {FP8} data and FP32 scales, not {data.dtype} and {scale.dtype}")
    if scale.shape != scale_shape:
        raise ValueError(
            f"{name}'s scale must be {list(scale_shape)}, for {blocks} with this recipe, not {list(scale.shape)}"
        )


def _check_steps(stage: str, steps: Sequence[Step], x: torch.Tensor, width: int, experts: tuple[int, ...]) -> None:
    if sum(op.gated for op, _ in steps) > 1:
        raise ValueError(f"{stage} may have only one gated op")
    rows = tuple(x.shape[:-1])
    for index, (op, operands) in enumerate(steps):
        if op.term and index < len(steps) - 1:
            raise ValueError(f"{op.name} must be last in {stage}, as its row factor is applied after the GEMM")
        width //= 1 + op.gated
        shapes: dict[Kind, list[tuple[int, ...]]] = {
            Kind.Scalar: [(), (1,)],
            Kind.PerRow: [rows, (*rows, 1)],
            Kind.PerColumn: [(*experts, width), (width,)],
            Kind.PerElement: [(*rows, width)],
            Kind.PerBatch: [(*rows[:-1], 1, width)],
        }
        for parameter, operand in zip(op.parameters, operands):
            if isinstance(operand, torch.Tensor):
                name = op.name if op.name == parameter.name else f"{op.name}'s {parameter.name}"
                check_float(name, operand)
                _check_device(name, operand, x)
                if parameter.kind is Kind.PerBatch:
                    fits = has_row_for_each_sample(operand, rows) and operand.shape[-1] == width
                else:
                    fits = any(operand.shape == shape for shape in shapes[parameter.kind])
                if not fits:
                    wanted = list(shapes[parameter.kind][0])
                    raise ValueError(
                        f"{name} is {parameter.kind.name}, so it must be {wanted}, not {list(operand.shape)}"
                    )


def _check_output(call: LinearCall) -> None:
    if any(isinstance(width, int) and width > MAX_WIDTH for width in call.product_widths):
        raise ValueError(f"weight may give an output of at most {MAX_WIDTH} columns, not {max(call.product_widths)}")
    if not call.targets:
        if call.out_dtype not in (*FLOAT_DTYPES, FP8):
            raise TypeError(f"out_dtype must be BF16, FP16, FP32 or {FP8}, not {call.out_dtype}")
        if call.out_dtype == FP8 and not has_plain_blocks(call.recipe):
            raise ValueError(f"out_dtype can be FP8 only with 1x128 blocks, not with {call.recipe}")
        return
    name, widths = target_name(call), call.product_widths
    if len(call.targets) != len(widths):
        raise ValueError(f"{name} must have a tensor for each of the {len(widths)} outputs, not {len(call.targets)}")
    for target, width in zip(call.targets, widths):
        _check_device(name, target, call.x)
        if call.accumulates and target.dtype != torch.float32:
            raise TypeError(f"accumulate_into must be FP32, not {target.dtype}")
        if target.dtype not in FLOAT_DTYPES:
            raise TypeError(f"out must be BF16, FP16 or FP32, not {target.dtype}")
        if target.dtype != call.out_dtype:
            raise TypeError(f"out's tensors must have one dtype, not {call.out_dtype} and {target.dtype}")
        if target.shape != (shape := (*call.row_shape, width)):
            raise ValueError(f"{name} must have the output's shape, {list(shape)}, not {list(target.shape)}")
        check_writable(name, target)


def target_name(call: LinearCall) -> str:
    return "accumulate_into" if call.accumulates else "out"
