"""Write the files that a release's users could have stored, and the outputs that they gave.

    PYTHONPATH=<checkout of the release> python tests/released/write.py tests/released/<its version>

Run it once for each release, with the oldest supported transformers, and never rewrite a release's folder.
"""

import argparse
import json
from pathlib import Path

import interface
import programs
import torch
import transformers
from stored import MODELS, MODULES, RECIPES, TOKENS, build_mlp, build_model, build_module, call_module

import fusedfp8


def write_modules(folder):
    """Returns each module's output."""
    outputs = {}
    for kind in MODULES:
        modules = {f"frozen {recipe}": build_module(kind, recipe).freeze(False) for recipe in RECIPES}
        modules |= {f"transparent {recipe}": build_module(kind, recipe).freeze(True) for recipe in ("default", "token")}
        modules["float power_of_two"] = build_module(kind, "power_of_two")
        torch.save(modules, folder / f"{kind}_modules.pt")
        torch.save({name: module.state_dict() for name, module in modules.items()}, folder / f"{kind}_states.pt")
        outputs[kind] = {name: call_module(module) for name, module in modules.items()}
    return outputs


def write_values(folder):
    x = torch.randn(3, 144)
    tensors = {name: fusedfp8.quantize(x, recipe) for name, recipe in RECIPES.items()}
    tensors["weight"] = fusedfp8.quantize_weight(x)
    torch.save({"tensors": tensors, "recipes": RECIPES, "error": fusedfp8.CompileError("why")}, folder / "values.pt")
    return {name: tensor.dequantize() for name, tensor in tensors.items()}


def write_models(folder):
    outputs = {}
    for kind in MODELS:
        for state in ("float", "frozen"):
            model = build_model(kind, freeze=state == "frozen")
            torch.save(model, folder / f"{kind}_{state}_model.pt")
            outputs[f"{kind}_{state}"] = model(TOKENS).logits
            if state == "frozen":
                torch.save(model.state_dict(), folder / f"{kind}_state.pt")
    return outputs


def write_fused(folder):
    """Transparent and fused models, with what `convert` and `from_pretrained` leave beside them."""
    mlp = build_mlp()
    report = fusedfp8.convert(mlp, freeze=True, transparent=True, fuse=True, min_features=0)
    config = fusedfp8.FusedFP8Config(RECIPES["token"], skip=["down_proj"], min_features=8, fuse=True)
    values = {"mlp": mlp, "report": report, "config": config, "parameter": mlp[0].weight, "view": mlp[0].weight.T[3:]}
    torch.save(values, folder / "fused_values.pt")
    models = {kind: build_model(kind, transparent=True, fuse=True) for kind in (*MODELS, "llama", "gpt_oss")}
    models["loaded"] = fusedfp8.load_pretrained(folder / "finer_blocks", quantization_config=type(config)(fuse=True))
    models["loaded"].config.name_or_path = models["loaded"].name_or_path = ""  # the writer's path
    torch.save(models, folder / "fused_models.pt")
    outputs = {name: model(TOKENS).logits for name, model in models.items()}
    return outputs | {"mlp": call_module(mlp), "parameter": mlp[0].weight.clone()}


def write_checkpoints(folder):
    models = {
        "deepseek": build_model("qwen3_moe"),
        "deepseek_ue8m0_conv1d": build_model("gpt2", "power_of_two"),
        "fp8_dynamic": build_model("qwen3_moe", "token"),
        "own": build_model("qwen3_moe"),
        "finer_blocks": build_model("llama", transparent=True),
        "sharded_256": build_model("llama", "256"),
        "kept_scales": build_model("gpt2", transparent=True),
        "other_experts": build_model("gpt_oss", transparent=True),
    }
    for name, model in models.items():
        if name == "own":
            model.save_pretrained(folder / name)
        else:
            portable = name not in ("deepseek", "deepseek_ue8m0_conv1d", "fp8_dynamic")
            size = "30KB" if name.startswith("sharded") else "50GB"
            fusedfp8.save_pretrained(model, folder / name, portable=portable, max_shard_size=size)
    return {name: model(TOKENS).logits for name, model in models.items()}


def write_programs(folder):
    outputs = {}
    for name, program in programs.export_all().items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the writer's paths
        torch.export.save(program, folder / f"{name}.pt2")
        outputs[name] = programs.run(program)
    return outputs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir()
    torch.manual_seed(0)
    outputs = {"programs": write_programs(folder)}
    with torch.no_grad():
        outputs["modules"] = write_modules(folder)
        outputs["values"] = write_values(folder)
        outputs["models"] = write_models(folder)
        outputs["checkpoints"] = write_checkpoints(folder)
        outputs["fused"] = write_fused(folder)
    outputs["versions"] = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    torch.save(outputs, folder / "outputs.pt")
    (folder / "interface.json").write_text(json.dumps(interface.record(), indent=1) + "\n")


if __name__ == "__main__":
    main()
