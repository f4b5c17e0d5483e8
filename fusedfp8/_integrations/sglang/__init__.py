"""The plug-in for SGLang. It is imported only for `--quantization fusedfp8`."""
