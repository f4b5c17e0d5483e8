"""A training step of a layer whose experts are spread over the ranks, checked against one rank that has them all.

    torchrun --nproc-per-node 2 examples/expert_parallel.py

Each rank sends its tokens to their experts' ranks, runs `grouped_linear` on what it receives, and sends that back.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.distributed.nn.functional import all_to_all_single

import fusedfp8
from fusedfp8 import epilogues, grouped_linear

TOKENS, EXPERTS_PER_RANK, HIDDEN, INTERMEDIATE, TOP_K = 300, 4, 256, 128, 2

# Takes rows that are sorted by expert, how many each expert has, and the two stacks.
Experts = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def local_experts(rows: Tensor, counts: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    offsets = counts.cumsum(0)
    inner = grouped_linear(rows, gate_up, offsets, epilogue=epilogues.swiglu(), out_dtype=torch.float8_e4m3fn)
    out = grouped_linear(inner, down, offsets)
    assert isinstance(out, Tensor)
    return out


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Its backward pass is the same exchange the other way."""
    return all_to_all_single(rows.new_empty(sum(received), rows.shape[1]), rows, received, sent)  # type: ignore[no-any-return,no-untyped-call]


def spread_experts(rows: Tensor, counts: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """`counts` are for all ranks' experts, and the stacks hold only this rank's."""
    arriving = torch.empty_like(counts)
    distributed.all_to_all_single(arriving, counts)
    counts, arriving = counts.view(-1, len(down)), arriving.view(-1, len(down))  # by rank, then by its expert
    sent, received = counts.sum(1).tolist(), arriving.sum(1).tolist()  # the exchange needs its sizes on the host

    # Rows arrive rank by rank. A stable sort leaves each expert's in the order that one rank would have.
    experts = torch.arange(len(down), device=rows.device).repeat(len(arriving))
    order = experts.repeat_interleave(arriving.flatten(), output_size=sum(received)).argsort(stable=True)
    results = local_experts(exchange(rows, sent, received)[order], arriving.sum(0), gate_up, down)
    return exchange(results[order.argsort()], received, sent)


def step(experts: Experts, count: int, ids: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The layer's output, and the gradients of x, the routing weights and the two stacks. `count` is of all experts."""
    x, scores, gate_up, down = leaves = [each.detach().requires_grad_() for each in inputs]
    order = ids.flatten().argsort(stable=True)
    rows = experts(x.repeat_interleave(TOP_K, 0)[order], ids.flatten().bincount(minlength=count), gate_up, down)
    out = (rows[order.argsort()].unflatten(0, ids.shape) * scores[..., None]).sum(1)
    return [out, *torch.autograd.grad(out, leaves, dy)]


def main() -> None:
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus))
    # NCCL needs a GPU for each rank.
    distributed.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    fusedfp8.set_batch_invariant(True)  # so that the bits can be compared

    torch.manual_seed(0)  # every rank makes the whole problem, and takes its share of each tensor
    tokens, count = ranks * TOKENS, ranks * EXPERTS_PER_RANK
    scores, ids = torch.randn(tokens, count).softmax(-1).topk(TOP_K)
    x, dy = torch.randn(2, tokens, HIDDEN)
    stacks = (torch.randn(count, *shape) / 16 for shape in ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)))
    whole = [ids.to(device), *(each.to(device, torch.bfloat16) for each in (dy, x, scores, *stacks))]

    found = step(spread_experts, count, *(each.chunk(ranks)[rank] for each in whole))
    expected = step(local_experts, count, *whole)
    difference = max(float((a - b.chunk(ranks)[rank]).detach().abs().max()) for a, b in zip(found, expected))
    print(f"rank {rank}: the output and the gradients differ from one rank's by at most {difference}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
