"""Transparent weights, and `unfreeze`."""

import copy
from unittest import mock

import accelerate
import oracle
import pytest
import tiny_models
import torch
from oracle import FP8, assert_same_bits, pickled
from tiny_models import RAGGED, TOKENS, build, distance, frozen, logits, on_devices
from tiny_models import assert_same_bits as assert_same_state
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import fusedfp8
from fusedfp8 import FP8Tensor, FusedFP8Experts, FusedFP8Linear, FusedFP8MLP, Recipe

N, K = 320, 384
BF16 = torch.bfloat16
MODELS = [("llama", {}), ("gpt2", {}), ("qwen3_moe", RAGGED)]


def new_layer(device="cpu", weight=None, transparent=True, **options):
    layer = FusedFP8Linear(K, N, bias=False, device=device, dtype=BF16, **options)
    layer.weight.data = oracle.weights(N, K, device) if weight is None else weight
    return layer.freeze(transparent)


def floats_of(layer):
    state = layer.state_dict()
    return FP8Tensor(state["weight"], state["weight_scale_inv"], layer.recipe).dequantize().to(layer.weight.dtype)


@pytest.fixture
def layer(device):
    return new_layer(device)


@pytest.fixture
def x(device):
    return oracle.tokens(5, K, device)


@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_it_looks_like_the_float_model_and_stores_the_raw_one(kind, sizes, device):
    model, raw = frozen(kind, **sizes).to(device), tiny_models.raw(kind, **sizes).to(device)
    assert_same_state(model.state_dict(), raw.state_dict())
    assert torch.equal(logits(model), logits(raw))
    assert all(isinstance(each, nn.Parameter) and each.dtype == BF16 for each in model.parameters())
    assert model.get_memory_footprint() <= raw.get_memory_footprint()
    floats = type(model)(model.config)
    assert [each.shape for each in model.parameters()] == [each.shape for each in floats.parameters()]


@pytest.mark.parametrize("recipe", [None, Recipe("token", "channel"), Recipe(block_k=256, power_of_two=True)])
def test_a_product_runs_on_the_stored_values(device, x, recipe):
    layer, bias = new_layer(device, recipe=recipe), torch.randn(N, device=device)
    stored = FP8Tensor(*layer.state_dict().values(), layer.recipe)
    expected = fusedfp8.linear(x, stored, bias)
    assert_same_bits(functional.linear(x, layer.weight, bias), expected)
    assert_same_bits(functional.linear(input=x, weight=layer.weight.data, bias=bias), expected)
    assert_same_bits(fusedfp8.linear(x, layer.weight, bias, recipe=recipe), expected)


def test_the_input_s_gradient_is_a_raw_layer_s(device, x):
    weight = oracle.weights(N, K, device)
    layer, raw = new_layer(device, weight), new_layer(device, weight, False)
    runs = raw, layer, lambda x: functional.linear(x, layer.weight)
    expected, *found = (torch.autograd.grad(run(x.requires_grad_()).square().sum(), x)[0] for run in runs)
    assert all(torch.equal(each, expected) for each in found)
    with pytest.raises(NotImplementedError, match="requires_grad=True"):
        layer.requires_grad_()(x).sum().backward()
    layer.weight.requires_grad = False
    layer(x).sum().backward()


READS = {
    "norm": lambda w: w.norm(dim=1),
    "sum": lambda w: w + 1,
    "float": lambda w: w.float(),
    "clone": lambda w: w.data.clone(),
    "product": lambda w: w[:7] @ w.T,
    "slices": lambda w: w[130:, 5::3].T.contiguous(),
    "reshape": lambda w: w.T.reshape(-1)[7:99] * 1,
    "chunks": lambda w: torch.cat(w.chunk(3, 1)[::-1], 1),
    "lookup": lambda w: functional.embedding(torch.tensor([3, 300], device=w.device), w),
    "new": lambda w: w.new_zeros(3, K) + torch.zeros_like(w)[:3],
    "list": lambda w: torch.tensor([*w[1].tolist(), w[2, 3].item()]),
    "bits": lambda w: w.contiguous().view(torch.int16),
    "copied": lambda w: torch.empty(N, K, device=w.device).copy_(w),
}


