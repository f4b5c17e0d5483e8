from fusedfp8._ops.contract import BoundOp
from fusedfp8.epilogues.gelu import gelu_exact, gelu_tanh, pick_form

exact, tanh = gelu_exact.as_prologue(), gelu_tanh.as_prologue()


def gelu(approximate: str = "none") -> BoundOp:
    return pick_form(approximate, exact, tanh)
