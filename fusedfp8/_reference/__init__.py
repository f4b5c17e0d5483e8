"""The kernels' numerics in plain PyTorch: their oracle, and the path for machines without Hopper."""
