"""A wrong argument gets an error that names it."""

import pytest
import torch
from oracle import FP8
from torch import nn
from torch.nn.utils import prune

import fusedfp8
from fusedfp8 import FP8Tensor, FusedFP8Linear, FusedFP8MLP, PerRow, Recipe, Scalar, epilogues, linear, prologues

M, N, K = 4, 256, 384


def zeros(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def fp8(shape, scale_shape):
    return FP8Tensor(zeros(*shape, dtype=FP8), zeros(*scale_shape, dtype=torch.float32))


def call(**changes):
    return linear(**{"x": zeros(M, K), "weight": zeros(N, K), **changes})


def total(*shape, **options):
    return zeros(*shape, dtype=torch.float32, **options)


# The start of each message, and the call that earns it.
TYPE_ERRORS = {
    "x must be a tensor or an FP8Tensor, not list": lambda: call(x=[1.0]),
    "weight must be a tensor, an FP8Tensor or an FP4Tensor, not Linear": lambda: call(weight=nn.Linear(K, N)),
    "x must be BF16, FP16 or FP32, not torch.float64": lambda: call(x=zeros(M, K).double()),
    "x must be BF16, FP16 or FP32; FP8 data goes in an FP8Tensor": lambda: call(x=zeros(M, K, dtype=FP8)),
    "weight must be BF16, FP16 or FP32, not torch.int8": lambda: call(weight=zeros(N, K, dtype=torch.int8)),
    "weight must be BF16, FP16 or FP32; FP8 data": lambda: call(weight=zeros(N, K, dtype=FP8)),
    "bias must be a tensor, not float": lambda: call(bias=1.0),
    "bias must be BF16, FP16 or FP32, not torch.int64": lambda: call(bias=zeros(N).long()),
    "out_dtype must be a torch.dtype, not str": lambda: call(out_dtype="bf16"),
    "out_dtype must be BF16, FP16, FP32 or": lambda: call(out_dtype=torch.float8_e5m2),
    "out_dtype must be FP32 or None": lambda: call(accumulate_into=total(M, N), out_dtype=torch.float16),
    "accumulate_into must be a tensor, not bool": lambda: call(accumulate_into=True),
    "accumulate_into must be FP32": lambda: call(accumulate_into=zeros(M, N)),
    "epilogue must be a list of ops": lambda: call(epilogue="relu"),
    "epilogue must list ops that were called": lambda: call(epilogue=[epilogues.relu]),
    "epilogue got the prologue silu": lambda: call(epilogue=[prologues.silu()]),
    "prologue got the epilogue silu": lambda: call(prologue=[epilogues.silu()]),
    "residual's tensor must be BF16": lambda: call(epilogue=epilogues.residual(zeros(M, N).double())),
    "residual's tensor must be a tensor, not float": lambda: epilogues.residual(1.0),
    "softcap's cap must be a number or a tensor, not str": lambda: epilogues.softcap("30"),
    "softcap needs its operand cap": lambda: epilogues.softcap(),
    "softcap takes 1 operands, not 2": lambda: epilogues.softcap(1, 2),
    "softcap got an unknown or repeated operand: limit": lambda: epilogues.softcap(1, limit=2),
    "x must be a tensor, not FP8Tensor": lambda: fusedfp8.quantize(fp8((M, K), (M, 3))),
    "x must be BF16, FP16 or FP32, not torch.int32": lambda: fusedfp8.quantize(zeros(M, K).int()),
    "w must be a tensor, not NoneType": lambda: fusedfp8.quantize_weight(None),
    "weight must be BF16, FP16 or FP32, not torch.float64": lambda: fusedfp8.quantize_weight(zeros(N, K).double()),
    "data must be torch.float8_e4m3fn": lambda: FP8Tensor(zeros(M, K), total(M, 3)),
    "scale must be a tensor, not float": lambda: FP8Tensor(zeros(M, K, dtype=FP8), 1.0),
    "scale must be FP32, BF16, FP16 or E8M0": lambda: FP8Tensor(zeros(M, K, dtype=FP8), zeros(M, 3).int()),
    "input must be a tensor or an FP8Tensor": lambda: FusedFP8Linear(K, N)([1.0]),
    "layer must be an nn.Linear, not ReLU": lambda: FusedFP8Linear.from_linear(nn.ReLU()),
    "layer's weight must be a plain Parameter": lambda: FusedFP8Linear.from_linear(nn.LazyLinear(N)),
    "weight must be a plain Parameter": lambda: prune.identity(FusedFP8Linear(K, N), "weight").freeze(),
    "x must be a tensor, not list": lambda: FusedFP8MLP(K, N)([1.0]),
    "recipe must be a fusedfp8.Recipe or None, not str": lambda: call(recipe="block"),
    "power_of_two must be a bool, not str": lambda: Recipe(power_of_two="no"),
    "weight_grad_into must be an FP32 tensor": lambda: call(weight_grad_into=zeros(N, K)),
    "count must be an int or None, not float": lambda: fusedfp8.set_sm_limit(0.5),
    "flag must be a bool, not str": lambda: fusedfp8.set_batch_invariant("no"),
}

VALUE_ERRORS = {
    "x must be [..., K], not a scalar": lambda: call(x=zeros()),
    "x's last dimension must be weight's K: x is [4, 384] and weight is [384, 256]": lambda: call(weight=zeros(K, N)),
    "x's last dimension must be 768": lambda: call(prologue=prologues.swiglu()),
    "x's scale must be [4, 3]": lambda: call(x=fp8((M, K), (1, 3))),
    "x may have at most": lambda: call(x=zeros(1, K).expand(2**30 + 1, K)),
    "weight must be [N, K], not [2, 256, 384]": lambda: call(weight=zeros(2, N, K)),
    "weight's scale must be [2, 3]": lambda: call(weight=fp8((N, K), (N, 3))),
    "weight must have an even number of rows": lambda: call(weight=zeros(5, K), epilogue=epilogues.swiglu()),
    "weight must be on x's device": lambda: call(weight=zeros(N, K, device="meta")),
    "bias must be on x's device": lambda: call(bias=zeros(N, device="meta")),
    "bias is PerColumn, so it must be [256], not [384]": lambda: call(bias=zeros(K)),
    "accumulate_into must be on x's device": lambda: call(accumulate_into=total(M, N, device="meta")),
    "accumulate_into must have the output's shape, [4, 256]": lambda: call(accumulate_into=total(N, M)),
    "residual's tensor is PerElement, so it must be [4, 256]": lambda: call(epilogue=epilogues.residual(zeros(N))),
    "column_scale's scale is PerColumn, so it must be [128]": lambda: call(
        epilogue=[epilogues.swiglu(), epilogues.column_scale(zeros(N))]
    ),
    "row_scale's scale is PerRow, so it must be [4]": lambda: call(epilogue=epilogues.row_scale(zeros(N))),
    "softcap's cap is Scalar": lambda: call(epilogue=epilogues.softcap(zeros(2))),
    "rms_norm's weight is PerColumn, so it must be [384]": lambda: call(prologue=prologues.rms_norm(zeros(N))),
    "rms_norm's weight must be on x's device": lambda: call(prologue=prologues.rms_norm(zeros(K, device="meta"))),
    "rms_norm must be last in prologue": lambda: call(prologue=[prologues.rms_norm(zeros(K)), prologues.silu()]),
    "prologue runs before the cast": lambda: call(x=fp8((M, K), (M, 3)), prologue=prologues.silu()),
    "epilogue may have only one gated op": lambda: call(epilogue=[epilogues.swiglu(), epilogues.geglu()]),
    "prologue, bias and epilogue may have at most 16": lambda: call(epilogue=[epilogues.softcap(1)] * 17),
    "approximate must be 'none' or 'tanh'": lambda: epilogues.gelu("fast"),
    "x must be [..., K]": lambda: fusedfp8.quantize(zeros()),
    "weight must be [N, K] or [E, N, K]": lambda: fusedfp8.quantize_weight(zeros(K)),
    "scale for data [256, 384] must be [256, 3] for 1x128 or [2, 3] for 128x128": lambda: fp8((N, K), (3, 2)),
    "scale must be on data's device": lambda: FP8Tensor(zeros(M, K, dtype=FP8), total(M, 3, device="meta")),
    "intermediate must be a positive int": lambda: FusedFP8MLP(K, 0),
    "eps must be 0 or more": lambda: FusedFP8MLP(K, N, eps=-1),
    "block_k must be 128 or 256, not 64": lambda: Recipe(block_k=64),
    "activations and weights must be 'block' and 'block', or": lambda: Recipe("token", "block"),
    "recipe must be the frozen layer's own": lambda: FusedFP8Linear.from_linear(
        FusedFP8Linear(K, N).freeze(), recipe=Recipe(block_k=256)
    ),
    "weight_grad_into must be like the weight, [256, 384]": lambda: call(weight_grad_into=total(K, N)),
    "weight_grad_into must have memory for each element": lambda: call(weight_grad_into=total(K).expand(N, K)),
    "accumulate_into must have memory for each element": lambda: call(accumulate_into=total(N).expand(M, N)),
    "weight_grad_into needs a float weight": lambda: call(weight=fp8((N, K), (2, 3)), weight_grad_into=total(N, K)),
    "count must be at least 1": lambda: fusedfp8.set_sm_limit(0),
}


@pytest.mark.parametrize("message", [*TYPE_ERRORS, *VALUE_ERRORS])
def test_a_wrong_argument_is_named(device, message):
    with torch.device(device), pytest.raises(TypeError if message in TYPE_ERRORS else ValueError) as raised:
        (TYPE_ERRORS | VALUE_ERRORS)[message]()
    assert str(raised.value).startswith(message)


@pytest.mark.gpu
@pytest.mark.parametrize(("here", "there"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize(("name", "shape"), [("weight", (N, K)), ("bias", (N,)), ("accumulate_into", (M, N))])
def test_a_tensor_left_on_another_device_is_named(here, there, name, shape):
    with torch.device(here), pytest.raises(ValueError, match=f"^{name} must be on x's device"):
        call(**{name: total(*shape, device=there)})


def test_a_good_call_does_not_let_a_similar_bad_one_through():
    call(bias=zeros(N))
    with pytest.raises(ValueError, match=r"^bias"):
        call(bias=zeros(N - 1))


def test_accumulation_refuses_to_cut_a_gradient():
    with pytest.raises(RuntimeError, match=r"^accumulate_into has no gradient"):
        call(x=zeros(M, K, requires_grad=True), accumulate_into=total(M, N))


def misnamed(y): ...
def unannotated(x, cap): ...
def keyword_only(x, *, cap: Scalar): ...
def defaulted(x, scale: PerRow = 1.0): ...
def gated(gate, up): ...


@pytest.mark.parametrize(
    ("meaning", "bodies", "message"),
    [
        (misnamed, {}, "misnamed must take `x`, or `gate, up`, first"),
        (unannotated, {}, "unannotated's cap must be a plain parameter annotated"),
        (keyword_only, {}, "keyword_only's cap must be a plain parameter"),
        (defaulted, {}, "defaulted's scale may have a default only if it is a Scalar"),
        (gated, {"cuda": "gate * up"}, "cuda must be the body of a CUDA function"),
        (gated, {"term": "return x;"}, "term and factor must be given together"),
        (gated, {"term": "return x;", "factor": "return sum;"}, "gated cannot both be gated and sum"),
    ],
)
def test_an_op_that_breaks_the_contract_is_refused_where_it_is_defined(meaning, bodies, message):
    with pytest.raises(TypeError, match=f"^{message}"):
        fusedfp8.prologue(**{"cuda": "return x;", **bodies})(meaning)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fusedfp8.FusedFP8Linear(2**24 + 1, 1), "in_features may be at most"),
        (lambda: fusedfp8.FusedFP8Linear(1, 2**24 + 1), "out_features may be at most"),
        (lambda: fusedfp8.FusedFP8MLP(8, 2**24 + 1), "intermediate may be at most"),
        (lambda: fusedfp8.FusedFP8Experts(1025, 8, 8), "experts may be at most 1024"),
        (lambda: fusedfp8.FusedFP8Experts(1024, 8, 2**20), "rows in all"),
        (lambda: fusedfp8.linear(torch.empty(1, 1), torch.empty(2**24 + 1, 1)), "an output of at most"),
    ],
)
def test_a_module_or_an_output_past_a_limit_is_refused_when_it_is_made(make, message):
    with torch.device("meta"), pytest.raises(ValueError, match=message):
        make()
