"""`convert` on plain PyTorch models."""

import subprocess
import sys
import weakref

import pytest
import torch
from accelerate import cpu_offload, hooks
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedfp8
from fusedfp8 import FusedFP8Linear, convert


def tree(**children):
    return nn.ModuleDict({name: nn.Linear(32, 32) if child is None else child for name, child in children.items()})


def test_modules_parameters_and_hooks_stay():
    layer, x, seen = nn.Linear(1024, 1030), torch.randn(3, 1024), []
    model, parameters = nn.Sequential(layer), list(layer.parameters())
    layer.register_forward_hook(lambda module, inputs, out: seen.append(out))
    assert convert(model).converted == ["0"]
    assert model[0] is layer and isinstance(layer, FusedFP8Linear)
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    assert model(x) is seen[0] and torch.equal(seen[0], fusedfp8.linear(x, *parameters))


def test_a_lone_layer_converts_and_a_second_call_can_freeze_it():
    layer = nn.Linear(32, 32)
    for freeze in (False, True, True):
        assert convert(layer, freeze=freeze, min_features=0).converted == [""] and layer.frozen == freeze


@pytest.mark.parametrize("removed", [False, True])
def test_an_accelerate_hook_calls_the_new_forward(removed):
    layer, x = hooks.add_hook_to_module(nn.Linear(32, 32), hooks.ModelHook()), torch.randn(3, 32)
    if removed:
        hooks.remove_hook_from_module(layer)
    convert(layer, min_features=0)
    assert torch.equal(layer(x), fusedfp8.linear(x, layer.weight, layer.bias))


def with_own_forward():
    layer = nn.Linear(32, 32)
    layer.forward = lambda x: x
    return layer


@pytest.mark.parametrize(
    ("build", "name", "reason"),
    [
        (lambda: tree(lm_head=None), "lm_head", "output head"),
        (lambda: torch.compile(tree(head=None)), "_orig_mod.head", "output head"),
        (lambda: tree(lora_A=tree(default=None)), "lora_A.default", "LoRA"),
        (lambda: tree(moe=tree(gate=None, experts=nn.Identity())), "moe.gate", "router"),
        (lambda: tree(router=tree(layer=None)), "router.layer", "router"),
        (lambda: tree(a=nn.Linear(32, 15)), "a", "15 features are under min_features=16"),
        (lambda: tree(a=nn.Linear(32, 32).double()), "a", "float64"),
        (lambda: tree(a=nn.LazyLinear(32)), "a", "subclass"),
        (lambda: tree(a=parametrizations.weight_norm(nn.Linear(32, 32))), "a", "subclass"),
        (lambda: tree(a=prune.identity(nn.Linear(32, 32), "weight")), "a", "not a plain Parameter"),
        (lambda: tree(a=with_own_forward()), "a", "forward has been replaced"),
        (lambda: cpu_offload(tree(a=None), torch.device("cpu")), "a", "offloaded"),
        (lambda: nn.TransformerEncoderLayer(32, 2, 32), "linear1", "without calling it"),
    ],
)
def test_a_layer_is_left_with_its_reason(build, name, reason):
    model = build()
    report = convert(model, freeze=True, min_features=16)
    assert report.converted == [] and reason in report.left[name]
    assert name in str(report) and report.left[name] in " ".join(str(report).split())
    assert not isinstance(model.get_submodule(name), FusedFP8Linear)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ((), []),
        ("gate", ["mlp.gate"]),
        (["mlp"], ["mlp.gate", "mlp.gate_proj"]),
        (iter(["*_proj", "mlp2.up"]), ["mlp.gate_proj", "mlp2.up"]),
    ],
)
def test_skip_patterns_match_whole_parts_of_a_name(skip, left):
    model = tree(mlp=tree(gate=None, gate_proj=None), mlp2=tree(up=None))
    assert list(convert(model, skip=skip, min_features=0).left) == left


