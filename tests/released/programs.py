"""Exported programs. Between them they hold every built-in op, and every torch op that an export can hold."""

import torch
from torch import Tensor, nn

import fusedfp8
from fusedfp8 import PerColumn, PerRow, Recipe, Scalar, epilogues, linear, prologues

M, N, K = 4, 32, 32


@fusedfp8.epilogue(cuda="return x * scale + shift;")
def stored_affine(x: Tensor, scale: PerColumn, shift: Scalar = 0.5) -> Tensor:
    """A user's op. A stored program finds it by this definition, so do not edit it."""
    return x * scale + shift


# Their CUDA is derived, and is part of their keys. Do not edit these either.
@fusedfp8.epilogue()
def stored_gate(gate: Tensor, up: Tensor, limit: Scalar = 7.0) -> Tensor:
    return gate * torch.sigmoid(gate) * up.clamp(-limit, limit)


@fusedfp8.prologue()
def stored_norm(x: Tensor, weight: PerColumn) -> tuple[Tensor, Tensor]:
    return x * (1 + weight), torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


@fusedfp8.epilogue()
def stored_blend(x: Tensor, other: PerColumn, share: PerRow) -> Tensor:
    return torch.lerp(x, other, share.sigmoid()) + other // 0.5


@fusedfp8.epilogue()
def stored_rounding(x: Tensor) -> Tensor:
    rounded = x.bfloat16().nan_to_num()
    return torch.where(rounded > 0.1, rounded.float(), x)


@fusedfp8.epilogue()
def stored_spelling(x: Tensor) -> Tensor:
    return x * x.exp() / (1 + x.exp())


def derived_ops(x, weight, columns, rows):
    after = [stored_gate(0.5), stored_blend(columns, rows), stored_rounding(), stored_spelling()]
    return linear(x, weight, prologue=stored_norm(columns)), *(linear(x, weight, epilogue=op) for op in after)


def several_weights(x, first, second, columns, out):
    frozen = [fusedfp8.quantize_weight(each) for each in (first, second)]
    return (
        *linear(x, [first, second[:8]], [columns, None], prologue=prologues.rms_norm(columns)),
        linear(x, frozen, epilogue=epilogues.swiglu(), out_dtype=torch.float8_e4m3fn),
        linear(x, frozen, epilogue=stored_gate()),
        *linear(x, [first, second], out=list(out.clone().unbind())),
    )


def built_in_ops(x, wide, weight, columns, rows, tensor):
    before = [prologues.channel_scale(columns), prologues.rms_norm(columns, 0.25), prologues.silu()]
    before += [prologues.gelu(), prologues.gelu("tanh")]
    gated = [prologues.swiglu(), prologues.geglu(), prologues.geglu("tanh")]
    after = [epilogues.bias(columns), epilogues.column_scale(columns), epilogues.row_scale(rows)]
    after += [epilogues.residual(tensor), epilogues.relu(), epilogues.silu(), epilogues.swiglu()]
    after += [epilogues.gelu(), epilogues.gelu("tanh"), epilogues.geglu(), epilogues.geglu("tanh")]
    after += [epilogues.softcap(0.5), epilogues.softcap(rows[0].abs())]
    return (
        *(linear(x, weight, prologue=op) for op in before),
        *(linear(wide, weight, prologue=op) for op in gated),
        *(linear(x, weight, epilogue=op) for op in after),
    )


def user_op(x, weight, columns):
    return linear(x, weight, columns, epilogue=[stored_affine(columns), epilogues.silu()])


def casts(x, weight, total):
    frozen = fusedfp8.quantize_weight(weight)
    recipes = Recipe(power_of_two=True), Recipe(block_k=256), Recipe("token", "channel")
    return (
        *(linear(fusedfp8.quantize(x, recipe), fusedfp8.quantize_weight(weight, recipe)) for recipe in recipes),
        linear(x, frozen, out_dtype=torch.float8_e4m3fn),
        linear(x, frozen, accumulate_into=total),
    )


def experts(x, gate_up, down, ids, weights, counts, out):
    stacked = torch.stack([x, -x])
    return (
        fusedfp8.moe(x, gate_up, down, ids, weights),
        fusedfp8.moe(x, fusedfp8.quantize_weight(gate_up), down, ids, weights, activation=epilogues.geglu("tanh")),
        fusedfp8.grouped_linear(x, gate_up, counts),
        fusedfp8.masked_linear(stacked, gate_up, counts, out=out, expected_m=2),
    )


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.linear = fusedfp8.FusedFP8MLP(K, 16), fusedfp8.FusedFP8Linear(K, N)
        self.experts = fusedfp8.FusedFP8Experts(2, K, 16)

    def forward(self, x, ids, weights):
        return self.linear(self.mlp(x)), self.experts(x, ids, weights)


class JoinedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Parameter(torch.randn(N, K) / 4), nn.Parameter(torch.randn(N, K) / 4)

    def forward(self, x):
        return linear(x, [self.gate, self.up], epilogue=stored_gate())


def export_all():
    def export(function, *inputs):
        return torch.export.export(Function(function), inputs)

    def export_layers(layers):
        tokens = {0: torch.export.Dim("tokens", max=1024)}
        return torch.export.export(layers, (x, *routing), dynamic_shapes=[tokens] * 3)

    x, weight, columns = torch.randn(M, K), torch.randn(N, K) / 4, torch.randn(K)
    routing = torch.tensor([[0, 1], [1, 0]] * 2), torch.rand(M, 2)
    stacks = torch.randn(2, 32, K) / 4, torch.randn(2, K, 16) / 4
    frozen = Layers().requires_grad_(False)
    fusedfp8.convert(frozen, freeze=True, transparent=False, min_features=0)
    transparent = Layers().requires_grad_(False)
    fusedfp8.convert(transparent, freeze=True, transparent=True, fuse=True, min_features=0)
    return {
        "control": export(lambda values: values.float(), x.to(torch.float8_e4m3fn)),
        "built_in_ops": export(
            built_in_ops, x, torch.randn(M, 2 * K), weight, columns, torch.randn(M), torch.randn(M, N)
        ),
        "user_op": export(user_op, x, weight, columns),
        "casts": export(casts, x, weight, torch.randn(M, N)),
        "experts": export(experts, x, *stacks, *routing, torch.tensor([1, 3]), torch.ones(2, M, 32)),
        "derived_ops": export(derived_ops, x, weight, columns, torch.randn(M)),
        "several_weights": export(several_weights, x, weight, weight.flip(0), columns, torch.zeros(2, M, N)),
        "trainable_weights": torch.export.export(JoinedLayers(), (x,)),
        "transparent_layers": export_layers(transparent),
        "frozen_layers": export_layers(frozen),
        "trainable_layers": export_layers(Layers()),
        "decomposed_layers": export_layers(Layers()).run_decompositions(),
    }


def run(program, device="cpu"):
    """The outputs for the example inputs; then, if the program trains, the first output's gradients."""
    inputs = [each.to(device, copy=True) for each in program.example_inputs[0]]
    module = program.module()
    trains = any("differentiable" in str(node.target) for node in program.graph.nodes)
    with torch.set_grad_enabled(trains):
        outputs = module(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if trains:
        weights = [each for name, each in sorted(module.named_parameters()) if not name.startswith("experts")]
        outputs += torch.autograd.grad(outputs[0].square().sum(), weights)
    return [each.dequantize() if isinstance(each, fusedfp8.FP8Tensor) else each.detach() for each in outputs]
