"""Gradients. `product.py` is the place to start reading."""
