"""When an engine agrees with transformers.

Two free runs part for good at their first near tie, so a count of equal tokens says little. Here transformers is
given the engine's tokens, and each step is judged by itself.
"""

import torch

PROMPTS = [list(range(5, 25)), [7, 3, 200], list(range(250, 100, -3))]
NEW_TOKENS = 6
# Of the logits' relative error against FP32. FP8 activations cost these models 0.03 to 0.09.
TOLERANCE = 0.12


@torch.no_grad()
def expected_logits(reference, prompt, tokens):
    return reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]


def assert_best_tokens(reference, prompt, tokens):
    """Each is transformers' choice, or nearly ties with it."""
    logits = expected_logits(reference, prompt, tokens)
    shortfall = logits.max(-1).values - logits[range(NEW_TOKENS), tokens]
    assert (shortfall < 3 * TOLERANCE * logits.std()).all(), shortfall
