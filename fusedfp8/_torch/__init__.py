"""The torch ops, their gradients, and the public functions on top of them."""
