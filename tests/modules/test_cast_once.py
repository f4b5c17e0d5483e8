"""`cast_once` gives the ordinary path's bits, and a weight cannot change under it unnoticed."""

import contextlib
import copy

import fake_driver
import oracle
import pytest
import torch
from forcing import gpu_activity
from fusing import Launches, converted, through_the_pass
from oracle import assert_same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedfp8
from fusedfp8 import FusedFP8Linear, FusedFP8MLP, Recipe, cast_once
from fusedfp8._autograd.gradients import input_gradient
from fusedfp8._calls.call import Weight
from fusedfp8._torch_ops import dispatch

N, K = 392, 640
BF16 = torch.bfloat16
CHANGED = "0.weight was changed within cast_once"


@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [(512, 1024, BF16), (N, K, torch.float32), (261, 523, torch.float16), (133, 270, torch.float32), (1, 1, BF16)],
)
def test_one_read_gives_the_cast_and_its_transposed_copy(device, n, k, dtype):
    recipe, weight = Recipe(power_of_two=n == 261), oracle.weights(n, k, device, dtype)
    oracle.poison_free_memory(device)
    values, scale, transposed, checksums = dispatch.weight_copies(weight, recipe)
    expected = oracle.cast_weights(weight, recipe)
    for actual, wanted in ((values, expected.data), (scale, expected.scale), (transposed, expected.data.T)):
        assert_same_bits(actual, wanted)
    assert torch.equal(checksums, dispatch.checksums(weight.T.contiguous().T))


