"""What depends on transformers. It is an optional extra, so this is imported only on use."""
