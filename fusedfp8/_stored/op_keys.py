"""The keys by which programs and pickles of formats 1 and 2 name ops."""

import hashlib
from dataclasses import replace

from .._ops.contract import FINGERPRINTS, OPS, Op, declaration, derive
from .._ops.fingerprint import fingerprint
from .._ops.keys import EARLIER_KEYS
from . import derived_ops


def _find_by_format_1_key(key: str) -> Op | None:
    """It was a digest of the declaration alone, so several functions may share it."""
    if "." in key:
        return None
    matches = {
        FINGERPRINTS[op.key].digest: op
        for op in list(OPS.values())
        if not op.interleaved and hashlib.sha256(declaration(op).encode()).hexdigest()[:16] == key
    }
    if len(matches) == 1:
        return matches.popitem()[1]
    if matches:
        keys = ", ".join(op.key for op in matches.values())
        advice = f"could be any of {keys}: define only the one that it was exported with"
    else:
        advice = "is not defined in this process: import the module that defines it, with the same name and CUDA, first"
    raise LookupError(f"the program's op {key}, which fusedfp8 0.1 stored without its name, {advice}")


def _find_by_format_2_key(key: str) -> Op | None:
    """It is today's, except that a derived op's digest covers the CUDA that was derived then."""
    prefix, _, digest = key.rpartition(".")
    for op in list(OPS.values()):
        if op.is_derived and not op.interleaved and op.key.rpartition(".")[0] == prefix:
            body, term, factor, _ = derive(op.stage, op.meaning, op.gated, op.parameters, derived_ops.trace)
            if fingerprint(op.meaning, declaration(replace(op, body=body, term=term, factor=factor))).digest == digest:
                return OPS.setdefault(key, op)
    return None


EARLIER_KEYS.extend([_find_by_format_1_key, _find_by_format_2_key])