@pytest.mark.parametrize("inference", [False, True])
@on_devices(("read",), [(each,) for each in READS], [("slices",), ("copied",)])
def test_any_other_read_sees_floats(layer, read, inference):
    with torch.inference_mode(inference):
        found = READS[read](layer.weight)
    assert type(found) is torch.Tensor and torch.equal(found, READS[read](floats_of(layer)))


def add_to_data(w, other):
    w.data += other


def set_data(w, other):
    w.data = other


WRITES = {
    "copy": lambda w, other: w.copy_(other),
    "add": lambda w, other: w.add_(other, alpha=2),
    "itself": lambda w, other: w.add_(w.data),
    "data": add_to_data,
    "assign": set_data,
    "out": lambda w, other: torch.mul(other, 2, out=w.data),
    "foreach": lambda w, other: torch._foreach_add_([w], [other]),
    "init": lambda w, other: nn.init.constant_(w, 0.25),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_is_cast_again(layer, device, x, write):
    other, floats, places = oracle.weights(N, K, device), floats_of(layer), layer.state_dict()
    WRITES[write](layer.weight, other)
    WRITES[write](floats, other)
    expected = new_layer(device, floats)
    assert_same_bits(layer.weight_scale_inv, expected.weight_scale_inv)
    assert_same_bits(layer(x), expected(x))
    assert_same_state(layer.state_dict(), expected.state_dict())
    if write != "assign":  # which gives a float weight new memory too
        assert_same_state(places, expected.state_dict())


def set_rows(w):
    w[100:200] = w[:100] * 3


@pytest.mark.parametrize(
    "write",
    [set_rows, lambda w: w.unsafe_chunk(2)[0].mul_(2), lambda w: w.T[5].zero_(), lambda w: w.data.view(-1)[K:].mul_(3)],
)
def test_a_write_through_a_view_reaches_the_fp8(layer, write):
    floats = floats_of(layer)
    write(layer.weight), write(floats)
    assert torch.equal(layer.weight, floats)
    assert ((floats_of(layer) - floats).norm(dim=1) <= 0.05 * floats.norm(dim=1)).all()


def test_data_that_was_set_aside_keeps_its_values(layer, x):
    expected, kept, view, floats = layer(x), layer.weight.data, layer.weight.T, floats_of(layer)
    layer.weight.data = torch.zeros_like(kept)
    assert not layer(x).any() and torch.equal(view, floats.T)
    layer.weight.data = kept
    assert_same_bits(layer(x), expected)


def test_an_assignment_leaves_a_layer_that_shared_the_raw_weight_alone(device, x):
    other = FusedFP8Linear.from_linear(layer := new_layer(device, transparent=False))
    expected = other(x)
    layer.freeze(transparent=True).weight.data = oracle.weights(N, K, device)
    assert_same_bits(other(x), expected)


@pytest.mark.parametrize("transparent", [False, True])
def test_what_was_done_in_inference_mode_can_be_changed_outside_it(tmp_path, transparent, device):
    frozen("llama").save_pretrained(tmp_path)
    newer = frozen("llama", initializer_range=0.05).model.layers[0].mlp.to(device)
    with torch.inference_mode():
        loaded = fusedfp8.load_pretrained(tmp_path, transparent=transparent, device=device).model.layers[0].mlp
        fusedfp8.convert(
            converted := build("llama").model.layers[0].mlp, freeze=True, transparent=transparent, min_features=0
        )
        converted.to(device, torch.float32).load_state_dict(converted.state_dict())
    x = torch.randn(3, 256, device=device, requires_grad=True)
    for mlp in (loaded, converted):
        mlp.load_state_dict(newer.state_dict())
        assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (mlp, newer)))


