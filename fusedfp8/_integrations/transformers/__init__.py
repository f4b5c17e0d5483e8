"""transformers' loading and saving. It is an optional extra, so only `pretrained` imports without it."""
