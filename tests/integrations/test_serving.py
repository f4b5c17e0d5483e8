"""What the plug-ins for serving engines share. tests/engines runs the engines themselves."""

import itertools
import sys
from types import SimpleNamespace

import fake_driver
import publishing
import pytest
import tiny_models
import torch
from processes import run_python
from torch import nn

import fusedfp8
import fusedfp8_plugins
from fusedfp8 import Recipe
from fusedfp8._cli.main import main
from fusedfp8._functional.dense import linear_in_model
from fusedfp8._integrations.serving import loading, startup, storage
from fusedfp8._integrations.serving.dense import Dense
from fusedfp8._integrations.serving.experts import GATES, Experts
from fusedfp8._integrations.serving.kernels import compile_dense_ahead, compile_experts_ahead
from fusedfp8._integrations.serving.shards import Shard, Span
from fusedfp8._integrations.serving.storage import FLOATS, Storage, Unsupported
from fusedfp8._jit import cache
from fusedfp8._launch import planner
from fusedfp8._precompile.recording import Recorder

BLOCKS, CHANNELS = Storage(Recipe(), "_scale_inv"), Storage(Recipe("token", "channel"), "_scale")
STORAGES = pytest.mark.parametrize("stored", [FLOATS, BLOCKS, CHANNELS], ids=["floats", "blocks", "channels"])


def uneven(*shape):
    """Neighbouring blocks get very different scales."""
    ramps = [1.02 ** torch.arange(size) for size in shape[-2:]]
    return (torch.randn(shape) * ramps[0][:, None] * ramps[1] / ramps[0][-1] / ramps[1][-1]).bfloat16()


def dense_layer(rows, columns, stored, device="cpu"):
    dense, layer = Dense("layer", stored, Shard.of(rows, columns, stored.recipe), torch.bfloat16), nn.Module()
    with torch.device(device):
        dense.create_weights(layer)
    return dense, layer


def load(layer, stored, weight, shard_id=None):
    if stored.in_floats:
        return layer.weight.weight_loader(layer.weight, weight, shard_id)
    cast = fusedfp8.quantize_weight(weight, stored.recipe)
    for parameter, tensor in zip(layer.parameters(), (cast.data, cast.scale)):
        parameter.weight_loader(parameter, tensor, shard_id)


def whole(size):
    return Span(0, size, size)