def test_a_skip_pattern_that_matches_nothing_gives_a_warning():
    with pytest.warns(UserWarning) as caught:
        convert(tree(up_proj=None, norm=nn.LayerNorm(32)), skip=["up", "norm", "up_proj"], min_features=0)
    assert [str(each.message) for each in caught] == ["the skip pattern 'up' matches no module"]


def test_the_report_groups_layers_and_accounts_for_every_parameter():
    blocks = nn.ModuleList(tree(big=nn.Linear(32, 32, False), small=nn.Linear(8, 32, False)) for _ in range(30))
    model = tree(
        table=nn.Embedding(280, 32), blocks=blocks, conv=nn.Conv1d(32, 25, 4, bias=False), norm=nn.RMSNorm(640)
    )
    report = convert(model, freeze=True, min_features=16)
    assert report.share == 0.6 and report.other == {"table.weight": "an embedding", "conv.weight": "part of a Conv1d"}
    assert str(report).splitlines() == [
        "Layers converted: 30. Left: 30. In FP8: 60.0% of 51,200 parameters.",
        " 17.5%  table.weight: an embedding",
        " 15.0%  blocks.*.small (30): 8 features are under min_features=16",
        "  6.2%  conv.weight: part of a Conv1d",
        "  1.2%  norms and other vectors",
    ]
    assert "min_features=0" in str(convert(tree(a=None)))


@pytest.mark.parametrize("transparent", [False, True])
def test_freezing_keeps_ties(transparent):
    model = tree(a=None, b=None, c=None, table=nn.Embedding(32, 32))
    model.b.weight, model.c.weight, model["again"] = model.a.weight, model.table.weight, model.a
    report = convert(model, freeze=True, transparent=transparent, min_features=0)
    model.half()
    assert report.converted == ["a", "again", "b"] and "tied to table" in report.left["c"]
    assert model.a.weight is model.b.weight and model.a.weight_scale_inv is model.b.weight_scale_inv
    assert model.c.weight is model.table.weight


def test_each_float_weight_is_released_before_the_next_is_cast(monkeypatch):
    model = tree(a=None, b=None, c=None)
    floats, alive, freeze = [weakref.ref(layer.weight) for layer in model.values()], [], FusedFP8Linear.freeze

    def counting(self, transparent):
        alive.append(sum(each() is not None for each in floats))
        return freeze(self, transparent)

    monkeypatch.setattr(FusedFP8Linear, "freeze", counting)
    convert(model, freeze=True, min_features=0)
    assert alive == [3, 2, 1]


@pytest.mark.parametrize("arguments", [{"skip": 3}, {"skip": [None]}, {"min_features": -1}, {"model": "gpt2"}])
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} must"):
        convert(**{"model": tree(a=None)} | arguments)


def test_a_plain_model_needs_no_transformers():
    program = "import sys, torch, fusedfp8; fusedfp8.convert(torch.nn.Linear(1024, 1024), freeze=True)"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'transformers' not in sys.modules"], check=True)


class Attention(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.q, self.k, self.gate = nn.Linear(hidden, hidden), nn.Linear(hidden, 64), nn.Linear(64, hidden)
        self.chain = nn.Sequential(nn.Linear(hidden, hidden), nn.Linear(hidden, 8))


@pytest.mark.parametrize(
    ("hidden", "options", "converted"),
    [
        (256, {"freeze": True}, ["q", "k", "chain.0"]),
        (255, {"freeze": True}, []),
        (256, {}, []),
        (1024, {}, ["q", "k", "chain.0"]),
        (256, {"freeze": True, "min_features": 256}, ["q", "chain.0"]),
        (256, {"freeze": True, "skip": "q"}, ["chain.0"]),
    ],
)
def test_the_layers_that_gain_are_taken_with_those_that_share_their_input(hidden, options, converted):
    with torch.device("meta"):
        assert convert(Attention(hidden), **options).converted == converted


def test_fuse_false_reaches_our_own_layers_that_are_left():
    model = nn.Sequential(FusedFP8Linear(64, 64), nn.Linear(1024, 1024))
    assert list(convert(model, fuse=False).left) == ["0"]
    assert not any(layer._fuses for layer in model)
