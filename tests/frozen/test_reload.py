"""New weights in any order and grouping, as RL trainers and sharded checkpoints send them."""

import copy
import itertools
import random
import sys

import pytest
import torch
from publishing import apart
from safetensors.torch import load_file
from tiny_models import HALF_BLOCKS, RAGGED, assert_same_bits, build, frozen, logits, on_devices, raw
from transformers.trainer_utils import load_sharded_checkpoint

from fusedfp8 import FusedFP8Linear, FusedFP8MLP, Recipe, convert, save_pretrained

NEWER = {"initializer_range": 0.05}
FORMS = pytest.mark.parametrize("new", [raw, frozen])


def addresses(model):
    return [each.data_ptr() for each in (*model.parameters(), *model.buffers())]


def send(model, tensors, bucket):
    items = list(tensors.items())
    random.Random(bucket).shuffle(items)
    for start in range(0, len(items), bucket):
        sent = {key: each.clone() for key, each in items[start : start + bucket]}
        assert not model.load_state_dict(sent, strict=False).unexpected_keys
        for each in sent.values():  # a sender reuses its buffers
            each.zero_()


@FORMS
@pytest.mark.parametrize("bucket", [1, 7])
@pytest.mark.parametrize("source", [build, frozen])
@on_devices(("kind", "sizes"), [("gpt2", {}), ("qwen3_moe", RAGGED)], [("qwen3_moe", RAGGED)])
def test_any_order_gives_the_new_model_in_place(new, kind, sizes, source, bucket, device):
    model, expected = new(kind, **sizes).to(device), frozen(kind, **sizes, **NEWER).to(device)
    places = addresses(model)
    send(model, source(kind, **sizes, **NEWER).state_dict(), bucket)
    assert_same_bits(model.state_dict(), expected.state_dict())
    assert addresses(model) == places
    assert torch.equal(logits(model), logits(expected))


@FORMS
@pytest.mark.parametrize("sizes", [{}, RAGGED])
def test_experts_come_one_matrix_at_a_time(tmp_path, new, sizes, device):
    expected = frozen("qwen3_moe", **sizes, **NEWER)
    save_pretrained(expected, tmp_path, portable=False)
    for tensors in (
        load_file(tmp_path / "model.safetensors"),
        apart(build("qwen3_moe", **sizes, **NEWER).state_dict()),
    ):
        send(model := new("qwen3_moe", **sizes).to(device), tensors, 3)
        assert_same_bits(model.state_dict(), expected.state_dict())


@FORMS
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("qwen3_moe", {}),
        ("qwen3_moe", HALF_BLOCKS),
        ("qwen3_moe", RAGGED),
        ("gpt2", {}),
    ],
)
def test_a_sharded_checkpoint_reloads(tmp_path, new, kind, sizes):
    (expected := frozen(kind, **sizes, **NEWER)).save_pretrained(tmp_path, max_shard_size=256 * 384)
    load_sharded_checkpoint(model := new(kind, **sizes), tmp_path, strict=kind == "llama")
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_checkpoint_with_a_scale_for_each_channel_reloads(tmp_path, kind):
    model, expected = build(kind), build(kind, **NEWER)
    for each in model, expected:
        convert(each, freeze=True, min_features=0, recipe=Recipe("token", "channel"))
    expected.save_pretrained(tmp_path)
    send(model, load_file(tmp_path / "model.safetensors"), 1)
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(["weight", "weight_scale_inv"])))
def test_half_a_weight_changes_nothing_and_stops_the_layer(transparent, first, second, device):
    layer, newer = (FusedFP8Linear(256, 200, False, device).freeze(transparent) for _ in range(2))
    x, before, state = torch.randn(3, 256, device=device), copy.deepcopy(layer.state_dict()), newer.state_dict()
    with pytest.raises(RuntimeError, match=f'Missing key.*: "{second}"\\.'):
        layer.load_state_dict({first: state[first]})
    assert_same_bits(layer.state_dict(), before)
    with pytest.raises(RuntimeError, match=f"load {second} before"):
        layer(x)
    layer.load_state_dict({second: state[second]}, strict=False)
    assert torch.equal(layer(x), newer(x))

    layer.load_state_dict({first: before[first]}, strict=False)
    layer.load_state_dict({"weight": torch.zeros(200, 256)})  # a whole weight replaces what was waiting
    assert not layer(x).any()


