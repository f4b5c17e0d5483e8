"""An engine's gated MLP as one call, in a stand-in for an engine. tests/engines has the engines' own MLPs."""

import copy
import functools
from types import SimpleNamespace

import fake_driver
import pytest
import torch
from tiny_models import distance
from torch import nn

from fusedfp8 import Recipe
from fusedfp8._integrations.serving import mlps, startup
from fusedfp8._integrations.serving.methods import DenseMethod
from fusedfp8._integrations.serving.storage import FLOATS

CHANNELS = FLOATS._replace(recipe=Recipe("token", "channel"))


class Linear(nn.Module):
    gather_output, skip_bias_add, input_is_parallel = False, False, True

    def __init__(self, columns, rows, biased, stored):
        super().__init__()
        self.output_sizes, self.quant_method = rows, Method("layer", stored)
        self.bias = nn.Parameter(torch.randn(sum(rows)).bfloat16(), requires_grad=False) if biased else None
        self.quant_method.create_weights(self, columns, rows, columns, sum(rows), torch.bfloat16)
        for index, count in enumerate(rows):
            weight = (torch.randn(count, columns) / columns**0.5).bfloat16()
            self.weight.weight_loader(self.weight, weight, index if len(rows) > 1 else None)

    def forward(self, x):
        return self.quant_method.apply(self, x, self.bias), None


class GateUp(Linear):
    pass


class Down(Linear):
    pass


class SiluAndMul(nn.Module):
    def forward(self, x):
        return self.forward_native(x)

    def forward_native(self, x):
        gate, up = x.float().chunk(2, -1)
        return (nn.functional.silu(gate) * up).to(x.dtype)


class GeluAndMul(nn.Module):
    approximate = "tanh"

    def forward(self, x):
        gate, up = x.float().chunk(2, -1)
        return (nn.functional.gelu(gate, approximate=self.approximate) * up).to(x.dtype)


class Method(DenseMethod):
    layers = SimpleNamespace(MergedColumnParallelLinear=GateUp, RowParallelLinear=Down)
    activations = SimpleNamespace(SiluAndMul=SiluAndMul, GeluAndMul=GeluAndMul)

    def ranks_of(self, layer):
        return 0, 0

    def has_bias(self, layer):
        return layer.bias is not None

    def may_defer(self):
        return True


class MLP(nn.Module):
    def __init__(self, hidden=512, width=768, gate=SiluAndMul, biased=False, stored=FLOATS):
        super().__init__()
        self.gate_up_proj = GateUp(hidden, [width] * 2, biased, stored)
        self.down_proj = Down(width, [hidden], biased, stored)
        self.act_fn = gate()

    def forward(self, x):
        gate_up, _ = self.gate_up_proj(x)
        x = self.act_fn(gate_up)
        x, _ = self.down_proj(x)
        return x


class ScaledMLP(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0] * 2))[0]


class MLPWithALineAtTheMargin(MLP):
    def forward(self, x):
        self.note = """With this string, dedenting leaves
the method indented."""
        return super().forward(x)


class ClampedSiluAndMul(SiluAndMul):
    def forward(self, x):
        return super().forward(x.clamp(max=0.1))


def is_fused(mlp):
    return isinstance(mlp.forward.__self__, mlps.FusedMLP)


def apart(mlp, x):
    return type(mlp).forward(mlp, x)


@pytest.mark.parametrize("stored", [FLOATS, CHANNELS], ids=["blocks", "channels"])
@pytest.mark.parametrize(("gate", "biased"), [(SiluAndMul, False), (GeluAndMul, True)])
@pytest.mark.parametrize("shape", [(0,), (1,), (2, 9), (300,)])
def test_it_gives_what_its_layers_give_apart(device, stored, gate, biased, shape):
    with torch.device(device):
        mlp, x = MLP(gate=gate, biased=biased, stored=stored), torch.randn(*shape, 512).bfloat16()
    out, expected = mlp(x), apart(mlp, x)
    assert is_fused(mlp) and (out.shape, out.dtype) == (x.shape, x.dtype)
    # Apart, the products are rounded to BF16 on the way, which moves some of the FP8 values by a step.
    assert not x.numel() or distance(out, expected) < 0.025


@pytest.mark.parametrize(
    "build",
    [ScaledMLP, MLPWithALineAtTheMargin, lambda: MLP(gate=ClampedSiluAndMul), lambda: MLP(width=192)],
    ids=["another forward", "unreadable source", "another gate", "padded halves"],
)
def test_what_is_not_known_to_be_a_gated_mlp_is_left(build):
    assert not is_fused(build())


