"""The torch ops, which send a call to the kernels or to the reference."""
