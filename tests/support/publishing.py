"""Checkpoints as publishers write them, with a cast that shares no code with the product."""

import copy
import json

import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E4M3 = {"type": "float", "num_bits": 8, "symmetric": True}
GROUP = {
    "targets": ["Linear"],
    "weights": E4M3 | {"strategy": "channel"},
    "input_activations": E4M3 | {"strategy": "token", "dynamic": True},
}
CHANNELS = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": GROUP}}


def cast(weight, scheme):
    """Values, scales, and the floats that they stand for."""
    weight = weight.detach().float()
    rows, columns = (1, weight.shape[-1]) if "config_groups" in scheme else (128, 128)
    amax = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scale = amax / 448
    spread = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[
        ..., : weight.shape[-2], : weight.shape[-1]
    ]
    values = (weight / spread).clamp(-448, 448).to(FP8)
    return values, scale, (values.float() * spread).bfloat16()


def quantized(tensors, is_fp8, scheme=BLOCKS):
    result, suffix = dict(tensors), "_scale" if "config_groups" in scheme else "_scale_inv"
    for key in filter(is_fp8, tensors):
        result[key], result[key + suffix], _ = cast(tensors[key], scheme)
    return result


def write(file, tensors):
    save_file({key: each.contiguous().clone() for key, each in tensors.items()}, file, {"format": "pt"})


def publish(folder, model, tensors, scheme=BLOCKS, **settings):
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": scheme} | settings))
    write(folder / "model.safetensors", tensors)


def apart(tensors):
    """With each expert's matrices under keys of their own."""
    result = {}
    for key, tensor in tensors.items():
        prefix, _, leaf = key.rpartition(".")
        if tensor.ndim != 3 or not prefix.endswith(".experts"):
            result[key] = tensor
            continue
        names = ["down_proj"] if leaf == "down_proj" else ["gate_proj", "up_proj"]
        for expert, matrix in enumerate(tensor):
            result |= {f"{prefix}.{expert}.{name}.weight": part for name, part in zip(names, matrix.chunk(len(names)))}
    return result
