"""Choosing, composing and launching the SM90 kernels."""