def test_a_write_that_changes_nothing_keeps_a_publisher_s_scales(layer):
    layer.weight_scale_inv.mul_(1.001)
    before = copy.deepcopy(layer.state_dict())
    layer.weight.copy_(layer.weight.clone())
    layer.weight.data = layer.weight.data.to(torch.float32)
    assert layer.weight.dtype == torch.float32
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w.t_(), "unfreeze"),
        (lambda w: w.resize_(3), "unfreeze"),
        (lambda w: w.view(torch.int16).zero_(), "unfreeze"),
        (lambda w: torch.from_dlpack(w).zero_(), "unfreeze"),
        (lambda w: w.copy_(new_layer().state_dict()["weight"].float()), "load_state_dict"),
        (lambda w: set_data(w, new_layer().state_dict()["weight"].float()), "load_state_dict"),
        (lambda w: set_data(w, w[:5]), "unfreeze"),
        (lambda w: w.copy_(torch.ones(N, K).to(FP8)), "load_state_dict"),
    ],
)
def test_a_write_that_cannot_be_honoured_raises(write, message):
    layer = new_layer()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        write(layer.weight)
    assert_same_state(layer.state_dict(), before)


def test_a_write_before_the_backward_pass_is_noticed(layer, x):
    out = layer(x.requires_grad_())
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_one_expert_is_read_and_written_alone():
    experts = frozen("qwen3_moe", **RAGGED).model.layers[1].mlp.experts
    for weight in (experts.gate_up_proj, experts.down_proj):
        expected = weight.clone()
        weight[2].mul_(2)
        expected[2] *= 2
        assert torch.equal(weight, expected) and torch.equal(weight[-1, 70:], expected[-1, 70:])


def test_floats_that_take_its_place_count(layer, device, x):
    layer.weight = nn.Parameter(weight := oracle.weights(N, K, device))
    assert not layer.frozen and list(layer.state_dict()) == ["weight"]
    assert_same_bits(layer(x), new_layer(device, weight)(x))
    assert_same_state(layer.freeze().state_dict(), new_layer(device, weight).state_dict())


def test_floats_in_a_raw_weight_s_place_are_refused():
    layer = new_layer(transparent=False)
    with pytest.raises(TypeError, match="must be BF16"):
        layer(torch.ones(K).to(layer.weight.dtype))
    layer.weight.data = layer.weight.data.bfloat16()
    with pytest.raises(TypeError, match="transparent=True"):
        layer(torch.ones(K))


def test_assigned_scales_count(layer, x):
    expected = 2 * layer(x)
    layer.weight_scale_inv = 2 * layer.weight_scale_inv
    assert_same_bits(layer(x), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_a_copy_is_equal_and_independent(kind, sizes, duplicate):
    model = frozen(kind, **sizes)
    expected, twin = logits(model), duplicate(model)
    with torch.no_grad():
        for each in model.parameters():
            each.zero_()
    assert torch.equal(logits(twin), expected) and twin.dtype == BF16


def test_casts_and_moves_leave_the_stored_bytes(device, x):
    layer = new_layer()
    weight, before = layer.weight, copy.deepcopy(layer.state_dict())
    layer.to(device, torch.float32)
    assert layer.weight is weight and (weight.dtype, weight.device.type) == (torch.float32, device)
    assert_same_state(layer.state_dict(), before)
    expected = layer(x)
    layer.to("meta").to_empty(device=device).load_state_dict(before)
    assert_same_bits(layer(x), expected)
    assigned = new_layer("meta", torch.empty(N, K, device="meta", dtype=BF16))
    assigned.load_state_dict(layer.state_dict(), assign=True)
    assert_same_bits(assigned(x), expected)
    assert assigned.weight.dtype == BF16


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_accelerate_offloads_it(kind, sizes, offload_buffers, device):
    model = frozen(kind, **sizes)
    expected = logits(copy.deepcopy(model).to(device))
    accelerate.cpu_offload(model, torch.device(device), offload_buffers)
    with torch.no_grad():
        assert all(torch.equal(model(TOKENS.to(device)).logits.float().cpu(), expected) for _ in range(2))
    assert all(each.dtype == BF16 for each in model.parameters())


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.weights = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.fusedfp8.gemm.default:
            self.weights.append(args[0][1])
        return op(*args, **kwargs or {})


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        x = x.to(self.layer.weight.dtype)
        return self.layer(x), functional.linear(x, self.layer.weight), self.layer.weight.T[3:9].float().sum(1)


@on_devices(("backend",), [("aot_eager",), ("inductor",)], [("aot_eager",)])
def test_it_compiles_whole_and_follows_a_write(layer, x, backend, fresh_compiler):
    model = Reader(layer)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for _ in range(2):
        found, expected = compiled(x.requires_grad_()), model(x)
        assert_same_bits(found[0], expected[0])
        assert_same_bits(found[1], expected[0])
        assert distance(found[2], expected[2]) < 0.02
        assert_same_bits(*(torch.autograd.grad(each[0].sum(), x)[0] for each in (found, expected)))
        layer.weight.mul_(2)
    model.half()


def test_the_op_gets_plain_fp8_tensors(layer, x):
    with Products() as products:
        Reader(layer)(x)
    assert [(type(each), each.dtype) for each in products.weights] == [(torch.Tensor, FP8)] * 2


@pytest.mark.parametrize(("kind", "sizes"), MODELS[1:])
@torch.no_grad()
def test_a_model_compiles_whole(kind, sizes, fresh_compiler):
    model = frozen(kind, **sizes)
    assert distance(torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS).logits, logits(model)) < 0.02


