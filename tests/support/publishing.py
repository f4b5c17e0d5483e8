"""Checkpoints as publishers write them, with a cast that shares no code with the product."""

import copy
import json
from typing import NamedTuple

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


def grouped(weights, inputs):
    return CHANNELS | {"config_groups": {"group_0": GROUP | {"weights": E4M3 | weights, "input_activations": inputs}}}


class Format(NamedTuple):
    config: dict
    block: tuple  # 0 stands for all rows, or all columns
    suffix: str
    input_scale: str | None = None
    list_key: str = "ignore"


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": None}
MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
PER_TENSOR = {"strategy": "tensor", "dynamic": False}
FORMATS = {
    "tensor": Format(STATIC | {"activation_scheme": "dynamic"}, (0, 0), "_scale", None, "ignored_layers"),
    "static": Format(STATIC, (0, 0), "_scale", "input_scale", "ignored_layers"),
    "static-inv": Format(
        STATIC | {"weight_block_size": None}, (0, 0), "_scale_inv", "activation_scale", "modules_to_not_convert"
    ),
    "compressed-static": Format(grouped(PER_TENSOR, E4M3 | PER_TENSOR), (0, 0), "_scale", "input_scale"),
    "modelopt": Format(MODELOPT | {"quant_method": "modelopt"}, (0, 0), "_scale", "input_scale"),
    "modelopt-file": Format(MODELOPT, (0, 0), "_scale", "input_scale", "exclude_modules"),
    "fbgemm": Format(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, 0), "_scale", None, "modules_to_not_convert"
    ),
    "weights-only": Format(grouped({"strategy": "channel"}, None), (1, 0), "_scale"),
    "mxfp8": Format(MXFP8, (1, 32), "_scale_inv", None, "ignored_layers"),
}


def stored_as(form, key, weight):
    """A weight's tensors in one of `FORMATS`, and the FP32 that they stand for."""
    weight = weight.detach().float()
    rows, columns = (step or size for step, size in zip(form.block, weight.shape[-2:]))
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    is_mx = form.block == (1, 32)
    scale = scale.log2().ceil().exp2() if is_mx else scale
    spread = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : weight.shape[-1]]
    values = (weight / spread).clamp(-448, 448).to(FP8)
    if is_mx:
        scale = (scale.log2() + 127).to(torch.uint8)
    tensors = {key: values, key + form.suffix: scale.squeeze() if form.block == (0, 0) else scale}
    if form.input_scale:
        prefix = key.removesuffix("weight") if key.endswith(".weight") else key + "_"
        tensors[prefix + form.input_scale] = torch.tensor(1e-6)  # it would clip everything
    return tensors, values.float() * spread


def publish_as(form, folder, model, tensors, left=("lm_head",)):
    config = form.config | {form.list_key: list(left)}
    publish(folder, model, tensors, config if "quant_method" in config else None)
    if "quant_method" not in config:
        settings = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": config}
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))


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