def test_a_half_reloaded_model_is_not_saved(tmp_path):
    model, key = frozen("llama"), "model.layers.0.mlp.up_proj.weight"
    model.load_state_dict({key: model.state_dict()[key]}, strict=False)
    with pytest.raises(ValueError, match="half reloaded"):
        model.save_pretrained(tmp_path)


def test_transparent_parameters_load_into_any_layer():
    source, x = FusedFP8Linear(256, 200).freeze(transparent=True), torch.randn(3, 256)
    for layer in (FusedFP8Linear(256, 200).freeze(False), FusedFP8Linear(256, 200).freeze(), FusedFP8Linear(256, 200)):
        layer.load_state_dict(dict(source.named_parameters()))
        torch.testing.assert_close(layer(x), source(x))


@pytest.mark.parametrize("new", [build, raw, frozen])
def test_a_transparent_model_s_parameters_and_buffers_come_apart(new):
    model = new("qwen3_moe")
    for scale in (0.05, 0.03, 0.03):
        source = frozen("qwen3_moe", initializer_range=scale)
        (expected := new("qwen3_moe")).load_state_dict(dict(source.named_parameters()), strict=False)
        for tensors in (source.named_parameters(), source.named_buffers()):
            model.load_state_dict(dict(tensors), strict=False)
            assert torch.equal(logits(model), logits(expected))


def test_other_scales_after_a_transparent_parameter_wait_for_their_values():
    layer, first, second = (FusedFP8Linear(256, 200, False).freeze(transparent=True) for _ in range(3))
    x, state = torch.randn(3, 256), second.state_dict()
    state["weight_scale_inv"] *= 2
    for order in itertools.permutations(state):
        layer.load_state_dict(dict(first.named_parameters()))
        layer.load_state_dict({order[0]: state[order[0]]}, strict=False)
        with pytest.raises(RuntimeError, match=f"load {order[1]} before"):
            layer(x)
        layer.load_state_dict({order[1]: state[order[1]]}, strict=False)
        assert torch.equal(layer(x), second(x))


def interrupt(run, lines):
    """Runs it until this many of the modules' lines have run. Gives whether it finished."""
    counter = itertools.count()

    def trace(frame, event, argument):
        if "_modules" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(counter) == lines:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    with torch.inference_mode(False), torch.enable_grad():
        sys.settrace(trace)
        try:
            run()
        except KeyboardInterrupt:
            return False
        finally:
            sys.settrace(previous)
    return True


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize("step", ["freeze", "unfreeze", "load", "cast", "save"])
def test_an_interrupt_at_any_line_gives_no_wrong_number(step, transparent):
    old, newer = (FusedFP8MLP(16, 16, dtype=torch.bfloat16) for _ in range(2))
    newer.down.data *= 5
    x, state = torch.randn(3, 16).bfloat16(), newer.freeze().state_dict()
    right = old(x), newer(x)
    steps = {
        "freeze": lambda module: module.freeze(transparent),
        "unfreeze": lambda module: module.unfreeze(),
        "load": lambda module: module.load_state_dict(state),
        "cast": lambda module: module.bfloat16(),
        "save": lambda module: module.state_dict(),
    }
    for lines in itertools.count():
        module = copy.deepcopy(old) if step == "freeze" else copy.deepcopy(old).freeze(transparent)
        if interrupt(lambda module=module: steps[step](module), lines):
            break
        if not module._unpaired:
            assert any(torch.equal(module(x), each) for each in right), lines
        assert torch.equal((steps[step](module), module(x))[1], right[step == "load"]), lines
        assert (module.down.dtype == torch.bfloat16) == (transparent or step == "unfreeze"), lines
    assert lines > 10 and torch._C._is_torch_function_enabled()


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_reload_counts_at_once_and_compiles_nothing(freeze, fresh_compiler):
    layer, newer, x = FusedFP8Linear(128, 128), FusedFP8Linear(128, 128), torch.randn(3, 128)
    compiled = torch.compile(layer.freeze() if freeze else layer, backend="aot_eager", fullgraph=True)
    compiled(x)
    layer.load_state_dict(newer.state_dict())
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.equal(compiled(x), newer(x))