def test_a_hook_or_a_new_layer_gets_its_tensor():
    mlp, x = MLP(), torch.randn(3, 512).bfloat16()
    fused = mlp(x)
    for part in (mlp.gate_up_proj, mlp.act_fn, mlp.down_proj):
        with part.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 2):
            assert torch.equal(mlp(x), apart(mlp, x)) and distance(mlp(x), fused) > 0.5
    assert torch.equal(mlp(x), fused)
    mlp.act_fn = ClampedSiluAndMul()
    assert torch.equal(mlp(x), apart(mlp, x))


def test_a_forward_that_is_patched_later_gets_tensors(monkeypatch):
    mlp, x = MLP(), torch.randn(3, 512).bfloat16()
    monkeypatch.setattr(MLP, "forward", ScaledMLP.forward)
    assert torch.equal(mlp(x), ScaledMLP.forward(mlp, x))


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("is_replaced", [False, True], ids=["patched", "replaced"])
def test_a_method_that_changes_later_gets_tensors(name, is_replaced):
    mlp, x = MLP(), torch.randn(3, 512).bfloat16()
    fused, layer = mlp(x), getattr(mlp, name)
    apply = layer.quant_method.apply
    if is_replaced:
        layer.quant_method = SimpleNamespace()
    layer.quant_method.apply = lambda layer, x, bias: apply(layer, x * 2, bias)
    assert torch.equal(mlp(x), apart(mlp, x)) and distance(mlp(x), fused) > 0.5


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (GateUp, "forward"),
        (GateUp, "__call__"),
        (Linear, "__call__"),
        (SiluAndMul, "forward"),
        (SiluAndMul, "forward_native"),
        (Method, "apply"),
    ],
)
@pytest.mark.parametrize("is_built_first", [True, False])
def test_a_class_s_patch_is_called(kind, name, is_built_first, monkeypatch):
    mlp, x, function, calls = MLP(), torch.randn(3, 512).bfloat16(), getattr(kind, name), []
    patch = functools.wraps(function)(lambda *arguments: calls.append(arguments[0]) or function(*arguments))
    monkeypatch.setattr(kind, name, patch)
    mlp = mlp if is_built_first else MLP()
    out = mlp(x)
    assert len(calls) == (2 if kind in (Method, Linear) else 1) and torch.equal(out, apart(mlp, x))


def test_a_patch_of_one_gate_is_called():
    mlp, x = MLP(), torch.randn(3, 512).bfloat16()
    fused, function = mlp(x), mlp.act_fn.forward_native
    mlp.act_fn.forward_native = lambda x: function(x * 2)
    assert torch.equal(mlp(x), apart(mlp, x)) and distance(mlp(x), fused) > 0.5


def test_a_hook_on_every_module_gets_its_tensors():
    mlp, seen = MLP(), []
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].shape[-1])):
        mlp(torch.randn(3, 512).bfloat16())
    assert seen == [512, 512, 1536, 768]


def test_a_copy_uses_its_own_layers():
    mlp, x = MLP(biased=True), torch.randn(3, 512).bfloat16()
    before = mlp(x)
    twin = copy.deepcopy(mlp)
    mlp.down_proj.bias.zero_()
    assert torch.equal(twin(x), before) and not torch.equal(mlp(x), before)


@pytest.mark.parametrize("biased", [False, True])
def test_a_few_tokens_take_one_launch_and_every_kernel_was_queued(biased, monkeypatch, stub_compiler):
    monkeypatch.setattr(startup, "_compile", lambda program: None)
    monkeypatch.setattr(startup, "_queue", startup.Queue())
    mlp, programs, launches = MLP(4096, 4096, biased=biased), [], {}
    queued = set(startup._queue.jobs)
    with fake_driver.installed() as fake, pytest.MonkeyPatch.context() as patch:
        patch.setattr(fake_driver.driver, "load", lambda each, *_: programs.append(each) or each)
        for count in (1, 16, 64, 200, 4096):
            fake.launches.clear()
            mlp(torch.empty(count, 4096, dtype=torch.bfloat16))
            launches[count] = len(fake.launches)
    assert launches[1] == launches[16] == 1 and max(launches.values()) <= 3
    assert programs and set(programs) <= queued
