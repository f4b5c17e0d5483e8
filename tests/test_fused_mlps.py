"""What `fuse=True` does without torch.compile."""

import copy
import gc
import weakref
from unittest import mock

import fake_driver
import pytest
import torch
from fusing import converted, error, launches_of
from oracle import pickled
from processes import run_python
from torch import nn
from torch.nn import functional as F

import fusedfp8
from fusedfp8 import Recipe, convert
from fusedfp8._torch import dispatch

K, FUSED, UNFUSED = 128, ["2 swiglu fp8", "1"], ["1", "1", "1"]
CALLS = []


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(K, 200, False), nn.Linear(K, 200, False), nn.Linear(200, K, False)
        self.act, self.dropout, self.scale = nn.SiLU(), nn.Dropout(0.5), 1

    def forward(self, x):
        h = self.up(x) * self.act(self.gate(x))
        return self.dropout(self.down(h if self.scale == 1 else h * self.scale))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(K, 400), nn.Linear(200, K)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(gate * torch.sigmoid(gate) * up)


def plain():
    return nn.Sequential(nn.Linear(K, 200), nn.ReLU(inplace=True), nn.Linear(200, K))


def pair(build=MLP, device="cpu", **options):
    model = build().to(device).bfloat16().eval()
    x = 4 * torch.randn(2, 9, K, device=device).bfloat16()
    return converted(model, **options), converted(model, **options | {"fuse": False}), x


def assert_alike(fused, unfused, x, expected):
    actual, launches = launches_of(fused, x)
    assert launches == expected and actual.dtype == unfused(x).dtype
    # Unfused, what is cast to FP8 has been rounded once more, which tips a few values by one step.
    assert error(actual, unfused(x)) < 0.025


@pytest.mark.parametrize(
    ("build", "options", "expected"),
    [
        (MLP, {}, FUSED),
        (MLP, {"freeze": False}, FUSED),
        (MLP, {"recipe": Recipe("token", "channel")}, ["2 swiglu", "1"]),
        (Joined, {}, ["1 bias swiglu fp8", "1 bias"]),
        (plain, {}, ["1 bias relu fp8", "1 bias"]),
    ],
)
@torch.no_grad()
def test_an_mlp_is_two_launches(device, build, options, expected):
    fused, unfused, x = pair(build, device, **options)
    assert_alike(fused, unfused, x, expected)
    assert torch.equal(fused(x), launches_of(fused, x)[0])
    assert fused.state_dict().keys() == unfused.state_dict().keys() and repr(fused) == repr(unfused)
    with torch.autocast(device, torch.float16):
        assert_alike(fused, unfused, x.float(), expected)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda m: setattr(m, "scale", 3.0), ["2 fused fp8", "1"]),
        (lambda m: setattr(m, "act", nn.GELU("tanh")), ["2 geglu_tanh fp8", "1"]),
        (lambda m: setattr(m, "act", nn.Softmax(-1)), UNFUSED),
        (lambda m: setattr(m, "gate", nn.Sequential(m.gate, nn.Tanh())), ["2 fused fp8", "1"]),
        (lambda m: setattr(m.up, "bias", nn.Parameter(torch.ones(200).bfloat16(), False)), FUSED),
        (lambda m: setattr(m.act, "forward", torch.tanh), UNFUSED),
        (lambda m: m.gate.register_forward_hook(lambda module, args, out: -out), UNFUSED),
        (lambda m: m.act.register_forward_pre_hook(lambda module, args: -args[0]), UNFUSED),
        (lambda m: m.register_forward_hook(lambda module, args, out: -out), FUSED),
    ],
)
def test_a_later_change_counts(change, expected):
    fused, unfused, x = pair()
    assert_alike(fused, unfused, x, FUSED)
    change(fused), change(unfused)
    assert_alike(fused, unfused, x, expected)


class Biased(MLP):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(K, 200), nn.Linear(200, K)


KEPT = pytest.mark.parametrize(("build", "freeze"), [(MLP, True), (Biased, False), (Joined, True)])


@KEPT
@torch.no_grad()
def test_kept_launches_have_the_arguments_of_fresh_ones(build, freeze):
    def described(launch):
        name, ctas, arguments, _ = launch
        moving = [each.matrix for each in (arguments.tokens, *arguments.products)]
        strides = [(each.rows, each.float_stride, each.value_stride, each.scale_block_stride) for each in moving]
        weights = [each.matrix.floats for each in arguments.weights]
        return name, ctas, bytes(arguments.plan), bytes(arguments.operands), strides, weights

    fused = pair(build, freeze=freeze)[0]
    with fake_driver.installed() as fake:
        fused = copy.deepcopy(fused)  # which pads its rows, as on a GPU
        for m in (1, 7, 40):
            x = torch.empty(m, K, dtype=torch.bfloat16)
            launches_of(fused, x), fused(x)
            with mock.patch.object(dispatch, "launcher_of", side_effect=AssertionError):
                fused(x)
            assert [*map(described, fake.launches[-2:])] == [*map(described, fake.launches[-6:-4])]
            inner, read = fake.launches[-2].arguments.products[0].matrix, fake.launches[-1].arguments.tokens.matrix
            assert (inner.values, inner.scales) == (read.values, read.scales)
        with pytest.raises(ValueError):
            fused(x[:, :64])


