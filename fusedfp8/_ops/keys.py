"""From a key, which is how a torch op or a pickle names an op, back to the op."""

import copyreg
from collections.abc import Callable

from .contract import OPS, Op
from .formula_ops import op_of_key

# `_stored` adds the ways in which earlier releases made keys.
EARLIER_KEYS: list[Callable[[str], Op | None]] = []


def find_op(key: str) -> Op:
    """The op behind a key, which may come from another process. It never guesses between two."""
    if key in OPS:
        return OPS[key]
    if "=" in key:
        return op_of_key(key)
    for find in EARLIER_KEYS:
        if op := find(key):
            return op
    stage, name = key.split(".")[:2]
    if "~" in key:
        advice = "was one of two that differed only in state of their own: define it once, and export the program again"
    elif any(each.startswith(f"{stage}.{name}.") for each in list(OPS)):
        advice = (
            "differs from the one defined here, in its CUDA, its PyTorch function or a value that the function reads: "
            "define it as it was, or export the program again"
        )
    else:
        advice = "is not defined in this process: import the module that defines it first"
    raise LookupError(f"the program's {stage} {name} ({key}) {advice}")


copyreg.pickle(Op, lambda op: (find_op, (op.key,)))
