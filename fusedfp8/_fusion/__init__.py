"""Fusion for converted models. `graph_pass.py` is the place to start reading."""
