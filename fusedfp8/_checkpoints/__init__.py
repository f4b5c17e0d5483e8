"""Reading and writing publishers' FP8 checkpoints. It needs transformers, so it is imported only on use."""
