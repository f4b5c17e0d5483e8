"""All that exists only to open what earlier releases stored. Nothing else may count on it."""

from . import gemm_ops, op_keys, pickles  # noqa: F401