@STORAGES
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_that_split_rows_give_the_whole_layer_s_output(device, stored, ranks):
    weights, x = [uneven(rows, 144) for rows in (576, 192, 256)], torch.randn(5, 144).bfloat16().to(device)
    casts = [fusedfp8.quantize_weight(each.to(device), stored.recipe) for each in weights]
    for rank in range(ranks):
        rows = [Span.of_rank(len(each), len(each) // ranks, rank) for each in weights]
        dense, layer = dense_layer(rows, whole(144), stored, device)
        for shard_id, weight in zip("qkv", weights):
            load(layer, stored, weight, shard_id)
        dense.check_loaded(layer)
        kept = torch.cat([each.dequantize().chunk(ranks)[rank] for each in casts])
        assert torch.equal(dense.dequantize(layer), kept.bfloat16())
        bias = torch.randn(len(kept)).to(x) / 16
        expected = torch.cat([fusedfp8.linear(x, each).chunk(ranks, 1)[rank] for each in casts], 1) + bias
        assert tiny_models.distance(dense.apply(layer, x, bias), expected) < 0.005


@STORAGES
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_that_split_columns_sum_to_the_whole_layer_s_output(device, stored, ranks):
    weight, x, total = uneven(200, 576), torch.randn(5, 576).bfloat16().to(device), 0
    meant = fusedfp8.quantize_weight(weight.to(device), stored.recipe).dequantize()
    for rank in range(ranks):
        dense, layer = dense_layer([whole(200)], Span.of_rank(576, 576 // ranks, rank), stored, device)
        layer.weight.view(torch.uint8).fill_(0xFF)  # NaN, as memory may be after an engine's sleep
        load(layer, stored, weight)
        assert torch.equal(dense.dequantize(layer), meant.chunk(ranks, 1)[rank].bfloat16())
        total += dense.apply(layer, x.chunk(ranks, 1)[rank], None).float()
    assert tiny_models.distance(total, x.float() @ meant.T) < 0.04


@STORAGES
def test_projections_that_are_stored_as_one_matrix_load_as_those_stored_apart(stored):
    weights, layers = [uneven(rows, 128) for rows in (384, 128, 192)], []
    for ids in ([0, 1, 2], [(0, 1), 2], [None]):
        dense, layer = dense_layer([Span.of_rank(len(each), len(each) // 2, 1) for each in weights], whole(128), stored)
        for each in ids:
            chosen = range(3) if each is None else [each] if isinstance(each, int) else each
            load(layer, stored, torch.cat([weights[index] for index in chosen]), each)
        layers.append(dense.dequantize(layer))
    assert torch.equal(layers[0], layers[1]) and torch.equal(layers[0], layers[2])


def load_stored(layer, name, tensors, *shard):
    for key, tensor in tensors.items():
        parameter = layer.get_parameter(key.replace("layer.", name))
        parameter.weight_loader(parameter, tensor, *shard)


@pytest.mark.parametrize("name", ["static", "static-inv", "mxfp8"])
@pytest.mark.parametrize("order", [list, reversed], ids=["values first", "scales first"])
def test_each_stacked_matrix_keeps_its_own_scales_on_each_rank(name, order):
    form = publishing.FORMATS[name]
    stored = storage.fp8_storage(form.config)
    parts = [publishing.stored_as(form, "layer.weight", torch.randn(rows, 192) * rows) for rows in (576, 192, 64)]
    for rank in range(2):
        rows = [Span.of_rank(len(meant), len(meant) // 2, rank) for _, meant in parts]
        dense, layer = dense_layer(rows, Span.of_rank(192, 96, rank), stored)
        for shard_id, (tensors, _) in zip("qkv", parts):
            load_stored(layer, "", dict(order(tensors.items())), shard_id)
        dense.check_loaded(layer)
        expected = torch.cat([meant.chunk(2)[rank].chunk(2, 1)[rank] for _, meant in parts]).bfloat16()
        torch.testing.assert_close(dense.dequantize(layer), expected, rtol=0, atol=2**-7 if name == "mxfp8" else 0)


@pytest.mark.parametrize("name", ["static", "static-inv", "mxfp8"])
def test_each_expert_s_matrix_keeps_its_own_scales(name):
    form = publishing.FORMATS[name]
    experts, layer = expert_layer(stored := storage.fp8_storage(form.config), (2, 128, 200), ranks=2, rank=1)
    meant = {}
    for size, (expert, shard_id) in enumerate(itertools.product(range(2), ("w1", "w3", "w2")), 1):
        weight = (1 + torch.rand((128, 200) if shard_id == "w2" else (200, 128))) * size
        tensors, meant[expert, shard_id] = publishing.stored_as(form, "layer.weight", weight)
        load_stored(layer, "w2_" if shard_id == "w2" else "w13_", tensors, "weight", shard_id, expert)
    experts.check_loaded(layer)
    gate_up, down = (loading.weight_of(layer, each, stored).dequantize() for each in ("w13_weight", "w2_weight"))
    for expert in range(2):
        found = gate_up[expert, :72], gate_up[expert, 128:200], down[expert, :, :72].T
        expected = meant[expert, "w1"][128:], meant[expert, "w3"][128:], meant[expert, "w2"][:, 128:].T
        assert all(map(torch.equal, found, expected))


def test_mxfp8_values_without_their_scales_are_refused():
    dense, layer = dense_layer([whole(128)], whole(128), storage.fp8_storage(publishing.MXFP8))
    tensors, _ = publishing.stored_as(publishing.FORMATS["mxfp8"], "layer.weight", torch.randn(128, 128))
    load_stored(layer, "", tensors)
    load_stored(layer, "", {"layer.weight": tensors["layer.weight"]})
    with pytest.raises(ValueError, match="layer got FP8 values alone"):
        dense.check_loaded(layer)


def test_what_cannot_be_loaded_faithfully_is_refused():
    dense, layer = dense_layer([whole(192), whole(192)], whole(128), BLOCKS)
    with pytest.raises(ValueError, match="a block spans two of its projections"):
        load(layer, BLOCKS, uneven(384, 128))
    with pytest.raises(ValueError, match=r"weight must be \[192, 128\] in the checkpoint, not \[96, 128\]"):
        load(layer, BLOCKS, uneven(96, 128), 0)
    with pytest.raises(ValueError, match=r"stored in torch\.bfloat16, but the quantization_config does not list it"):
        load(layer, FLOATS, uneven(192, 128), 0)
    load(layer, BLOCKS, uneven(192, 128), 0)
    with pytest.raises(ValueError, match="has scales that were not loaded"):
        dense.check_loaded(layer)
    with pytest.raises(ValueError, match="the checkpoint has no quantization_config"):
        load(dense_layer([whole(128)], whole(128), FLOATS)[1], FLOATS, torch.zeros(128, 128).to(torch.float8_e4m3fn))


def expert_layer(stored, sizes, ranks=1, rank=0, device="cpu"):
    def engine_loader(param, tensor, weight_name, shard_id, expert_id):
        if shard_id != "w2":
            param.data[expert_id].chunk(2)[shard_id == "w3"].copy_(tensor.chunk(ranks)[rank])
        else:
            param.data[expert_id].copy_(tensor if tensor.shape[1] == 1 else tensor.chunk(ranks, 1)[rank])

    experts, layer = Experts("experts", stored, GATES["silu"], sizes, ranks, torch.bfloat16), nn.Module()
    with torch.device(device):
        experts.create_weights(layer, engine_loader, lambda *_: True)
    return experts, layer


def load_experts(layer, gate, up, down):
    for shard_id, stack in (("w1", gate), ("w3", up), ("w2", down)):
        parameter = layer.w2_weight if shard_id == "w2" else layer.w13_weight
        for index, matrix in enumerate(stack):
            parameter.weight_loader(parameter, matrix, "weight", shard_id, index)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_get_whole_blocks_of_each_expert(device, ranks):
    """With four, the last has only zeros."""
    gate, up, down = torch.randn(3, 320, 128) / 8, torch.randn(3, 320, 128) / 8, uneven(3, 128, 320)
    x, ids, weights = torch.randn(6, 128).bfloat16(), torch.randint(-1, 3, (6, 2)), torch.rand(6, 2)
    x, ids, weights, total = x.to(device), ids.to(device), weights.to(device), 0
    for rank in range(ranks):
        experts, layer = expert_layer(FLOATS, (3, 128, 320), ranks, rank, device)
        load_experts(layer, gate, up, down)
        experts.check_loaded(layer)
        total += experts.apply(layer, x, ids, weights).float()
    gate, up, down = (
        nn.functional.pad(each, pad) for each, pad in ((gate, (0, 0, 0, 64)), (up, (0, 0, 0, 64)), (down, (0, 64)))
    )
    expected = fusedfp8.moe(x, torch.cat([gate, up], 1).to(x), down.to(x), ids, weights)
    assert tiny_models.distance(total, expected) < 0.01


@pytest.mark.gpu
@STORAGES
@torch.no_grad()
def test_a_captured_graph_follows_a_reload(stored):
    dense, layer = dense_layer([whole(128)], whole(256), stored, "cuda")
    experts, stack = expert_layer(FLOATS, (3, 128, 384), device="cuda")
    x, ids, weights = torch.randn(6, 256).bfloat16().cuda(), torch.randint(3, (6, 2)).cuda(), torch.rand(6, 2).cuda()

    def reload():
        load(layer, stored, uneven(128, 256))
        load_experts(stack, uneven(3, 384, 128), uneven(3, 384, 128), uneven(3, 128, 384))

    def run():
        return experts.apply(stack, dense.apply(layer, x, None), ids, weights)

    reload()
    first, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    reload()
    graph.replay()
    assert torch.equal(captured, run()) and not torch.equal(captured, first)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"weight_block_size": [64, 64]}, "weight_block_size must be"),
        ({"weight_block_size": [128, 256]}, "its blocks are"),
    ],
)
def test_other_fp8_schemes_stay_with_the_engine(config, reason):
    with pytest.raises(Unsupported, match=reason):
        storage.fp8_storage({"quant_method": "fp8"} | config)


def test_other_cards_stay_with_the_engine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with pytest.raises(Unsupported, match="need a Hopper GPU"):
        storage.check_device("cuda")


@pytest.fixture
def started(monkeypatch, tmp_path, stub_compiler):
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(startup, "_queue", None)
    monkeypatch.setattr(planner, "before_first_call", [])
    startup.start("cuda")
    yield tmp_path
    startup._queue.pool.shutdown()


@pytest.mark.parametrize("queued", [True, False], ids=["built", "from a cached graph"])
def test_after_its_first_call_no_token_count_needs_another_kernel(started, queued):
    dense, layer = dense_layer([whole(512)], whole(2048), BLOCKS)
    experts, stack = expert_layer(BLOCKS, (8, 256, 128))

    def launched(*counts):
        for count in counts:
            dense.apply(layer, torch.empty(count, 2048, dtype=torch.bfloat16), None)
            x, ids = torch.empty(count, 256, dtype=torch.bfloat16), torch.zeros(count, 2, dtype=torch.int32)
            experts.apply(stack, x, ids, torch.empty(count, 2))
        return set(programs)

    compile_experts_ahead(experts)
    if queued:
        compile_dense_ahead(dense, False)
    with fake_driver.installed(), pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        programs, load_kernel = [], fake_driver.driver.load
        monkeypatch.setattr(fake_driver.driver, "load", lambda each, *_: programs.append(each) or load_kernel(each))
        at_start = launched(4096)
        cached = set(started.iterdir())
        later = launched(1, 7, 16, 64, 200, 1000) - at_start
    assert later and {cache.entry_path(program) for program in later} <= cached


def test_a_fused_call_that_met_no_pass_queues_its_cast_too(monkeypatch):
    """As in a graph from the engine's cache."""
    monkeypatch.setattr(startup, "_compile", lambda program: None)
    queue, (dense, layer) = startup.Queue(), dense_layer([whole(128)], whole(128), BLOCKS)
    x, norm = torch.ones(1, 128, dtype=torch.bfloat16), fusedfp8.prologues.rms_norm(torch.ones(128))
    with Recorder(training=False) as recorder:
        linear_in_model(x, dense.weight(layer), prologue=[norm])
    queue.wait_for(recorder.problems[0])
    assert recorder.casts and set(recorder.casts) <= queue.jobs.keys()


def test_a_kernel_that_strict_mode_lacks_stops_the_start(started, monkeypatch):
    monkeypatch.setenv("FUSEDFP8_STRICT", "1")
    dense, layer = dense_layer([whole(128)], whole(128), BLOCKS)
    with fake_driver.installed(), pytest.raises(fusedfp8.CompileError, match="FUSEDFP8_STRICT forbids"):
        dense.apply(layer, torch.empty(1, 128, dtype=torch.bfloat16), None)


def test_precompile_holds_the_kernels_of_each_rank(started, monkeypatch, tmp_path_factory):
    """tests/engines compares its list with what vLLM's ranks ask for."""
    tiny_models.build("qwen3_moe").save_pretrained(folder := tmp_path_factory.mktemp("checkpoint"))
    main(["precompile", str(folder), "--tensor-parallel-size", "2", "--expert-parallel"])
    monkeypatch.setenv("FUSEDFP8_STRICT", "1")
    for rank in range(2):
        compile_dense_ahead(dense_layer([whole(256)], Span.of_rank(384, 192, rank), FLOATS)[0], False)
    compile_experts_ahead(expert_layer(FLOATS, (2, 256, 128))[0])
    assert [job.exception() for job in startup._queue.jobs.values()] == [None] * len(startup._queue.jobs) != []
    with pytest.raises(SystemExit):
        main(["precompile", str(folder), "--tensor-parallel-size", "3"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("precompile 128x128 --tensor-parallel-size 2", "--tensor-parallel-size goes with models"),
        ("precompile model --tensor-parallel-size 2 --training", "--tensor-parallel-size goes with models"),
        ("precompile model --tensor-parallel-size 2 --dtype fp32", "--dtype cannot be fp32"),
        ("precompile model --expert-parallel", "needs --tensor-parallel-size"),
    ],
)
def test_precompile_refuses_options_that_engines_lack(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_the_entry_points_import_neither_torch_nor_the_package():
    program = "import sys, fusedfp8_plugins; print({'torch', 'cuda', 'fusedfp8'} & set(sys.modules))"
    assert run_python("-c", program) == "set()\n"


def test_a_vllm_that_has_moved_its_extension_point_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization", SimpleNamespace())
    fusedfp8_plugins.register_vllm()
    assert "--quantization fusedfp8 needs vllm 0.36" in caplog.text


@pytest.mark.parametrize(
    "name", ["multi_modal_projector.linear_1", "vision_embedding.1", "visual.blocks.3.mlp.fc2", "model.fc", ""]
)
def test_a_float_layer_outside_the_language_model_s_blocks_is_not_cast(name):
    """Models cast pixels and hidden states to the dtype of such a layer's weight."""
    layer = SimpleNamespace(input_size=256, output_size=256, params_dtype=torch.bfloat16)
    assert storage.float_storage(layer, "language_model.model.layers.3.mlp.down_proj") is storage.FLOATS
    with pytest.raises(storage.Unsupported, match="outside the language model's blocks"):
        storage.float_storage(layer, name)
