"""Show what FP8 would change in a transformers language model, layer by layer."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch

from .._convert.compare import LAYERS_SHOWN, compare
from .options import DTYPES, add_selection, count, has_hopper, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a float model's hub name or folder")
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--text", help="the input (default: a page of Python's language reference)")
    text.add_argument("--file", type=Path, help="a UTF-8 file that holds the input")
    parser.add_argument("--tokens", type=count, default=512, help="use at most this many of its tokens (default: 512)")
    parser.add_argument("--budget", type=float, help="also find the layers to skip for at most this KL divergence")
    add_selection(parser)
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="of the model (default: its checkpoint's)")
    parser.add_argument(
        "--layers", type=count, default=LAYERS_SHOWN, help="how many of the worst to list (default: 10)"
    )


def run(options: argparse.Namespace) -> None:
    import transformers

    from .._checkpoints.files import locate, read_blueprint

    if options.budget is not None and not options.budget >= 0:
        raise ValueError(f"--budget must be 0 or more, not {options.budget}")
    text = options.file.expanduser().read_text("utf-8") if options.file else options.text
    source = locate(options.model)
    blueprint = read_blueprint(source)
    if blueprint.scheme:
        raise ValueError(f"{source} is in FP8 already: name the float model that it was made from")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(topics["execmodel"] if text is None else text, return_tensors="pt", verbose=False).input_ids
    longest = getattr(blueprint.config.get_text_config(), "max_position_embeddings", None) or options.tokens
    tokens = tokens[:, : min(options.tokens, longest)]
    if not tokens.numel():
        raise ValueError("the input must have at least one token")

    device = torch.device("cuda" if has_hopper() else "cpu")
    model = blueprint.model_class.from_pretrained(source, config=blueprint.config, dtype=DTYPES.get(options.dtype))
    inputs = {"input_ids": tokens.to(device)}
    if model.config.is_encoder_decoder:
        inputs["labels"] = inputs["input_ids"]
    result = compare(model.to(device), **inputs, budget=options.budget, **selection(options))
    print(f"{source}, in {model.dtype}, on {tokens.numel()} tokens")
    print(result.describe(options.layers))
