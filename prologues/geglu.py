from fusedfp8._ops.contract import BoundOp
from fusedfp8.epilogues.geglu import geglu_exact, geglu_tanh
from fusedfp8.epilogues.gelu import pick_form

exact, tanh = geglu_exact.as_prologue(), geglu_tanh.as_prologue()


def geglu(approximate: str = "none") -> BoundOp:
    """Takes an input of width 2K: its first half gates the second."""
    return pick_form(approximate, exact, tanh)
