"""A frozen weight whose width is not a multiple of 16 is padded once, and keeps its shape."""

import copy
import ctypes
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import fake_driver
import pytest
import safetensors.torch
import tiny_models
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import set_module_tensor_to_device
from oracle import assert_same_bits, pickled
from tiny_models import RAGGED, logits

from fusedfp8 import FusedFP8Experts, FusedFP8Linear, FusedFP8MLP, Recipe, linear, load_pretrained, quantize_weight
from fusedfp8._formats.blocks import FP8, has_padded_rows
from fusedfp8._formats.recipe import key_of
from fusedfp8._formats.stored_values import stored_values
from fusedfp8._launch.addressing import addressable, row_stride

N, K, STRIDE = 256, 200, 208
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
both_forms = pytest.mark.parametrize("transparent", [False, True])


@pytest.fixture
def on_kernels(device):
    """On the CPU, launches are checked and compute nothing."""
    if device == "cuda":
        yield device
    else:
        with fake_driver.installed():
            yield device


def stored(layer):
    return layer.weight.fp8_data if layer._transparent else layer.weight.detach()


def has_bytes(values, expected):
    return torch.equal(values.view(torch.uint8).cpu(), expected.view(torch.uint8).cpu())


def random_values(device):
    return torch.randn(N, K).to(FP8).to(device)


def copies_made(run):
    """The heights of the matrices that are copied. The torch op would hide them from a dispatch mode."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        run()
    shapes = [each.input_shapes[0] for each in profile.events() if each.name == "aten::copy_"]
    return [shape[-2] for shape in shapes if len(shape) > 1]


def loaded(layer, **options):
    other = FusedFP8Linear(K, N, device=layer.bias.device).freeze(layer._transparent)
    other.load_state_dict({key: each.clone() for key, each in layer.state_dict().items()}, **options)
    return other


def assigned(layer):
    layer.weight.data = torch.randn_like(layer.weight) if layer._transparent else layer.weight.data
    return layer


ROUTES = {
    "freeze": lambda layer: layer,
    "deepcopy": copy.deepcopy,
    "pickle": pickled,
    "move": lambda layer: layer._apply(lambda each: each.clone(memory_format=torch.contiguous_format)),
    "load": loaded,
    "assign": lambda layer: loaded(layer, assign=True),
    "data": assigned,
}


@both_forms
@pytest.mark.parametrize("route", ROUTES)
@torch.no_grad()
def test_a_layer_s_weight_is_not_copied(on_kernels, route, transparent):
    layer = ROUTES[route](FusedFP8Linear(K, N, device=on_kernels).freeze(transparent))
    x = torch.randn(16, K, device=on_kernels)
    assert layer.weight.shape == (N, K) and N not in copies_made(lambda: layer(x))


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("token", "channel")])
def test_a_quantized_weight_is_not_copied(on_kernels, recipe):
    weight, x = quantize_weight(torch.randn(N, K, device=on_kernels), recipe), torch.randn(16, K, device=on_kernels)
    assert weight.shape == (N, K) and N not in copies_made(lambda: linear(x, weight))
    weight.data = weight.data.contiguous()
    assert N in copies_made(lambda: linear(x, weight))


@pytest.mark.gpu
def test_a_quantized_weight_is_padded_when_it_moves_to_the_gpu():
    weight = quantize_weight(torch.randn(N, K))
    moved = weight.to("cuda")
    assert weight.data.is_contiguous() and moved.data.stride() == (STRIDE, 1)
    assert moved.to("cpu").data.is_contiguous() and has_bytes(moved.data, weight.data)


@torch.no_grad()
def test_no_weight_of_an_mlp_or_of_experts_is_copied(on_kernels):
    x, ids = torch.randn(16, K, device=on_kernels), torch.zeros(16, 1, dtype=torch.int32, device=on_kernels)
    mlp, experts = FusedFP8MLP(K, 72, device=on_kernels).freeze(), FusedFP8Experts(3, K, 72, device=on_kernels).freeze()
    copies = copies_made(lambda: (mlp(x), experts(x, ids, ids.float())))
    assert not any(each.shape[-2] in copies for each in (mlp.gate_up, mlp.down, *experts.parameters()))


@pytest.mark.gpu
def test_the_fake_has_the_kernel_s_strides():
    arguments = torch.randn(N, K, device="cuda"), key_of(Recipe())
    torch.library.opcheck(torch.ops.fusedfp8.quantize_weight.default, arguments, test_utils="test_faketensor")


@pytest.mark.gpu
@both_forms
@torch.no_grad()
def test_padding_changes_no_bit(transparent):
    layer, x = FusedFP8Linear(K, N, False, "cuda").freeze(transparent), torch.randn(16, K, device="cuda")
    with mock.patch("torch.distributed.is_initialized", lambda: True):
        unpadded = FusedFP8Linear(K, N, False, "cuda").freeze(transparent)
    unpadded.load_state_dict(layer.state_dict())
    assert stored(unpadded).is_contiguous() and not stored(layer).is_contiguous()
    assert_same_bits(layer(x), unpadded(x))


@pytest.fixture(params=[False, True], ids=["raw", "transparent"])
def layer(request, on_kernels):
    """With known values, since the fake driver's cast leaves its memory as it was."""
    layer = FusedFP8Linear(K, N, device=on_kernels).freeze(request.param)
    stored(layer).copy_(random_values(on_kernels))
    layer.weight_scale_inv.fill_(1)
    assert stored(layer).stride() == (STRIDE, 1)
    return layer


