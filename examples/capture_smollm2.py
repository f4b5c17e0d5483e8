"""Capture the weights and inputs of one SmolLM2-135M-Instruct block's seven projections, on real text.

    python examples/capture_smollm2.py [FILE]

The file maps each projection's name to its BF16 `weight` [N, K] and `input` [tokens, K].
"""

import argparse
import functools
import uuid
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# This block makes the first token's massive activations, so it is the hardest one to cast.
BLOCK = 11
DEFAULT_FILE = Path(__file__).resolve().parent.parent / "captured" / "smollm2.pt"

# The Gettysburg Address.
TEXT = """\
Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, and \
dedicated to the proposition that all men are created equal.

Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived and so dedicated, \
can long endure. We are met on a great battle-field of that war. We have come to dedicate a portion of that field, as \
a final resting place for those who here gave their lives that that nation might live. It is altogether fitting and \
proper that we should do this.

But, in a larger sense, we can not dedicate -- we can not consecrate -- we can not hallow -- this ground. The brave \
men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. The world \
will little note, nor long remember what we say here, but it can never forget what they did here. It is for us the \
living, rather, to be dedicated here to the unfinished work which they who fought here have thus far so nobly \
advanced. It is rather for us to be here dedicated to the great task remaining before us -- that from these honored \
dead we take increased devotion to that cause for which they gave the last full measure of devotion -- that we here \
highly resolve that these dead shall not have died in vain -- that this nation, under God, shall have a new birth of \
freedom -- and that government of the people, by the people, for the people, shall not perish from the earth.
"""


@torch.no_grad()
def capture() -> dict[str, dict[str, torch.Tensor]]:
    # FP32, because many CPUs are slow in BF16. The weights are stored in BF16, so narrowing them again is exact.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    captured = {}

    def record(name: str, layer: nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        captured[name] = {"weight": layer.weight.bfloat16(), "input": inputs[0][0].bfloat16()}

    for name, layer in model.model.layers[BLOCK].named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(functools.partial(record, name.split(".")[-1]))
    model.model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return captured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default=DEFAULT_FILE)
    file = parser.parse_args().file
    captured = capture()
    file.parent.mkdir(parents=True, exist_ok=True)
    # Parallel test workers may capture at once, and none may read half a file.
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    torch.save(captured, draft)
    draft.replace(file)
    for name, each in captured.items():
        print(f"{name:10} weight {list(each['weight'].shape)}, input {list(each['input'].shape)}")
    print(f"Wrote {file}")


if __name__ == "__main__":
    main()
