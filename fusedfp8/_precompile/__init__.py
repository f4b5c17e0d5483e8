"""Lists the kernels that a model can need, and compiles them ahead of time."""
