"""The plug-in for vLLM. It is imported only for `--quantization fusedfp8`."""
