"""A plain layer's backward pass."""

import copy
import functools
import gc

import oracle
import pytest
import torch
from forcing import gpu_activity, on_every_kernel, one_of_each_family
from oracle import FP8, assert_same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedfp8
from fusedfp8 import FusedFP8Linear, Recipe, linear

N, K = 392, 640
BF16 = torch.bfloat16


def operands(m, n, k, device, dtype=BF16, weight_dtype=None):
    """x, the weight, the bias and dy."""
    w = oracle.weights(n, k, device, weight_dtype or dtype)
    return oracle.gradients(m, k, device, dtype), w, torch.randn(n).to(w), oracle.gradients(m, n, device, dtype)


def step(x, w, bias, dy, wanted="xwb", **options):
    """The output, then the gradients of x, the weight and the bias; None for those not wanted."""
    leaves = [t.detach().requires_grad_() if name in wanted else t for name, t in zip("xwb", (x, w, bias))]
    oracle.poison_free_memory(dy.device)
    out = linear(*leaves, **options)
    out.backward(dy)
    return out.detach(), *(t.grad if name in wanted else None for name, t in zip("xwb", leaves))


def check_step(x, w, bias, dy, wanted="xwb", recipe=None):
    results = step(x, w, bias, dy, wanted, recipe=recipe)
    oracle.assert_step(results, x, w, bias, dy, recipe)
    assert [t.dtype for t in results[1:] if t is not None] == [
        t.dtype for c, t in zip("xwb", (x, w, bias)) if c in wanted
    ]


@pytest.mark.parametrize("m", [1, 103, 129, 5743])
@pytest.mark.parametrize("wanted", ["xwb", "wb", "x"])
def test_any_token_count(device, m, wanted):
    check_step(*operands(m, N, K, device), wanted)


@pytest.mark.parametrize("wanted", ["xw", "w", "b", "xb"])
def test_any_subset_of_gradients(device, wanted):
    check_step(*operands(300, N, K, device), wanted)


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2048, 192), (4096, 1376), (50257, 768), (5, 10), (1, 1)])
@pytest.mark.parametrize("wanted", ["xwb", "wb"])
def test_ragged_weights(device, n, k, wanted):
    check_step(*operands(270 if device == "cuda" else 3, n, k, device), wanted)


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(BF16, torch.float32), (torch.float16,) * 2, (torch.float32,) * 2])
@pytest.mark.parametrize("wanted", ["xwb", "wb"])
def test_other_dtypes(device, dtype, weight_dtype, wanted):
    for m in (9, 700):
        check_step(*operands(m, N, K, device, dtype, weight_dtype), wanted)


def test_power_of_two_scales_train(device):
    check_step(*operands(300, N, K, device), recipe=Recipe(power_of_two=True))


@pytest.mark.parametrize(("n", "k"), [(N, K), (261, 523)])
@pytest.mark.parametrize("m", [5, 700])
def test_a_frozen_weight_gives_the_gradient_of_the_float_one(device, m, n, k):
    x, w, bias, dy = operands(m, n, k, device)
    check_step(x, fusedfp8.quantize_weight(w), bias, dy, "x")
    fusedfp8.set_batch_invariant(True)
    assert_same_bits(step(x, fusedfp8.quantize_weight(w), bias, dy, "x")[1], step(x, w, bias, dy, "x")[1])


def test_a_frozen_layer_beside_a_skip_connection(device):
    layer, x = FusedFP8Linear(K, K, device=device).freeze(), torch.randn(7, K, device=device, requires_grad=True)
    (layer(x) + x).sum().backward()
    weight = fusedfp8.FP8Tensor(layer.state_dict()["weight"].T, layer.weight_scale_inv.T)
    oracle.assert_product(x.grad, torch.ones_like(x), weight, torch.ones(K, device=device))
    assert torch.equal(layer.bias.grad, torch.full_like(layer.bias, 7))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gradient", "wanted", "select"),
    [
        ("", "xwb", one_of_each_family),
        ("input", "xwb", one_of_each_family),
        ("input", "x", one_of_each_family),
        ("weight", "xwb", list),
        ("weight", "wb", one_of_each_family),
    ],
)
@pytest.mark.parametrize("sm_limit", [None, 8])
def test_every_kernel(gradient, wanted, select, sm_limit):
    fusedfp8.set_sm_limit(sm_limit)
    for m in (37, 1501):
        x, w, bias, dy = operands(m, 1096, 1232, "cuda")
        w, by_split = oracle.cast_weights(w) if wanted == "x" else w, {}
        for config, split, results in on_every_kernel(
            functools.partial(step, x, w, bias, dy, wanted), select, gradient
        ):
            with oracle.naming(f"{config.name}, split {split}, M={m}"):
                if split not in by_split:
                    oracle.assert_step(results, x, w, bias, dy)
                for result, first in zip(results, by_split.setdefault(split, results)):
                    if first is not None:
                        assert_same_bits(result, first)


