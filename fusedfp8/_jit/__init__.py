"""From templates to a loaded kernel: Jinja, NVRTC, the disk cache and the driver."""
