"""Trains one small transformer twice from one seed, in BF16 and in FP8, on the Python standard library's source.

    python examples/train.py
    python examples/train.py --fuse
    python examples/train.py --experts 8
    torchrun --nproc-per-node 8 examples/train.py

It needs matplotlib, to plot the losses.
"""

import argparse
import math
import os
import sysconfig
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, distributed, nn
from torch.nn import functional

import fusedfp8

HEAD_WIDTH, TOP_K = 64, 2


def rotate(x: Tensor) -> Tensor:
    positions, frequencies = (torch.arange(size, device=x.device) for size in (x.shape[-2], HEAD_WIDTH // 2))
    angles = positions[:, None] * 1000 ** (-2 * frequencies / HEAD_WIDTH)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Mixture(nn.Module):
    """Each token takes the `TOP_K` SwiGLU experts that a router scores highest."""

    def __init__(self, width: int, experts: int, in_fp8: bool) -> None:
        super().__init__()
        self.router, self.in_fp8 = nn.Linear(width, experts, bias=False), in_fp8
        self.experts = fusedfp8.FusedFP8Experts(experts, width, width)

    def forward(self, x: Tensor) -> Tensor:
        scores, ids = self.router(x).float().softmax(-1).topk(TOP_K)
        return self.experts(x, ids, scores) if self.in_fp8 else self.in_bf16(x, ids, scores)

    def in_bf16(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """The same weights. Every expert sees every token, which is plain, and wasteful."""
        sums = functional.linear(x, self.experts.gate_up_proj.flatten(0, 1))
        gate, up = sums.unflatten(-1, (-1, 2, self.experts.intermediate)).unbind(-2)
        weights = scores.new_zeros(gate.shape[:-1]).scatter(-1, ids, scores).to(gate.dtype)
        inner = functional.silu(gate) * up * weights[..., None]
        return inner.flatten(-2) @ self.experts.down_proj.mT.flatten(0, 1)


class Block(nn.Module):
    def __init__(self, width: int, experts: int, in_fp8: bool) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width))
        if experts:
            self.mlp.append(Mixture(width, experts, in_fp8))
        else:
            self.mlp.extend([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)])

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def read_text(device: torch.device) -> tuple[Tensor, Tensor]:
    """Bytes to train on, and those of every tenth file, held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [file for index, file in enumerate(files) if index % 10], files[::10]
    text, held_out = (bytearray().join(file.read_bytes() for file in part) for part in parts)
    return torch.frombuffer(text, dtype=torch.uint8).to(device), torch.frombuffer(held_out, dtype=torch.uint8).to(
        device
    )


def loss_on(model: nn.Module, text: Tensor, options: argparse.Namespace, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - options.length, (options.batch, 1), generator=generator, device=text.device)
    windows = text[starts + torch.arange(options.length + 1, device=text.device)].long()
    with torch.autocast(text.device.type, torch.bfloat16):
        return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1).float(), windows[:, 1:].flatten())


def train(form: str, text: Tensor, held_out: Tensor, options: argparse.Namespace) -> tuple[list[float], float]:
    """Each step's loss, and the held-out loss at the end."""
    torch.manual_seed(options.seed)
    in_fp8, fuses = form != "BF16", form == "fused FP8"
    width, rank = options.width, int(os.environ.get("RANK", 0))
    blocks = nn.Sequential(*(Block(width, options.experts, in_fp8) for _ in range(options.layers)))
    model: nn.Module = nn.Sequential(nn.Embedding(256, width), blocks, nn.RMSNorm(width), nn.Linear(width, 256))
    model.to(text.device)
    if in_fp8:
        fusedfp8.convert(blocks, min_features=0)  # it leaves the routers alone
    if fuses:
        for block in blocks:
            block.compile()  # they share one graph
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 100) * (1 + math.cos(math.pi * step / options.steps)) / 2
    )
    generator, losses = torch.Generator(text.device).manual_seed(options.seed + rank), []
    for _ in range(options.steps):
        loss = loss_on(model, text, options, generator)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())

    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # too few batches to repay another compile
        generator.manual_seed(0)
        final = torch.stack([loss_on(model, held_out, options, generator) for _ in range(options.held_out_batches)])
    return torch.stack(losses).tolist(), float(final.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"steps": 1000, "width": 512, "layers": 4, "batch": 32, "length": 256, "held-out-batches": 50, "seed": 0}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    parser.add_argument("--experts", type=int, default=0, help=f"in place of each MLP; at least {TOP_K}")
    parser.add_argument("--fuse", action="store_true", help="train a third time: in FP8, fused and compiled")
    parser.add_argument("--plot", type=Path, default=Path("losses.png"))
    options = parser.parse_args()
    if options.experts and options.experts < TOP_K:
        parser.error(f"--experts must be at least {TOP_K}")

    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # Or attention sums its gradients in any order, and runs from one seed end up to 1% apart.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    text, held_out = read_text(device)
    forms = ["BF16", "FP8", "fused FP8"] if options.fuse else ["BF16", "FP8"]
    runs = {form: train(form, text, held_out, options) for form in forms}
    if distributed.is_initialized():
        distributed.destroy_process_group()
    if os.environ.get("RANK", "0") != "0":
        return

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss", yscale="log")
    for name, (losses, final) in runs.items():
        axes.plot(losses, linewidth=0.7, alpha=0.8, label=f"{name}, held-out {final:.4f}")
        print(f"{name}: first loss {losses[0]:.4f}, held-out loss {final:.6f}")
    axes.legend()
    figure.savefig(options.plot)
    for form in forms[1:]:
        print(f"{form} against BF16: {runs[form][1] / runs['BF16'][1] - 1:+.2%}")
    print(f"The plot is in {options.plot}")


if __name__ == "__main__":
    main()
