"""Interrupts, threads and new token counts, on the host's way to a launch."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fake_driver
import oracle
import pytest
import torch
from interrupts import interrupt_at
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fusedfp8
from fusedfp8 import epilogues, linear, quantize, quantize_weight
from fusedfp8._calls import settings
from fusedfp8._calls.call import Backprop, Groups, LinearCall, Weight
from fusedfp8._functional import shortcut
from fusedfp8._functional.guard import Guard
from fusedfp8._jit import driver
from fusedfp8._launch import operands, plain_layer
from fusedfp8._ops.chain import NO_OPS
from fusedfp8._planning import choice
from fusedfp8._planning.arguments import Input, Matrix, Product, TrainingStep
from fusedfp8._torch_ops import dispatch, library, schemas

N, K = 2048, 512
both_ways = pytest.mark.parametrize(
    "linear", [linear, functools.partial(linear, out_dtype=torch.bfloat16)], ids=["shortcut", "general"]
)


@pytest.fixture
def fake():
    with fake_driver.installed() as installed:
        yield installed


def two_layers(m, device):
    return [
        (oracle.tokens(m, K, device), quantize_weight(oracle.weights(N, K, device)), torch.randn(N, device=device))
        for _ in range(2)
    ]


@both_ways
@pytest.mark.parametrize(("m", "cast"), [(5, "never_apart"), (600, "never_apart"), (600, "always_apart")])
def test_after_an_interrupt_at_any_line_a_launch_has_its_own_tensors(fake, request, m, cast, linear):
    request.getfixturevalue(cast)
    ours, other = two_layers(m, "cpu")
    x, w, bias = ours
    linear(*ours)
    for line in itertools.count():
        fake_driver.forget_arguments()  # so that the lines that fill the caches are met too
        fake.stream = 1
        was_interrupted = interrupt_at(line, lambda: linear(*other))
        fake.stream = 0
        out = linear(*ours)
        _, _, arguments, stream = fake.launches[-1]
        weight, product = arguments.weights[0], arguments.products[0]
        assert (weight.map[0], weight.matrix.scales) == (w.data.data_ptr(), w.scale.data_ptr())
        tokens = fake.launches[-2].arguments if cast == "always_apart" else arguments.tokens.matrix
        assert (tokens.floats, arguments.operands[0].data) == (x.data_ptr(), bias.data_ptr())
        assert tokens.values == arguments.tokens.matrix.values
        assert product.matrix.floats == out.data_ptr() and product.map[0] in (0, out.data_ptr()) and stream == 0
        if not was_interrupted:
            break
    assert line > 100


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("m", [5, 600])
@pytest.mark.parametrize("is_warm", [True, False])
def test_after_an_interrupt_at_any_line_the_next_product_is_right(m, is_warm, linear):
    ours, other = two_layers(m, "cuda")
    expected = linear(*ours)
    for line in itertools.count():
        if not is_warm:
            dispatch._launchers.clear()
            shortcut._layers.clear()
            shortcut._last_calls.clear()
        was_interrupted = interrupt_at(line, lambda: linear(*other))
        assert torch.equal(linear(*ours), expected), line
        if not was_interrupted:
            break
    assert line > 50


def test_streams_with_one_handle_get_counters_of_their_own(fake, never_apart):
    x, w, _ = two_layers(600, "cpu")[0]
    fake.stream, fake.stream_id = 2, lambda _: threading.get_ident()
    together, one_at_a_time = threading.Barrier(3), threading.Lock()

    def run(_):
        for _ in range(2):
            with one_at_a_time:  # the stand-in driver is not for threads
                linear(x, w)
            together.wait()

    fake.launches.clear()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert len({launch.arguments.counters for launch in fake.launches}) == 3


@pytest.mark.parametrize("form", ["plain", "fp8", "residual"])
def test_a_new_token_count_or_thread_repeats_neither_the_checks_nor_the_cost_model(fake, form):
    x, w = torch.empty(5000, K, dtype=torch.bfloat16), quantize_weight(torch.empty(N, K))

    def run(m):
        ops = [epilogues.residual(x.new_empty(m, N))] if form == "residual" else []
        linear(quantize(x[:m]) if form == "fp8" else x[:m], w, epilogue=ops)
        assert fake.launches[-1].arguments.tokens.matrix.rows == m

    run(1)
    with (
        mock.patch.object(dispatch, "check_linear", side_effect=AssertionError),
        mock.patch.object(choice, "predict", side_effect=AssertionError),
        ThreadPoolExecutor(1) as pool,
    ):
        list(pool.map(run, range(2, 5000, 37)))
    assert len(dispatch._launchers) == 1


def test_a_warm_layer_still_refuses_operands_that_do_not_fit_the_tokens(fake):
    x, w = torch.empty(N, K), quantize_weight(torch.empty(N, K))
    row, whole, tokens = torch.empty(N), torch.empty(N, N), quantize(x)

    def with_op(op, x, operand):
        return lambda: linear(x, w, epilogue=op(operand))

    for good, bad in (
        (with_op(epilogues.bias, x, row), with_op(epilogues.bias, x[:9], row[:9])),
        (with_op(epilogues.row_scale, x, row), with_op(epilogues.row_scale, x[:9], row)),
        (with_op(epilogues.residual, x, whole), with_op(epilogues.residual, x, whole[:9])),
        (lambda: linear(x, w, out=whole), lambda: linear(x, w, out=whole[:9])),
        (lambda: linear(x, w, out=whole), lambda: linear(x, w, out=row.expand(N, N))),
        (lambda: linear(x, w), lambda: linear(x[:1].expand(2**30 + 1, K), w)),
        (lambda: linear(tokens, w), lambda: linear(tokens, tokens)),
    ):
        good()
        with pytest.raises(ValueError):
            bad()


@pytest.mark.parametrize("recipe", [None, fusedfp8.Recipe("token", "channel")])
@pytest.mark.parametrize(("frozen", "hidden", "intermediate"), [(True, 256, 128), (False, 133, 72)])
def test_a_warm_expert_layer_is_not_checked_again_and_still_refuses(fake, recipe, frozen, hidden, intermediate):
    layer = fusedfp8.FusedFP8Experts(4, hidden, intermediate, recipe=recipe).requires_grad_(False)
    layer = layer.freeze() if frozen else layer
    x, ids, scores = torch.empty(300, hidden), torch.zeros(300, 2, dtype=torch.int64), torch.empty(300, 2)
    layer(x, ids, scores)
    with mock.patch.object(dispatch, "check_moe", side_effect=AssertionError):
        for m in (20, 77, 20):
            layer(x[:m], ids[:m], scores[:m])
            first, second = (launch.arguments for launch in fake.launches[-3:-1])
            assert first.products[0].matrix.rows == second.tokens.matrix.rows == 2 * m
            assert first.products[0].matrix.floats == second.tokens.matrix.floats
    for bad in ((x[:9], ids, scores), (x, ids, scores[:9]), (x[:, :8], ids, scores), (x[0], ids[0, 0], scores[0, 0])):
        with pytest.raises(ValueError):
            layer(*bad)


def test_a_few_tokens_take_two_launches(fake):
    layer = fusedfp8.FusedFP8Experts(40, 256, 128).freeze()
    for m, launches in ((1, 2), (8, 2), (9, 5)):
        fake.launches.clear()
        out = layer(torch.empty(m, 256), torch.zeros(m, 3, dtype=torch.int64), torch.empty(m, 3))
        assert len(fake.launches) == launches
        assert launches > 2 or fake.launches[-1].arguments.expert_rows.choices.combined == out.data_ptr()


@pytest.mark.parametrize("has_targets", [False, True])
def test_a_torch_op_s_arguments_hold_the_whole_call(has_targets):
    x, w, out = torch.randn(3, K), torch.randn(2, N, K), torch.zeros(4, N)
    sources = torch.tensor([2, 0, 0, 1], dtype=torch.int32)
    groups = Groups(torch.tensor([1, 4]), False, 7, sources, tail_is_read=False)
    cast = quantize(x)
    call = LinearCall(cast.data, cast.scale, [Weight(w)], NO_OPS, torch.float32, groups=groups, may_cast_apart=True)
    if has_targets:
        call = call._replace(targets=[out], accumulates=True)
    assert schemas.gemm_call(*schemas.gemm_arguments(call), call.targets) == call
    backprop = Backprop(x, out, True, [w], sources)
    assert schemas.gemm_backprop(*schemas.gemm_arguments(call, backprop)) == backprop
    expected = fusedfp8.grouped_linear(x[sources], w, groups.bounds)
    assert torch.equal(library.linear(call).products[0], expected)


def test_packed_arguments_have_the_bytes_of_their_structs():
    tensor_map, fields = bytes(range(128)), (2**40, 2**41, 2**42, 1, 2, 3, 4, 5, 2**43)
    assert operands._pack_input(2 * tensor_map, *fields, 6, 7) == 2 * tensor_map + bytes(Input(Matrix(*fields), 6, 7))
    training = bytes(TrainingStep(Matrix(*fields), 5, 6, 1))
    assert operands.pack_training(*fields, 5, 6, 1) == training[: TrainingStep.stacked.offset]
    assert operands._pack_product(tensor_map, *fields, 0) == tensor_map + bytes(Product(Matrix(*fields)))


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


def test_a_guard_lets_only_the_rows_of_x_change(device):
    x, weight, bias = (torch.zeros(*shape, device=device) for shape in ((2, 3, 8), (8, 8), (8,)))
    guard, tensors = Guard(x, (weight, None, bias)), (weight, None, bias)
    for other in (x, x.clone(), x[:1, :2], x.transpose(0, 1)):
        assert guard.holds(other, tensors)
    others = x[..., :4], x[:0], x[:1, :1].expand(2**30, 2, 8), x.half(), x.to("meta"), x._neg_view(), x.to_sparse()
    for other in (*others, x.clone().requires_grad_(), x.as_subclass(Subclass), None):
        assert not guard.holds(other, tensors)
    for other in (weight.clone(), weight.T, weight[:4], weight.view(torch.int32), weight.detach().requires_grad_()):
        assert not guard.holds(x, (other, None, bias))
    for others in ((weight, None, None), (weight, bias, None), (weight, bias.clone(), bias), (weight, None, 1.0)):
        assert not guard.holds(x, others)


@pytest.mark.filterwarnings("ignore")
def test_a_guard_notices_every_mode(device):
    x, weight, answers = torch.zeros(3, 8, device=device), torch.zeros(8, 8, device=device), []
    guard = Guard(x, [weight])

    def ask(_=None):
        answers.append(guard.holds(x, [weight]))
        return x.sum()

    for mode in (torch.no_grad, torch.inference_mode, Watching, forward_ad.dual_level, lambda: torch.autocast(device)):
        with mode():
            ask()
    torch.vmap(ask)(x), torch.func.grad(ask)(x[0, 0]), torch.func.functionalize(ask)(x)
    torch.jit.trace(ask, x, check_trace=False)
    with mock.patch.object(settings, "current", settings.Settings(sm_limit=3)):
        ask()
    ask()
    assert answers == [False] * 10 + [True]


def test_a_warm_layer_is_not_examined_again_for_new_rows(fake):
    layer = fusedfp8.FusedFP8Linear(K, N).freeze()
    with torch.inference_mode():
        layer(torch.empty(1, 1, K))
        with mock.patch.object(shortcut, "_examine", side_effect=AssertionError):
            for rows in ((1, 1), (3, 5), (7, 100)):
                out = layer(torch.empty(*rows, K))
                assert out.shape == (*rows, N) and out.stride() == torch.empty(out.shape).stride()
                assert fake.launches[-1].arguments.products[0].matrix.rows == out.numel() // N


@torch.no_grad()
def test_a_repeated_shape_gets_the_arguments_of_its_first_call(fake):
    model = fusedfp8.FusedFP8Linear(K, N).freeze()
    whole, allocate = torch.empty(8, 2 * K), functools.cache(driver.empty)
    first, moved = whole[0].view(2, 1, K), whole[1].view(2, 1, K)
    others = whole[:2, None, :K], whole.view(-1)[1 : 1 + 2 * K].view(2, 1, K)  # strided, and misaligned

    def launches(x, stream):
        fake.launches.clear()
        fake.stream = stream
        model(x)
        return [(bytes(each.arguments), each.ctas, each.stream) for each in fake.launches]

    with mock.patch.object(driver, "empty", allocate):  # so that each call has the same outputs
        expected = launches(first, 3)
        launches(others[1], 0)
        assert fake.launches[0].arguments.tokens.matrix.floats % 16 == 0
        launches(others[0], 0)
        assert fake.launches[0].arguments.tokens.matrix.float_stride == 2 * K
        with mock.patch.object(plain_layer.PlainLayer, "_run_any", side_effect=AssertionError):
            calls = launches(moved, 0), launches(first, 3)
    assert calls[0] != expected == calls[1] and len(expected) == 1


@pytest.mark.gpu
def test_a_warm_layer_follows_changes_to_its_tensors():
    layer = fusedfp8.FusedFP8Linear(K, K, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    x = oracle.tokens(5, K, "cuda")
    for change in (
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.t_(),
        lambda: layer.bias.data.neg_(),
        lambda: setattr(layer.bias, "data", layer.bias.data[:1].expand(K)),
        lambda: setattr(layer.weight, "data", layer.weight.data.contiguous().view(torch.float16).nan_to_num(0, 0, 0)),
        layer.freeze,
        lambda: layer.weight_scale_inv.t_(),
    ):
        change()
        weight = fusedfp8.FP8Tensor(layer.weight, layer.weight_scale_inv) if layer.frozen else layer.weight
        oracle.assert_same_bits(layer(x), linear(x, weight, layer.bias, out_dtype=x.dtype))


@pytest.mark.parametrize("x_trains", [False, True])
def test_a_warm_call_gives_its_bias_and_its_input_their_gradients(x_trains):
    layer = fusedfp8.FusedFP8Linear(256, 128, dtype=torch.bfloat16).freeze()
    with fake_driver.installed() as fake:
        for rows in (3, 5):
            x = torch.ones(2, rows, 256, dtype=torch.bfloat16, requires_grad=x_trains)
            out = layer(x)
            assert "Warm" in out.grad_fn.name()
            d_bias, *dx = torch.autograd.grad(out, [layer.bias, x][: 1 + x_trains], torch.ones_like(out))
            assert (d_bias == 2 * rows).all() and [each.shape for each in dx] == [x.shape] * x_trains
        assert len(fake.launches) == 2 * (1 + x_trains)