def test_the_state_dict_has_the_padded_weight_itself(layer):
    entry = layer.state_dict()["weight"]
    assert entry.data_ptr() == stored(layer).data_ptr() and entry.stride() == (STRIDE, 1)


def test_no_module_is_padded_within_a_process_group(layer):
    with mock.patch("torch.distributed.is_initialized", lambda: True):
        other = FusedFP8Linear(K, N, device=layer.bias.device).freeze(layer._transparent)
        assert stored(other).is_contiguous()
        for state in layer.state_dict(), {"weight": torch.randn(N, K, device=layer.bias.device)}:
            other.load_state_dict(state, strict=False, assign=True)
            assert stored(other).is_contiguous()
    assert stored(layer).stride() == (STRIDE, 1)


def test_a_read_sees_the_layer_s_current_values_and_writes_nothing(layer):
    entry, new = layer.state_dict()["weight"], random_values(layer.bias.device)
    rows = entry[3:5]
    stored(layer).copy_(new)
    version = stored(layer)._version
    assert has_bytes(rows, new[3:5]) and has_bytes(entry, new) and stored(layer)._version == version


def write_in_slices(entry, new):
    entry[:3] = new[:3]
    entry[3:, :7].copy_(new[3:, :7])
    entry.T[7:, 3:] = new.T[7:, 3:]


def write_through_earlier_views(entry, new):
    for view, part in zip(entry.view(torch.uint8).chunk(3), new.view(torch.uint8).chunk(3)):
        view.zero_().add_(part)