@pytest.mark.gpu
@KEPT
@torch.no_grad()
def test_kept_launches_follow_the_tokens_and_the_weights(build, freeze):
    fused = pair(build, "cuda", freeze=freeze)[0]
    other = pair(build, "cuda", freeze=freeze)[0]
    for change in (lambda: None, lambda: setattr(fused.down.weight, "data", other.down.weight.data)):
        change()
        for m in (1, 7, 300):
            x = torch.randn(m, 2 * K, device="cuda").bfloat16()[:, :K]
            assert torch.equal(fused(x), launches_of(fused, x)[0])


def test_dropout_global_hooks_and_keywords_get_the_modules_own_forward():
    fused, _, x = pair()
    assert launches_of(fused.train(), x)[1] == UNFUSED
    assert launches_of(fused.eval(), x=x)[1] == UNFUSED
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: seen.append(module)):
        fused(x)
    assert fused.gate in seen and launches_of(fused, x)[1] == FUSED


@pytest.mark.parametrize("freeze", [True, False])
def test_gradients_are_the_unfused_ones(freeze):
    fused, unfused, x = pair(freeze=freeze)
    x.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(model(x).square().sum(), x)[0] for model in (fused, unfused)))


def variant(forward):
    return type("Variant", (MLP,), {"forward": forward})()


FACTOR = 1.0


def scaled(h):
    return h * FACTOR


def test_a_global_or_a_class_attribute_that_changes_counts(monkeypatch):
    model = variant(lambda self, x: self.down(scaled(self.gate(x)) * self.up(x) * self.factor))
    type(model).factor = 1.0
    fused, _, x = pair(lambda: model)
    first = fused(x)
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    assert torch.equal(fused(x), 2 * first)
    type(model).factor = 4.0
    actual, launches = launches_of(fused, x)
    assert torch.equal(actual, 8 * first) and len(launches) == 2


def keeps_a_value(self, x):
    self.last = self.gate(x)
    return self.down(self.last * self.up(x))


def logs(self, x):
    CALLS.append(1)
    return self.down(self.gate(x) * self.up(x))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (keeps_a_value, "sets last"),
        (logs, "reads state outside"),
        (lambda self, x: self.down(self.gate(x) if x.shape[0] > 1 else self.up(x)), "cannot be traced"),
        (lambda self, x: self.down(self.gate(x) if isinstance(x, torch.Tensor) else self.up(x)), "asks isinstance"),
        (lambda self, x: self.down(self.gate(x).cumsum(-1) * self.up(x)), "cannot hold aten.cumsum"),
        (lambda self, x: self.down(F.silu(self.gate(x)).float() * self.up(x)), "changes the dtype"),
        (lambda self, x: self.down(self.gate(x) * self.up(-x)), "is not one or two layers"),
        (lambda self, x: self.down(self.gate(x) * self.up(x)) * 2, "is not one or two layers"),
        (lambda self, x: (self.down(h := self.gate(x) * self.up(x)), h), "cannot be traced"),
    ],
)
def test_any_other_forward_is_left_with_its_reason(forward, reason):
    model = nn.Sequential(variant(forward))
    cls, report = type(model[0]), convert(model, freeze=True, min_features=0, fuse=True)
    assert report.fused == [] and reason in report.unfused["0"] and f"0: {report.unfused['0']}" in str(report)
    assert type(model[0]) is cls and not CALLS


def test_a_hook_is_reported_and_fusion_starts_once_it_is_gone():
    model, x = nn.Sequential(MLP(), MLP()).eval(), torch.randn(3, K)
    with model[0].up.register_forward_hook(lambda *arguments: None):
        report = convert(model, freeze=True, min_features=0, fuse=True)
        assert (report.fused, report.unfused) == (["1"], {"0": "up has a hook, which could not fire"})
        assert launches_of(model, x)[1] == UNFUSED + FUSED
    assert launches_of(model, x)[1] == FUSED + FUSED
    assert convert(model, min_features=0, fuse=True).fused == ["0", "1"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_fused_and_uses_its_own_weights(duplicate):
    fused, _, x = pair()
    expected, twin = fused(x), duplicate(fused)
    fused.gate.weight_scale_inv.zero_()
    actual, launches = launches_of(twin, x)
    assert launches == FUSED and torch.equal(actual, expected) and isinstance(twin, MLP)


def test_a_pickled_model_fuses_in_a_new_process(tmp_path):
    fused, _, x = pair(plain)
    torch.save((fused, x), tmp_path / "model.pt")
    script = "import sys, torch, fusing; m, x = torch.load(sys.argv[1], weights_only=False);"
    script += "torch.set_grad_enabled(False);"
    script += "print(fusing.launches_of(m, x)[1] == fusing.launches_of(fusing.through_the_pass(m), x)[1] != [])"
    assert run_python("-c", script, tmp_path / "model.pt") == "True\n"


def test_a_deleted_model_frees_its_weights_at_once():
    fused, _, x = pair()
    gc.disable()
    try:
        fused(x)
        weight = weakref.ref(fused.gate.weight)
        del fused
        assert weight() is None
    finally:
        gc.enable()


def test_fuse_must_be_a_bool():
    with pytest.raises(TypeError, match="fuse must be"):
        fusedfp8.convert(MLP(), fuse="yes")
