"""After `precompile`, no token count, SM limit or mode needs a compile."""

import itertools
from unittest import mock

import fake_driver
import pytest
import torch
from forcing import no_launchers
from oracle import FP8, fp4
from processes import run_python
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedfp8
from fusedfp8 import FusedFP8Linear, FusedFP8MLP, Recipe, epilogues, linear, precompile, prologues
from fusedfp8._functional import experts
from fusedfp8._jit import cache, driver
from fusedfp8._planning.card import MENU_CARD
from fusedfp8._planning.choice import MENU_SIZE, chooser
from fusedfp8._planning.problem import Problem
from fusedfp8._planning.source import (
    cast_columns_source,
    combine_source,
    gemm_source,
    quantize_source,
    sort_source,
    weight_copies_source,
)
from fusedfp8._torch_ops import dispatch

N, K = 512, 1024
BF16 = torch.bfloat16
TOKENS = [*range(1, 300, 7), *(2**power + step for power in range(17) for step in (0, 1))]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path))
    return tmp_path


def is_cached(source):
    return cache.read_entry(cache.entry_path(source)) is not None


def assert_needs_no_compile(run):
    """Every kernel that a GPU could pick for the calls in `run` is in the cache."""
    with (
        mock.patch.object(dispatch, "check_linear", wraps=dispatch.check_linear) as checked,
        no_launchers(),
    ):
        run()
    assert checked.called
    for problem in {Problem.of(call.args[0]) for call in checked.call_args_list}:
        cases = [(m, sms, flag) for m in TOKENS for sms in (1, 77, 132) for flag in (False, True)]
        configs = {chooser(problem.as_compiled, MENU_CARD.limited_to(sms), flag)(m)[0] for m, sms, flag in cases}
        assert [config.name for config in configs if not is_cached(gemm_source(problem, config))] == []


def test_a_shape_compiles_at_most_two_menus_and_only_once(folder, monkeypatch, capsys):
    monkeypatch.setenv("FUSEDFP8_STRICT", "1")  # which is about run time
    first = precompile([(N, K), (N, K)])
    assert "Compiling" in capsys.readouterr().err
    assert 1 < first.kernels == first.compiled == len(list(folder.glob("*.cubin"))) <= 2 * MENU_SIZE + 1
    assert precompile([(N, K)], progress=False) == (first.kernels, 0)
    assert capsys.readouterr() == ("", "")
    assert_needs_no_compile(lambda: linear(torch.ones(1, K, dtype=BF16), fusedfp8.quantize_weight(torch.ones(N, K))))
    assert is_cached(quantize_source(BF16, K, 128))


def test_a_damaged_entry_is_compiled_again(folder, stub_compiler):
    precompile([(N, K)])
    next(folder.glob("*.cubin")).write_bytes(b"")
    assert precompile([(N, K)]).compiled == 1


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_model_is_covered_as_it_is_and_left_unchanged(stub_compiler, dtype):
    frozen = FusedFP8MLP(K, 256).freeze(), FusedFP8Linear(K, N).freeze()
    model = nn.Sequential(*frozen, nn.ReLU(), FusedFP8MLP(N, 200), FusedFP8Linear(N, 77, bias=False)).to(dtype)
    x = torch.randn(2, K, dtype=dtype)
    before = model(x)
    precompile(model)
    assert_needs_no_compile(lambda: model(x))
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("autograd", [False, True])
def test_a_forward_pass_is_covered_with_or_without_autograd(stub_compiler, training, autograd):
    model = nn.Sequential(nn.LayerNorm(K), FusedFP8MLP(K, 256).freeze().requires_grad_(False), FusedFP8MLP(K, 128))
    precompile(model, training=training)
    with torch.set_grad_enabled(autograd):
        assert_needs_no_compile(lambda: model(torch.ones(1, K)))


def test_a_model_under_autocast_is_covered(stub_compiler):
    model = nn.Sequential(FusedFP8MLP(K, 256), FusedFP8Linear(K, N))
    precompile(model, out_dtype=BF16)
    with torch.autocast("cpu", BF16):
        assert_needs_no_compile(lambda: model(torch.ones(1, K)))


