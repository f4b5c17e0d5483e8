"""From pointwise ATen ops to CUDA, for ops written only in PyTorch and for the graph pass."""
