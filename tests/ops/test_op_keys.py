"""How a torch op, and so an exported program, names a prologue or an epilogue."""

import functools
import pickle
import threading
from pathlib import Path

import pytest
import torch
from processes import run_python
from torch import nn
from torch.nn import functional

import fusedfp8
from fusedfp8 import Scalar, epilogues, linear, prologues
from fusedfp8._ops.keys import find_op

VERSION_0_1_KEYS = {
    "e93c6e683ac4c851": "epilogue.bias",
    "f68d679823148993": "epilogue.column_scale",
    "bc8c5536cf28b16f": "epilogue.gelu_exact",
    "86e3d0e33b70e33d": "epilogue.gelu_tanh",
    "a1b5ad6dba1f20b7": "epilogue.geglu_exact",
    "9140208f624c52e2": "epilogue.geglu_tanh",
    "7002cb4ed909c622": "epilogue.relu",
    "395a9e8f92abd161": "epilogue.residual",
    "5d3c0e5e431f5aa4": "epilogue.row_scale",
    "a5cdba3925d7f3a6": "epilogue.silu",
    "b97bcc62266dd938": "epilogue.softcap",
    "c5a2fecccd93da45": "epilogue.swiglu",
    "69360fad07348d6f": "prologue.channel_scale",
    "d38b3e8a004c5491": "prologue.geglu_exact",
    "f257714ebdfe8a28": "prologue.geglu_tanh",
    "73330df655e8837d": "prologue.gelu_exact",
    "929559924229d437": "prologue.gelu_tanh",
    "a9609899d9de768f": "prologue.rms_norm",
    "98a2c4be3fec8311": "prologue.silu",
    "2b83b44a23053a12": "prologue.swiglu",
}


@fusedfp8.epilogue(cuda="return slope * x;")
def tilt(x, slope: Scalar = 0.5):
    return slope * x


def twin(function):
    @fusedfp8.epilogue(cuda="return x;")
    def same(x):
        return function(x)

    return same


def times(factor):
    return lambda x: x * factor


def straight_through(gradient):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return dy * gradient

    return Identity.apply


class Layer(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.weight = op, nn.Parameter(torch.eye(16), requires_grad=False)

    def forward(self, x):
        return linear(x, self.weight, epilogue=[self.op()])


def exported_with_key(op, key):
    program = torch.export.export(Layer(op), (torch.ones(2, 16),))
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.fusedfp8.gemm.default)
    node.update_arg(2, node.args[2].replace(op.key, key))
    return program.module()


def test_keys_are_readable_and_the_same_on_every_python():
    assert (epilogues.swiglu.key, prologues.swiglu.key) == ("epilogue.swiglu", "prologue.swiglu")
    assert tilt.key == "epilogue.tilt.6c20daed7634"


TWINS = {
    "numbers": (times(2), times(3)),
    "operators": (lambda x: x * 2, lambda x: x + 2),
    "tensors": (times(torch.tensor(2.0)), times(torch.tensor(3.0))),
    "built-in functions": (torch.tanh, torch.sin),
    "library functions": (functional.silu, functional.relu),
    "methods": (torch.Tensor.tanh, torch.Tensor.sin),
    "modules": (nn.Softplus(1), nn.Softplus(2)),
    "partials": (functools.partial(torch.mul, other=2), functools.partial(torch.mul, other=3)),
    "backward passes": (straight_through(2), straight_through(3)),
}


@pytest.mark.parametrize("kind", TWINS)
def test_twin_ops_keep_their_own_meaning_and_gradient(kind):
    ops = [twin(function) for function in TWINS[kind]]
    assert ops[0].key != ops[1].key and "~" not in ops[0].key + ops[1].key
    assert [twin(function).key for function in TWINS[kind]] == [op.key for op in ops]
    for op, function in zip(ops, TWINS[kind]):
        bias, expected_bias = (torch.linspace(-2, 2, 16, requires_grad=True) for _ in range(2))
        out, expected = linear(torch.zeros(1, 16), torch.eye(16), bias, epilogue=[op()]), function(expected_bias)
        (out.sum() + expected.sum()).backward()
        torch.testing.assert_close((out[0], bias.grad), (expected, expected_bias.grad))


def test_twins_whose_state_parts_later_stay_apart():
    factors = [torch.tensor(5.0), torch.tensor(5.0)]
    ops = [twin(times(factor)) for factor in factors]
    factors[1].fill_(7)
    assert [Layer(op)(torch.ones(1, 16))[0, 0].item() for op in ops] == pytest.approx([5, 7])


def test_functions_that_cannot_be_read_never_share_a_key():
    def guarded(lock):
        return lambda x: x if lock.locked() else -x

    assert twin(guarded(threading.Lock())).key != twin(guarded(threading.Lock())).key


LOADER = """
import sys, torch
sys.path.append(sys.argv[2])
from test_op_keys import times, twin

def attempt():
    try:
        print(round(torch.export.load(sys.argv[1]).module()(torch.ones(2, 16))[0, 0].item()))
    except LookupError as error:
        print(error)

attempt()
twin(times(12))
attempt()
twin(times(11))
twin(times(13))
attempt()
"""


def test_an_exported_program_takes_its_own_twin_or_names_it(tmp_path):
    torch.export.save(torch.export.export(Layer(twin(times(11))), (torch.ones(2, 16),)), tmp_path / "layer.pt2")
    undefined, wrong_twin, right_twin = run_python(
        "-c", LOADER, tmp_path / "layer.pt2", Path(__file__).parent
    ).splitlines()
    assert "epilogue same" in undefined and "import the module that defines it" in undefined
    assert "epilogue same" in wrong_twin and "differs from the one defined here" in wrong_twin
    assert right_twin == "11"


def test_version_0_1_keys_still_name_the_built_in_ops():
    assert {old: find_op(old).key for old in VERSION_0_1_KEYS} == VERSION_0_1_KEYS


@pytest.mark.parametrize(("op", "key"), [(tilt, "be06e7aa9a429b2b"), (epilogues.silu, "a5cdba3925d7f3a6")])
def test_a_program_with_a_version_0_1_key_runs(op, key):
    x = torch.randn(2, 16)
    assert torch.equal(exported_with_key(op, key)(x), Layer(op)(x))


def test_a_version_0_1_key_of_twins_or_of_nothing_is_refused():
    twin(times(2)), twin(times(3))
    with pytest.raises(LookupError, match=r"any of epilogue\.same\..*define only the one"):
        exported_with_key(twin(times(2)), "f88549d67ed8758e")(torch.ones(2, 16))
    with pytest.raises(LookupError, match=r"0123456789abcdef.*import the module that defines it"):
        exported_with_key(tilt, "0123456789abcdef")(torch.ones(2, 16))


def test_an_op_is_pickled_by_its_key():
    assert pickle.loads(pickle.dumps(tilt(2.0))).op is tilt
