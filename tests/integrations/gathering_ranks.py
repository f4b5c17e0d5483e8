"""What each rank runs to compare `gather_in_fp8` with FSDP2's ordinary path."""

import contextlib
import copy
import os
import sys

import pytest
import torch
from oracle import assert_same_bits
from rank_mesh import mesh_of_all_ranks
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedfp8
from fusedfp8 import FusedFP8Linear, FusedFP8MLP, cast_once, gather_in_fp8

DEVICE, RANK, RANKS = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def new_model(inner=512):
    torch.manual_seed(0)
    return nn.Sequential(FusedFP8Linear(256, inner), nn.ReLU(), FusedFP8Linear(inner, 256, False)).to(DEVICE)


def shard(model, **options):
    for each in (*(layer for layer in model if list(layer.parameters())), model):
        fully_shard(each, mesh=MESH, **options)
    return model


def tokens(seed):
    return torch.randn(40, 256, generator=torch.Generator().manual_seed(seed * RANKS + RANK)).to(DEVICE)


def train(model, run=None, scope=contextlib.nullcontext):
    """Two steps of two micro-batches, an evaluation, and the state dict."""
    optimizer, results = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True), []
    for step in range(2):
        with scope(model):
            for batch in range(2):
                out = (run or model)(x := tokens(2 * step + batch).requires_grad_())
                out.backward(out.detach())
                results += out.detach(), x.grad
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        results.append(model(tokens(9)))
    return results + [getattr(each, "_local_tensor", each) for each in model.state_dict().values()]


def assert_all_same(actual, expected):
    for each in zip(actual, expected, strict=True):
        assert type(each[0]) is torch.Tensor
        assert_same_bits(*each)


def check_bits(model, names, prepare=lambda model: None, **options):
    ordinary, gathering = shard(copy.deepcopy(model), **options), shard(model, **options)
    assert gather_in_fp8(gathering) == names
    assert_all_same(train(gathering, prepare(gathering)), train(ordinary, prepare(ordinary)))


def compile_layers(model):
    for layer in model:
        layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")


class SentBytes(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" and "allgather" in op.name():
            self.count += args[1].nbytes
        return op(*args, **(kwargs or {}))


def bytes_sent(model):
    with SentBytes() as sent:
        model(tokens(0)).sum().backward()
    return sent.count


def check_bytes_also_after_loading():
    weights, scales, bias = 2 * 256 * 512, 2 * 2 * 4, 512
    ordinary = shard(new_model(), mp_policy=MIXED)
    gathering = shard(new_model().to("meta"), mp_policy=MIXED)
    gather_in_fp8(gathering)
    gathering.to_empty(device=DEVICE)
    for assign in (True, False):
        gathering.load_state_dict(copy.deepcopy(ordinary.state_dict()), assign=assign)
        # Each rank sends its half, for the forward pass and again for the backward one.
        assert bytes_sent(ordinary) == 2 * weights + 2 * bias
        assert bytes_sent(gathering) == weights + 4 * scales + 2 * bias
    assert_all_same(train(gathering), train(ordinary))


def check_refusals():
    with pytest.raises(TypeError, match="must have been through fully_shard"):
        gather_in_fp8(new_model())
    model = shard(new_model())
    with pytest.raises(TypeError, match="under FSDP2, use gather_in_fp8"):
        cast_once(model).__enter__()
    with pytest.raises(ValueError, match="skip must list names"):
        gather_in_fp8(model, skip=["3"])
    assert gather_in_fp8(model, skip=["0"]) == ["2.weight"]
    for layer in (model[0], model[2]):
        layer.register_forward_pre_hook(lambda layer, _: [layer.weight.norm(), None][1])
    with pytest.raises(RuntimeError, match=r"has no floats for .*`skip`"):
        model(tokens(0))
    with pytest.raises(RuntimeError, match="before the model's first forward pass"):
        gather_in_fp8(model)


def check_ddp_with_cast_once():
    ordinary, once = (nn.parallel.DistributedDataParallel(new_model()) for _ in range(2))
    assert_all_same(train(once, scope=cast_once), train(ordinary))


if __name__ == "__main__":
    MESH = mesh_of_all_ranks(DEVICE)
    fusedfp8.set_batch_invariant(True)
    BOTH = ["0.weight", "2.weight"]
    check_bits(new_model(), BOTH, mp_policy=MIXED)
    if DEVICE == "cpu" or RANKS > 1:
        check_bits(new_model(), BOTH, reshard_after_forward=False)
        check_bits(new_model(), BOTH, compile_layers, mp_policy=MIXED)
        check_bits(new_model(), BOTH, lambda model: lambda x: checkpoint(model, x, use_reentrant=True))
        check_bits(new_model(301), ["2.weight"] if RANKS > 1 else BOTH)
        check_bits(nn.Sequential(FusedFP8MLP(256, 128)), ["0.gate_up", "0.down"], mp_policy=MIXED)
        tied = new_model(256)
        tied[2].weight = tied[0].weight
        assert gather_in_fp8(fully_shard(tied, mesh=MESH)) == []
    if RANKS > 1:
        check_bytes_also_after_loading()
        check_ddp_with_cast_once()
    check_refusals()
    distributed.destroy_process_group()
    print(f"rank {RANK} agrees")
