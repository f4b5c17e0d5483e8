"""Frozen weights: FP8 that acts as the floats that it stands for."""