@pytest.mark.parametrize("magnitude", [1, 1e-10, 1e-25, 1e30])
def test_gradients_are_near_the_unquantized_ones(device, magnitude):
    x, w, dy = (torch.randn(shape, device=device).bfloat16() for shape in ((300, K), (N, K), (300, N)))
    dy = dy * magnitude
    _, dx, dw, _ = step(x, w, None, dy, "xw")
    for actual, expected in ((dx, dy.double() @ w.double()), (dw, dy.double().T @ x.double())):
        assert ((actual - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


def test_zero_nan_and_inf_in_dy(device):
    x, w, bias, dy = operands(300, N, K, device)
    assert not any(gradient.any() for gradient in step(x, w, bias, torch.zeros_like(dy))[1:])
    clean = step(x, w, bias, dy)[1:]
    dy[1, 5], dy[200, 300] = float("nan"), float("inf")
    for dirty, expected, rows in zip(step(x, w, bias, dy)[1:], clean, ([1, 200], [5, 300], [5, 300])):
        assert not dirty[rows].isfinite().any()
        dirty[rows] = expected[rows]
        assert_same_bits(dirty, expected)


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_tokens_give_zeros_and_not_none(device, leading):
    layer, x = FusedFP8Linear(K, N, device=device), torch.zeros(*leading, K, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in layer.parameters())


@pytest.mark.parametrize("view", oracle.VIEWS.values(), ids=oracle.VIEWS)
@pytest.mark.parametrize("wanted", ["xwb", "wb"])
def test_views_give_the_bits_of_a_contiguous_copy(device, view, wanted):
    x, w, bias, dy = operands(300, N, K, device)
    x, w, dy = view(x), view(w), view(dy)
    for actual, expected in zip(
        step(x, w, bias, dy, wanted), step(x.contiguous(), w.contiguous(), bias, dy.contiguous(), wanted)
    ):
        if expected is not None:
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("leading", [(), (2, 3, 5)])
def test_leading_dimensions_a_sum_and_an_in_place_op(device, leading):
    _, w, bias, _ = operands(1, N, K, device)
    x = torch.randn(*leading, K, device=device).bfloat16().requires_grad_()
    linear(x, w.requires_grad_(), bias).mul_(2).sum().backward()
    _, dx, dw, _ = step(x.view(-1, K), w, bias, x.new_full((x.numel() // K, N), 2), "xw")
    assert_same_bits(x.grad, dx.view_as(x))
    assert_same_bits(w.grad, dw)


def test_gradients_accumulate_into_an_fp32_buffer(device):
    x, w, bias, dy = operands(300, N, K, device)
    layer = FusedFP8Linear(K, N, device=device, dtype=BF16)
    layer.load_state_dict({"weight": w, "bias": bias})
    layer.weight_grad_into = total = torch.ones(N, K, device=device)
    (layer(x) + layer(x)).backward(dy)
    _, _, dw, db = step(x, w.float(), bias, dy, "wb")
    assert layer.weight.grad is None and set(layer.state_dict()) == {"weight", "bias"}
    torch.testing.assert_close(total, 1 + dw + dw, rtol=2e-6, atol=1e-5)
    assert_same_bits(layer.bias.grad, 2 * db)


@pytest.mark.parametrize("epilogue", [(), fusedfp8.epilogues.silu()], ids=["plain", "chained"])
def test_the_buffer_gets_nothing_from_a_pass_that_leaves_the_weight_out(device, epilogue):
    *leaves, dy = operands(30, N, K, device, torch.float32)
    _, dx, dw, _ = step(*leaves, dy, epilogue=epilogue)
    (x, w, bias), total = (each.requires_grad_() for each in leaves), torch.zeros(N, K, device=device)
    out = linear(x, w, bias, epilogue=epilogue, weight_grad_into=total)
    out.backward(dy, inputs=[x, bias], retain_graph=True)
    assert_same_bits(x.grad, dx)
    assert bias.grad.any() and not total.any()
    out.backward(dy, inputs=[w])
    assert torch.equal(total, dw) and w.grad is None


def test_autocast_with_fp32_masters(device):
    x, w, bias, dy = operands(300, N, K, device, torch.float32)
    with torch.autocast(device, BF16):
        results = step(x, w, bias, dy.bfloat16())
    assert [each.dtype for each in results] == [BF16, *[torch.float32] * 3]
    oracle.assert_step(results, x, w, bias, dy.bfloat16())


def new_model(device):
    layers = FusedFP8Linear(K, N), nn.ReLU(), FusedFP8Linear(N, K, bias=False)
    return nn.Sequential(*layers).to(device, BF16)


def gradients_of(run, model, x):
    leaves = [x.detach().requires_grad_(), *model.parameters()]
    model.zero_grad()
    out = run(leaves[0])
    out.backward(out.detach())
    return [out.detach(), *(leaf.grad for leaf in leaves)]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("m", [9, 300])
def test_checkpointing_changes_no_bit(device, reentrant, m):
    model, x = new_model(device), oracle.tokens(m, K, device)
    actual = gradients_of(lambda x: checkpoint(model, x, use_reentrant=reentrant), model, x)
    for each in zip(actual, gradients_of(model, model, x)):
        assert_same_bits(*each)


def test_saved_tensors_may_be_offloaded(device):
    model, x = new_model(device), oracle.tokens(300, K, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.cpu().contiguous(), lambda t: t.to(device)):
        actual = gradients_of(model, model, x)
    for each in zip(actual, gradients_of(model, model, x)):
        assert_same_bits(*each)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("fuse", [False, True])
def test_one_compiled_step_serves_every_token_count(device, backend, fuse, fresh_compiler):
    fusedfp8.convert(model := new_model(device), fuse=fuse)
    fusedfp8.set_batch_invariant(fuse)  # a fused launch may split K otherwise than the layer's own does
    run = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for m, stance in ((300, "default"), (9, "fail_on_recompile"), (128, "fail_on_recompile")):
        x = oracle.tokens(m, K, device)
        with torch.compiler.set_stance(stance):
            for each in zip(gradients_of(run, model, x), gradients_of(model, model, x)):
                assert_same_bits(*each)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_compiled_step_accumulates_into_the_buffer(device, backend, fresh_compiler):
    layer, x, totals = new_model(device)[0], oracle.tokens(40, K, device), []
    for run in (torch.compile(layer, fullgraph=True, backend=backend), layer):
        layer.weight_grad_into = torch.ones(N, K, device=device)
        for _ in range(2):
            run(x).sum().backward()
        totals.append(layer.weight_grad_into)
    assert_same_bits(*totals)
    assert layer.weight.grad is None and (totals[0] != 1).any()


def test_compiled_layers_share_a_flat_buffer_over_micro_batches(device, fresh_compiler):
    first, _, second = new_model(device)
    x, totals = oracle.tokens(40, K, device), torch.ones(2, 2, N * K, device=device)
    for wrap, flat in zip((lambda layer: torch.compile(layer, fullgraph=True), lambda layer: layer), totals):
        first.weight_grad_into, second.weight_grad_into = flat[0].view(N, K), flat[1].view(K, N)
        for loss in [wrap(second)(wrap(first)(x)).sum() for _ in range(2)]:
            loss.backward()
    assert_same_bits(*totals)
    assert (totals[0] != 1).any(1).all()


def test_only_fp8_columns_and_the_weight_itself_are_saved(device):
    layer, x, saved = FusedFP8Linear(K, N, device=device, dtype=BF16), oracle.tokens(1000, K, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x.requires_grad_())
    weight, values, scale = saved
    assert weight is layer.weight
    assert values.nbytes + scale.nbytes <= 0.55 * x.nbytes
    expected = oracle.cast_tokens(x.detach().T)
    assert_same_bits(fusedfp8.FP8Tensor(values[:, :1000], scale.view(-1, K).T), expected)


def test_no_fp8_copy_outlives_the_backward_pass(device):
    def fp8_tensors():
        return sum(type(each) is torch.Tensor and each.dtype == FP8 for each in gc.get_objects())

    model, x = new_model(device), oracle.tokens(300, K, device)
    gc.collect()
    before, out = fp8_tensors(), model(x)
    out.sum().backward()
    assert fp8_tensors() == before


@pytest.mark.gpu
@pytest.mark.parametrize("m", [5, 600])
@pytest.mark.parametrize(("wanted", "launches"), [("xwb", 3), ("wb", 2), ("x", 2)])
def test_a_step_is_one_launch_for_each_gemm(m, wanted, launches):
    *leaves, dy = operands(m, N, K, "cuda")
    needed = [leaf.requires_grad_() for name, leaf in zip("xwb", leaves) if name in wanted]
    names = gpu_activity(lambda: torch.autograd.grad(linear(*leaves), needed, dy))
    assert len(names) == launches and all(name.startswith("fusedfp8_") for name in names), names


@pytest.mark.gpu
def test_a_whole_step_replays_from_a_graph():
    models, x = [model := new_model("cuda"), copy.deepcopy(model)], oracle.tokens(300, K, "cuda")

    def train(model):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        model.zero_grad()

    train(copy.deepcopy(model))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train(models[0])
    for _ in range(3):
        x.copy_(oracle.tokens(300, K, "cuda"))
        graph.replay()
        train(models[1])
    for each in zip(*(model.parameters() for model in models)):
        assert_same_bits(*each)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    m, k = 2**21 + 1100, 1024
    x, dy = (torch.zeros(m, k, device="cuda", dtype=BF16) for _ in range(2))
    last_x, w, bias, last_dy = operands(1100, k, k, "cuda")
    x[-1100:], dy[-1100:] = last_x, last_dy
    out, dx, dw, db = step(x, w, bias, dy)
    oracle.assert_step((out[-1100:], dx[-1100:], dw, db), last_x, w, bias, last_dy)
    del x, dy, out, dx
    torch.cuda.empty_cache()
