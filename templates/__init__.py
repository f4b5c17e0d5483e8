"""The CUDA core (`.cuh`) and the Jinja that composes it (`.j2`)."""
