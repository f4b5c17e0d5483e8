"""Our stand-ins for transformers' own layers. transformers is optional, so this is imported only on use."""
