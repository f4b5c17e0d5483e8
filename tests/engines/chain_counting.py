"""Notes the chains that an engine's layers call."""

import functools

from fusedfp8._torch_ops import library


@functools.cache
def counting_chains():
    """A list that gains a line, such as "1024x256, 256x512", with each."""
    seen, chain = [], library.chain

    def noted(steps):
        seen.append(", ".join("x".join(map(str, step.weight.shape)) for step in steps))
        return chain(steps)

    library.chain = noted
    return seen