@pytest.mark.parametrize(("n", "k", "dtype"), [(512, 1024, BF16), (133, 270, torch.float32)])
def test_checksums_follow_every_bit(device, n, k, dtype):
    weight = torch.randn(n, k, device=device).to(dtype)
    others = [-weight, weight.flip(0), weight.roll(8, 0), weight.roll(8, 1)]
    last_bit = weight.nbytes * 8 - 1
    for bit in (0, last_bit, *torch.randint(last_bit, (40,)).tolist()):
        others.append(weight.clone())
        others[-1].view(torch.uint8).view(-1)[bit // 8] ^= 1 << bit % 8
    assert not any(torch.equal(dispatch.checksums(other), dispatch.checksums(weight)) for other in others)


def new_model(device="cpu", dtype=BF16, width=N):
    return nn.Sequential(FusedFP8Linear(K, width), nn.ReLU(), FusedFP8Linear(width, K, bias=False)).to(device, dtype)


def train(model, batches, scope, run=None):
    """Each pass's output and input gradient, and the parameters after each of two steps."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(2):
        with scope(model):
            for x in batches:
                out = (run or model)(x := x.clone().requires_grad_())
                out.backward(out.detach())
                results += out.detach(), x.grad
        optimizer.step()
        optimizer.zero_grad()
        results += (each.detach().clone() for each in model.parameters())
    return results


def check_training(model, device="cpu", wrap=lambda model: model, counts=(9, 300), dtype=BF16):
    fusedfp8.set_batch_invariant(True)
    batches, twin = [torch.randn(m, K, device=device, dtype=dtype) for m in counts], copy.deepcopy(model)
    expected = train(twin, batches, contextlib.nullcontext, wrap(twin))
    for each in zip(train(model, batches, cast_once, wrap(model)), expected, strict=True):
        assert_same_bits(*each)
    return twin


def test_micro_batches_get_the_ordinary_bits(device):
    check_training(new_model(device), device)


def test_an_mlp_gets_them(device):
    check_training(FusedFP8MLP(K, 256, device=device, dtype=BF16), device, counts=[300])


def test_autocast_with_fp32_masters():
    check_training(new_model(dtype=torch.float32), wrap=torch.autocast("cpu", BF16), dtype=torch.float32)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    check_training(new_model(), wrap=lambda model: lambda x: checkpoint(model, x, use_reentrant=reentrant))


def test_a_gradient_buffer():
    model = new_model()
    model[0].weight_grad_into = torch.zeros(N, K)
    assert_same_bits(check_training(model)[0].weight_grad_into, model[0].weight_grad_into)
    assert model[0].weight_grad_into.any()


def test_a_weight_that_two_layers_share_or_that_is_listed_beside_another():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.other = FusedFP8Linear(K, K), FusedFP8Linear(K, K)
            self.second, self.plain = FusedFP8Linear.from_linear(self.first), nn.Linear(K, K)

        def forward(self, x):
            x = sum(fusedfp8.linear(self.second(self.first(x)), [self.first.weight, self.other.weight]))
            return sum(fusedfp8.linear(x, [self.first.weight, self.plain.weight]))

    check_training(Shared().to(BF16), counts=[9])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_compiles_once_for_all_scopes(backend, fresh_compiler):
    model, batches = new_model(), [torch.randn(m, K, dtype=BF16) for m in (300, 20)]
    expected = train(copy.deepcopy(model), batches, contextlib.nullcontext)
    run = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with cast_once(model):
        run(batches[0].clone().requires_grad_())
    with torch.compiler.set_stance("fail_on_recompile"):
        for each in zip(train(model, batches, cast_once, run), expected, strict=True):
            assert_same_bits(*each)


@pytest.mark.parametrize(
    "build", [lambda: new_model(width=384), lambda: FusedFP8MLP(K, 256, dtype=BF16)], ids=["linear", "mlp"]
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gemms_read_both_copies_where_they_lie(build, compiled, fresh_compiler):
    model, x = build(), torch.randn(300, K, dtype=BF16, requires_grad=True)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    run(x).sum().backward()  # a graph from outside the scope must not serve within it
    with fake_driver.installed() as driver, pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusedfp8._modules.cast_once._check_contents", lambda _: None)  # this driver computes nothing
        with cast_once(model):
            run(x).sum().backward()
            casts = [each.fp8_cast for each in model.parameters() if each.ndim == 2]
    assert ["weight_copies" in launch.name for launch in driver.launches[:3]] == [True, True, False]
    weights = [weight for launch in driver.launches if launch.arguments for weight in launch.arguments.weights]
    copies = {copy.data_ptr() for cast in casts for copy in (cast.values, cast.transposed)}
    assert len(weights) == 6 and len(copies & {weight.matrix.values for weight in weights}) == 4


def test_a_fused_model_is_fused_alike(fresh_compiler):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = (nn.Linear(128, 128, False, dtype=BF16) for _ in range(3))

        def forward(self, x):
            return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))

    model, x = converted(Gated(), freeze=False), torch.randn(70, 128, dtype=BF16, requires_grad=True)
    results, words = [], []
    for scope in (contextlib.nullcontext, cast_once):
        with scope(model), Launches() as launches:
            results.append(torch.autograd.grad(through_the_pass(model)(x).sum(), [x, *model.parameters()]))
        words.append(launches.in_words())
    assert words[0] == words[1] and any(call.stacks_weights for call in launches.calls)
    assert all(call.weight_scale is not None and not call.transposes_weights for call in launches.calls)
    for each in zip(*results):
        assert_same_bits(*each)


def test_one_input_gradient_takes_several_transposed_copies(device):
    """As a fused model's does."""
    floats, dy = [oracle.weights(n, K, device) for n in (256, 136)], oracle.gradients(300, N, device)
    copies = [dispatch.weight_copies(each, Recipe()) for each in floats]
    weights = [Weight(transposed.T, scale) for _, scale, transposed, _ in copies]
    dx, _ = input_gradient(dy, weights, BF16, Recipe(), copies=True)
    oracle.assert_product(dx, dy, torch.cat(floats).T)


@pytest.mark.gpu
def test_a_pass_adds_only_a_sample_to_its_three_gemms():
    layer, x = new_model("cuda")[0], oracle.tokens(300, K, "cuda").requires_grad_()
    dy = oracle.gradients(300, N, "cuda")
    with cast_once(layer):
        names = gpu_activity(lambda: torch.autograd.grad(layer(x), [x, layer.weight], dy))
    assert len(names) == 4 and sum(name.startswith("fusedfp8_") for name in names) == 3, names


def flip_one_bit(weight):
    weight.data.view(torch.int16)[300, 7] ^= 1


CHANGES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through data": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "new data": lambda weight: setattr(weight, "data", weight.data * 2),
    "one bit": flip_one_bit,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_raises_and_counts_afterwards(device, change):
    model, x = new_model(device), oracle.tokens(9, K, device)
    with pytest.raises(RuntimeError, match=CHANGED), cast_once(model):
        change(model[0].weight)
    assert_same_bits(model(x), copy.deepcopy(model)(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_change_that_autograd_sees_raises_within_the_pass(compiled, fresh_compiler):
    model, x = new_model(), oracle.tokens(9, K, "cpu")
    run = torch.compile(model, backend="aot_eager") if compiled else model
    with pytest.raises(RuntimeError, match=CHANGED), cast_once(model):
        model[0].load_state_dict(new_model()[0].state_dict())
        run(x).sum().backward()
        pytest.fail("the pass should have raised")
    assert model[0].weight.grad is None


@pytest.mark.parametrize("buffer", [None, torch.zeros(N, K)])
def test_a_change_for_one_pass_raises_though_it_is_undone(buffer):
    model, x = new_model(), oracle.tokens(9, K, "cpu")
    model[0].weight_grad_into = buffer
    with pytest.raises(RuntimeError, match=CHANGED), cast_once(model):
        model[0].weight.data.neg_()
        model(x).sum().backward()
        model[0].weight.data.neg_()


def test_an_evaluation_and_a_new_parameter_use_the_values_of_the_moment():
    layer, other, x = FusedFP8Linear(K, N, False), FusedFP8Linear(K, N, False), torch.randn(9, K)
    before = layer.weight.detach().clone()
    with cast_once(layer):
        layer.weight.data.copy_(other.weight)
        with torch.no_grad():
            assert_same_bits(layer(x), other(x))
        layer.weight.data.copy_(before)
        layer.weight = other.weight
        assert_same_bits(layer(x), other(x))


def test_an_optimizer_is_stopped_before_it_changes_anything():
    model = new_model()
    before, optimizer = model[0].weight.clone(), torch.optim.AdamW(model.parameters(), fused=True)
    with cast_once(model):
        model(oracle.tokens(9, K, "cpu")).sum().backward()
        torch.optim.SGD([model[0].bias]).step()
        with pytest.raises(RuntimeError, match=r"would change 0\.weight within cast_once"):
            optimizer.step()
    assert torch.equal(model[0].weight, before)
    optimizer.step()
    assert not torch.equal(model[0].weight, before)


def test_no_cast_outlives_the_scope_in_the_model_or_in_a_copy():
    model, x = new_model(), oracle.tokens(9, K, "cpu")
    with pytest.raises(KeyboardInterrupt), cast_once(model):
        copies = [copy.deepcopy(model), oracle.pickled(model)]
        raise KeyboardInterrupt
    for each in (model, *copies):
        each[2].weight.data.zero_()
        assert not each(x).any()


def test_refusals():
    model = new_model()
    with cast_once(model[2]), pytest.raises(RuntimeError, match=r"2\.weight is within cast_once already"):
        cast_once(model).__enter__()
    assert not vars(model[0].weight)
    with pytest.raises(TypeError, match="must be a plain Parameter with memory"):
        cast_once(model.to("meta")).__enter__()
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        cast_once(model.parameters()).__enter__()


@pytest.mark.gpu
def test_a_cuda_graph_is_refused():
    model, x = new_model("cuda"), oracle.tokens(9, K, "cuda")
    with cast_once(model), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x = x + 1
        with pytest.raises(RuntimeError, match="a CUDA graph cannot be captured with cast_once"):
            model(x)
