"""What the tests of fusion share."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedfp8
from fusedfp8._calls.chain_call import one_by_one
from fusedfp8._calls.outputs import empty_outputs
from fusedfp8._fusion.dry_run import run_fused
from fusedfp8._torch_ops import library, schemas


class Launches(TorchDispatchMode):
    """Notes each call of a GEMM op, in compiled code too."""

    supports_higher_order_operators = True  # a checkpointed graph saves the generator's state in one

    def __init__(self):
        super().__init__()
        self.calls = []
        self.chains = []  # for each, the places of its steps among the calls
        self.chain_steps = []
        self.row_passes = {}  # by the address of their FP8

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in library.GEMMS:
            self.calls.append(schemas.gemm_call(*args))
        if op is library.gemm_chain:
            steps = schemas.chain_steps(*args)
            self.chains.append(list(range(len(self.calls), len(self.calls) + len(steps))))
            self.chain_steps.append(steps)
            one_by_one(steps, self._noted)
        result = op(*args, **(kwargs or {}))
        if op is library.row_pass_op:
            self.row_passes[result[0].data_ptr()] = schemas.row_call(*args), result[0]
        return result

    def _noted(self, call):
        self.calls.append(call)
        return empty_outputs(call)

    def in_words(self):
        """As in `rms_norm 2 swiglu fp8`: the prologue, the number of weights, the epilogue, and an FP8 output.

        `pass+` is a row pass that also stores one value for other readers.
        """

        def words(call):
            before, after = ([op.name for op, _ in call.chain.steps(stage)] for stage in ("prologue", "epilogue"))
            output = ["fp8"] if call.out_dtype == torch.float8_e4m3fn else []
            if rows := self.row_passes.get(call.x.data_ptr()):
                before = ["pass" + "+" * len(rows[0].kept)]
            return " ".join([*before, str(len(call.weights)), *after, *output])

        return [words(call) for call in self.calls]


def launches_of(run, *args, **kwargs):
    with Launches() as launches:
        result = run(*args, **kwargs)
    return result, launches.in_words()


def converted(model, **options):
    model = copy.deepcopy(model)
    fusedfp8.convert(model, **{"freeze": True, "min_features": 0} | options)
    return model


def through_the_pass(model, dynamic=False):
    """As `torch.compile(model)`, without the seconds that generating code takes."""
    return lambda *args, **kwargs: run_fused(model, args, kwargs, dynamic=dynamic)


@torch.no_grad()
def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
