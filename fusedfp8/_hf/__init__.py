"""What depends on transformers. It is an optional extra, so this is imported only on use."""

from .save import take_over_save_pretrained

take_over_save_pretrained()