@pytest.mark.parametrize("autocast", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_training_step_is_covered(stub_compiler, autocast):
    layers = FusedFP8Linear(K, N), FusedFP8Linear(N, N).freeze(), FusedFP8Linear(N, K, bias=False)
    model = nn.Sequential(
        *(each for layer in layers for each in (layer, nn.RMSNorm(layer.out_features))), FusedFP8MLP(K, 256)
    )
    model[4].weight_grad_into = torch.zeros(K, N)
    precompile(model, out_dtype=BF16 if autocast else None, training=True)

    def step():
        x = torch.ones(1, K)
        with torch.autocast("cpu", BF16, enabled=autocast):
            for layer in model:
                x = layer(x.float())
        x.sum().backward()

    assert_needs_no_compile(step)
    assert is_cached(cast_columns_source(Problem(0, 256, FP8)))
    assert all(each.grad is not None for each in model[0].parameters())


def test_weights_that_are_cast_ahead_are_covered(stub_compiler):
    model = nn.Sequential(FusedFP8Linear(K, N), FusedFP8MLP(N, 256)).to(BF16)
    precompile(model, training=True, cast_ahead=True)
    with fusedfp8.cast_once(model):
        assert_needs_no_compile(lambda: model(torch.ones(1, K, dtype=BF16, requires_grad=True)).sum().backward())
    assert is_cached(weight_copies_source(BF16, N, K, Recipe())) and is_cached(weight_copies_source(BF16, N, K, None))
    with pytest.raises(TypeError, match="cast_ahead goes with a model and training=True"):
        precompile(model, cast_ahead=True)


def test_a_layer_after_another_under_autocast_is_covered(stub_compiler):
    model = nn.Sequential(FusedFP8Linear(K, N), nn.GELU(), FusedFP8Linear(N, K), FusedFP8MLP(K, 256))
    with torch.inference_mode():
        precompile(model, out_dtype=BF16, training=True)
    assert_needs_no_compile(lambda: torch.autocast("cpu", BF16)(model)(torch.ones(1, K)).sum().backward())


def test_pruned_and_parametrized_layers_are_covered(stub_compiler):
    pruned = prune.identity(prune.identity(FusedFP8Linear(K, N), "weight"), "bias")
    model = nn.Sequential(pruned, parametrizations.weight_norm(FusedFP8Linear(N, K)))
    precompile(model, training=True)
    assert_needs_no_compile(lambda: model(torch.ones(1, K)).sum().backward())


def test_recipes_and_training_by_shape_are_covered(stub_compiler):
    x, w, recipe = torch.ones(1, K, dtype=BF16), torch.ones(N, K, dtype=BF16), Recipe("token", "channel")
    precompile([(N, K)], recipe=recipe, training=True)
    assert_needs_no_compile(lambda: linear(x, fusedfp8.quantize_weight(w, recipe)))
    assert is_cached(quantize_source(BF16, K, 1, recipe))
    precompile([(N, K)], weight_dtype=BF16, training=True)
    assert_needs_no_compile(lambda: linear(x.requires_grad_(), w.requires_grad_()).sum().backward())


def test_a_model_on_meta_needs_the_same_kernels(stub_compiler):
    kernels = precompile(FusedFP8Linear(K, N, device="meta", dtype=BF16).freeze()).kernels
    assert precompile(FusedFP8Linear(K, N, dtype=BF16).freeze()) == (kernels, 0)
    fusedfp8.convert(unfused := FusedFP8Linear(K, N, dtype=BF16), freeze=True, fuse=False, min_features=0)
    assert precompile([(N, K)], bias=True) == (precompile(unfused).kernels, 0)


def test_shapes_with_ops_are_covered(stub_compiler):
    x, w, bias = (torch.ones(shape, dtype=torch.float16) for shape in ((3, 2 * K), (N, K), N))
    options = {
        "prologue": [prologues.swiglu(), prologues.rms_norm(torch.ones(K))],
        "epilogue": [epilogues.softcap(30.0), epilogues.geglu(), epilogues.residual(torch.ones(3, N // 2))],
        "out_dtype": FP8,
    }
    precompile([(N, K)], dtype=torch.float16, weight_dtype=torch.float16, bias=True, **options)
    assert_needs_no_compile(lambda: linear(x, w, bias, **options))


@pytest.mark.parametrize("frozen", [True, False])
def test_expert_layers_are_covered(stub_compiler, frozen):
    activation = [epilogues.bias(torch.zeros(4, 256)), epilogues.geglu()]
    layer = fusedfp8.FusedFP8Experts(4, 256, 128, activation=activation, dtype=BF16)
    precompile(layer.freeze() if frozen else layer)
    assert_needs_no_compile(lambda: layer(torch.zeros(1, 256, dtype=BF16), torch.tensor([[0]]), torch.ones(1, 1)))
    assert is_cached(sort_source(4)) and all(
        is_cached(combine_source(BF16, each, 256)) for each in (BF16, torch.float32)
    )


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("autocast", [None, BF16])
def test_every_launch_of_an_expert_layer_is_covered(stub_compiler, frozen, autocast):
    layer = fusedfp8.FusedFP8Experts(4, 256, 128)
    precompile(layer.freeze() if frozen else layer, training=True, dtype=torch.float32, out_dtype=autocast)
    with fake_driver.installed() as fake, mock.patch.object(driver, "load", wraps=driver.load) as load:
        for m, trains in itertools.product((1, 40, 3000), (False, True)):
            x, ids = torch.zeros(m, 256, requires_grad=True), torch.zeros(m, 2, dtype=torch.int64)
            with (
                torch.set_grad_enabled(trains),
                mock.patch.object(experts, "default_out_dtype", lambda x: autocast or x.dtype),
            ):
                out = layer(x, ids, torch.ones(m, 2))
            if trains:
                out.backward(torch.ones_like(out))
    assert any("weight_gradient" in launch.name for launch in fake.launches) != frozen
    assert [call.args[0].name for call in load.call_args_list if not is_cached(call.args[0])] == []


def test_tall_experts_are_covered(stub_compiler):
    layer = fusedfp8.FusedFP8Experts(2, 128, 1536, dtype=BF16).freeze()
    precompile(layer)
    with fake_driver.installed() as fake, mock.patch.object(driver, "load", wraps=driver.load) as load:
        for m in 40, 600:
            layer(torch.zeros(m, 128, dtype=BF16), torch.zeros(m, 2, dtype=torch.int64), torch.ones(m, 2))
    assert sum("place" in launch.name for launch in fake.launches) == 1
    assert [call.args[0].name for call in load.call_args_list if not is_cached(call.args[0])] == []


def test_stacks_are_covered(stub_compiler):
    w, x, bounds = fusedfp8.quantize_weight(torch.zeros(4, N, K)), torch.zeros(4, 1, K, dtype=BF16), torch.arange(4)
    precompile([(4, N, K)], bias=True)
    assert_needs_no_compile(lambda: fusedfp8.grouped_linear(x[0], w, bounds, x.new_zeros(4, N)))
    precompile([(4, N, K)], masked=True)
    assert_needs_no_compile(lambda: fusedfp8.masked_linear(x, w, bounds, out=x.new_zeros(4, 1, N)))


def test_fp8_tokens_their_cast_and_accumulation_are_covered(stub_compiler):
    assert precompile([(N, K)], dtype=FP8, accumulate=True).kernels <= 12
    x, w = fusedfp8.quantize(torch.ones(1, K)), fusedfp8.quantize_weight(torch.ones(N, K))
    assert_needs_no_compile(lambda: linear(x, w, accumulate_into=torch.zeros(1, N)))
    assert is_cached(quantize_source(BF16, K, 1))


@pytest.mark.parametrize(
    ("layers", "options", "error", "message"),
    [
        ("512x1024", {}, TypeError, "layers must be a model or a list"),
        ((N, K), {}, ValueError, "layers must list shapes"),
        ([(N, 0)], {}, ValueError, "layers must list shapes"),
        (nn.Linear(1, 1), {}, ValueError, "layers must hold a fusedfp8 module"),
        (FusedFP8Linear(1, 1), {"bias": True}, TypeError, "go with shapes"),
        ([(N, K)], {"dtype": torch.int8}, TypeError, "dtype must be"),
        ([(N, K)], {"workers": 0}, ValueError, "workers must be"),
    ],
)
def test_a_wrong_argument_is_named_before_any_compile(folder, layers, options, error, message):
    with pytest.raises(error, match=message):
        precompile(layers, **options)
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_written_is_an_error(folder, stub_compiler, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(folder / "file" / "cache"))
    with pytest.raises(NotADirectoryError):
        precompile([(N, K)])


SERVE = f"""
import itertools, oracle, torch, fusedfp8

layer = fusedfp8.FusedFP8Linear({K}, {N}, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
x = oracle.tokens(16384, {K}, "cuda")
expected, slack = oracle.product(x, layer.weight)
expected += layer.bias
layer.freeze()
for limit, invariant in itertools.product((None, 1, 77), (False, True)):
    fusedfp8.set_sm_limit(limit)
    fusedfp8.set_batch_invariant(invariant)
    for m in {[m for m in TOKENS if m <= 16384]}:
        oracle.assert_within(layer(x[:m]), expected[:m], slack[:m])
try:
    layer(x.half())
except fusedfp8.CompileError:
    print("only FP16 needs a compile")
"""


@pytest.mark.gpu
def test_a_new_strict_process_serves_any_token_count(folder):
    kernels = precompile([(N, K)], bias=True).kernels
    assert run_python("-c", SERVE, FUSEDFP8_STRICT="1") == "only FP16 needs a compile\n"
    assert len(list(folder.glob("*.cubin"))) == kernels


def test_fp4_shapes_are_covered_in_both_passes(stub_compiler):
    precompile([(N, 96)], weight_dtype=torch.float4_e2m1fn_x2, training=True, progress=False)
    x = torch.ones(1, 96, dtype=BF16, requires_grad=True)
    with fake_driver.installed(), mock.patch.object(driver, "load", wraps=driver.load) as load:
        linear(x, fp4(N, 96, device="cpu")).sum().backward()
    programs = [call.args[0] for call in load.call_args_list]
    assert len(programs) == 3 and all(map(is_cached, programs))
    with pytest.raises(ValueError, match="a multiple of 32"):
        precompile([(N, 100)], weight_dtype=torch.float4_e2m1fn_x2)