WRITES = {
    "copy_": lambda entry, new: entry.copy_(new),
    "data": lambda entry, new: entry.data.copy_(new),
    "detach": lambda entry, new: entry.detach().copy_(new),
    "slices": write_in_slices,
    "views": write_through_earlier_views,
    "out": lambda entry, new: torch.add(new.view(torch.uint8), 0, out=entry.view(torch.uint8)),
    "foreach": lambda entry, new: torch._foreach_copy_([entry], [new]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("taken_in_inference", [False, True])
@pytest.mark.parametrize("written_in_inference", [False, True])
def test_a_write_reaches_the_layer_in_place(layer, write, taken_in_inference, written_in_inference):
    address, new = stored(layer).data_ptr(), random_values(layer.bias.device)
    with torch.inference_mode(taken_in_inference):
        entry = layer.state_dict()["weight"]
    with torch.inference_mode(written_in_inference):
        WRITES[write](entry, new)
    assert stored(layer).data_ptr() == address and has_bytes(stored(layer), new)


def test_a_write_reaches_a_weight_that_is_an_inference_tensor(layer):
    with torch.inference_mode():
        other, new = loaded(layer, assign=True), random_values(layer.bias.device)
        other.state_dict()["weight"].copy_(new)
        assert has_bytes(torch.nn.Parameter(other.state_dict()["weight"], requires_grad=False), new)
    assert has_bytes(stored(other), new) and has_bytes(other.state_dict()["weight"], new)


def test_a_write_to_a_slice_keeps_what_was_loaded_since(layer):
    entry, new = layer.state_dict()["weight"], random_values(layer.bias.device)
    layer.load_state_dict({"weight": new, "weight_scale_inv": layer.weight_scale_inv.clone()}, strict=False)
    for each in entry, new:
        each.view(torch.uint8)[:3] = 0
    assert has_bytes(stored(layer), new)


@both_forms
@torch.no_grad()
def test_a_write_reaches_the_memory_that_the_launch_reads(transparent):
    with fake_driver.installed() as fake:
        layer, new = FusedFP8Linear(K, N).freeze(transparent), random_values("cpu")
        layer(torch.randn(16, K))
        address, length = fake.launches[-1].arguments.weights[0].map[:2]
        assert address == stored(layer).data_ptr() and length == (N - 1) * STRIDE + K
        layer.state_dict()["weight"].copy_(new)
        read = torch.frombuffer(bytearray(ctypes.string_at(address, length)), dtype=torch.uint8)
        assert has_bytes(read.as_strided((N, K), (STRIDE, 1)), new)


@pytest.mark.gpu
@both_forms
@torch.no_grad()
def test_a_graph_and_a_compiled_layer_see_a_write(transparent, fresh_compiler):
    layer, x = FusedFP8Linear(K, N, False, "cuda").freeze(transparent), torch.randn(16, K, device="cuda")
    compiled, graph = torch.compile(layer, backend="aot_eager", fullgraph=True), torch.cuda.CUDAGraph()
    assert compiled(x)[:, :3].any() and layer(x)[:, :3].any()
    with torch.cuda.graph(graph):
        replayed = layer(x)
    layer.state_dict()["weight"].view(torch.uint8)[:3] = 0
    graph.replay()
    for out in replayed, compiled(x), layer(x):
        assert not out[:, :3].any() and out[:, 3].any()


def test_a_distributed_checkpoint_loads_in_place(layer, tmp_path):
    expected = stored(layer).clone()
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    stored(layer).view(torch.uint8).zero_()
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert has_bytes(stored(layer), expected)


def saved_by_torch(state):
    torch.save(state, file := io.BytesIO())
    assert b"fusedfp8" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def saved_by_pickle(state):
    """torch's own FP8 tensors do not survive a plain pickle, so it gets their bytes."""
    data = pickle.dumps(state["weight"].view(torch.uint8))
    assert b"fusedfp8" not in data
    return {"weight": pickle.loads(data).view(FP8)}


SAVES = {
    "torch": saved_by_torch,
    "pickle": saved_by_pickle,
    "safetensors": lambda state: safetensors.torch.load(
        safetensors.torch.save({"weight": state["weight"].contiguous()})
    ),
}


@pytest.mark.parametrize("save", SAVES)
def test_the_state_dict_is_saved_with_current_values_as_a_plain_tensor(layer, save):
    state, new = layer.state_dict(), random_values(layer.bias.device)
    stored(layer).copy_(new)
    saved = SAVES[save](state)["weight"]
    state["weight"].view(torch.uint8).zero_()
    assert type(saved) is torch.Tensor and not vars(saved) and has_bytes(saved, new)


def test_another_process_would_get_the_weight_itself():
    weight = random_values("cpu")
    sent = ForkingPickler.loads(ForkingPickler.dumps(stored_values(weight)))
    sent.view(torch.uint8).zero_()
    assert type(sent) is torch.Tensor and not weight.view(torch.uint8).any()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("inference", [False, True])
def test_the_state_dict_loads_and_leaves_no_copy_in_a_module(layer, assign, inference):
    other = FusedFP8Linear(K, N, device=layer.bias.device).freeze(layer._transparent)
    state, new = layer.state_dict(), random_values(layer.bias.device)
    stored(layer).copy_(new)
    for module in other, layer:
        with torch.inference_mode(inference):
            module.load_state_dict(state, assign=assign)
        assert type(stored(module)) is torch.Tensor
        assert stored(module).stride() == (STRIDE, 1) and has_bytes(stored(module), new)
    assert (stored(other).data_ptr() == stored(layer).data_ptr()) == assign


def test_a_parameter_made_of_the_entry_is_the_padded_weight(layer):
    entry, address, kind = layer.state_dict()["weight"], stored(layer).data_ptr(), type(layer.weight)
    set_module_tensor_to_device(layer, "weight", entry.device, entry)  # which writes to `_parameters` itself
    assert type(layer.weight) is kind and type(stored(layer)) is torch.Tensor and has_bytes(stored(layer), entry)
    layer.weight = kind(entry, requires_grad=False)
    assert type(layer.weight) is kind and type(stored(layer)) is torch.Tensor and stored(layer).data_ptr() == address
    parameter = torch.nn.Parameter(entry, requires_grad=False)
    assert type(parameter) is torch.nn.Parameter and parameter.data_ptr() == address


@pytest.mark.parametrize("build", [tiny_models.raw, tiny_models.frozen])
@pytest.mark.parametrize(("kind", "sizes"), [("llama", RAGGED), ("gpt2", {"n_inner": K})])
def test_a_padded_model_is_saved(tmp_path, kind, sizes, build):
    model = build(kind, **sizes)
    expected = logits(model)
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        model = copy.deepcopy(model)  # which pads its rows, as on a GPU
    assert any(
        each.dtype == FP8 and has_padded_rows(each.mT if kind == "gpt2" else each)
        for each in model.state_dict().values()
    )
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("width", [24, 20, 18, 17])
@pytest.mark.parametrize("start", [0, 1, 2, 8])
def test_the_copy_in_wide_words_keeps_every_byte(device, width, start):
    whole = torch.randint(256, (3, 5, start + width), dtype=torch.uint8, device=device)
    for view in whole[..., start:], whole[0, :, start:], whole[:, ::2, :width], whole[0].T:
        rows = addressable(view.view(torch.float8_e4m3fn))
        assert row_stride(rows) and torch.equal(rows.view(torch.uint8), view)