def test_it_exports(layer, x):
    assert_same_bits(torch.export.export(nn.Sequential(layer), (x,)).module()(x), layer(x))


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_follows_writes_and_reloads():
    layer, other, x = new_layer("cuda"), new_layer("cuda"), oracle.tokens(5, K, "cuda")
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x)
    for change in (lambda: layer.weight.mul_(3), lambda: layer.load_state_dict(other.state_dict())):
        change()
        graph.replay()
        assert_same_bits(out, layer(x))


@torch.no_grad()
def test_compiled_code_checks_its_layers_with_little_python(fresh_compiler):
    """Its guards run at every step of decoding, while the GPU waits."""
    layers, x = nn.Sequential(*(FusedFP8Linear(K, K).bfloat16().freeze() for _ in range(3))), oracle.tokens(5, K, "cpu")
    run = torch.compile(lambda x: layers(x), fullgraph=True, backend=lambda graph, inputs: lambda *_: [x])
    run(x)
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(run.__wrapped__.__code__)
    in_python = [line for line in str(entry.guard_manager).splitlines() if "LAMBDA_GUARD" in line]
    assert in_python and not any("__mro__" in line for line in in_python)  # that would copy a class's dict
    with mock.patch.object(Recipe, "__eq__", side_effect=KeyError), torch.compiler.set_stance("fail_on_recompile"):
        run(x)


@pytest.mark.gpu
@torch.no_grad()
def test_it_runs_in_the_compiler_s_graphs(fresh_compiler):
    layer, x = new_layer("cuda"), oracle.tokens(5, K, "cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same_bits(compiled(x).clone(), layer(x))
        layer.weight.mul_(2)


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize(
    "new", [lambda: FusedFP8Linear(K, N), lambda: FusedFP8MLP(K, 200), lambda: FusedFP8Experts(3, K, 72)]
)
def test_unfreezing_gives_floats_that_freeze_to_the_same_bits(new, transparent):
    module = new().bfloat16()
    floats, stored = copy.deepcopy(module.state_dict()), module.freeze(transparent).state_dict()
    assert module.unfreeze().unfreeze() is module and not module.frozen
    assert module.state_dict().keys() == floats.keys()
    for name, each in module.named_parameters():
        assert type(each) is nn.Parameter and each.dtype == BF16 and each.requires_grad
        assert distance(each.detach(), floats[name]) < 0.04
    assert_same_state(module.freeze().state_dict(), stored)
    assert {each.dtype for each in module.half().unfreeze().parameters()} == {torch.float16}


@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_an_unfrozen_model_saves_as_a_float_one(tmp_path, kind, sizes):
    model = frozen(kind, **sizes)
    for module in model.modules():
        if hasattr(module, "unfreeze"):
            module.unfreeze()
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    assert not hasattr(again.config, "quantization_config")
    assert_same_state(again.state_dict(), model.state_dict())


def test_a_raw_layer_can_become_transparent(device, x):
    layer = new_layer(device, transparent=False)
    expected, address = layer(x), layer.weight.data_ptr()
    assert layer.freeze(transparent=True).freeze().weight.dtype == BF16
    assert layer.state_dict()["weight"].data_ptr() == address
    assert_same_bits(FusedFP8Linear.from_linear(layer)(x), expected)
