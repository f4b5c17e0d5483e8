"""What each rank of `test_distributed.py` runs. It compares a parallel model with the same model on one rank."""

import copy
import os
import sys

import pytest
import torch
from rank_mesh import mesh_of_all_ranks
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedfp8

DEVICE, RANK, RANKS = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ROWS = 128  # for each rank. Shards of whole blocks are cast as they are on one rank.


def new_model(inner=512):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, inner), nn.ReLU(), nn.Linear(inner, 256)).to(DEVICE)
    assert len(fusedfp8.convert(model, min_features=0).converted) == 2
    return model, torch.randn(RANKS * ROWS, 256).to(DEVICE), torch.randn(RANKS * ROWS, 256).to(DEVICE)


def results(model, x, dy):
    model.zero_grad()
    out = model(x := x.clone().requires_grad_())
    out.backward(dy.to(out.dtype))
    found = [out, x.grad, *(each.grad for each in model.parameters() if each.requires_grad)]
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for index, (a, b) in enumerate(zip(actual, expected)):
        assert a.shape == b.shape and (a - b).norm() <= tolerance * b.norm(), (index, (a - b).norm() / b.norm())


def check_data_parallel(wrap, dtype=torch.float32, tolerance=1e-5):
    model, x, dy = new_model()
    mine, parallel = slice(RANK * ROWS, (RANK + 1) * ROWS), wrap(copy.deepcopy(model))
    for _ in range(2):  # the second step must see the new weights
        out, dx, *rest = results(copy.deepcopy(model).to(dtype), x.to(dtype), dy)
        assert_close(results(parallel, x[mine], dy[mine]), [out[mine], dx[mine], *(g / RANKS for g in rest)], tolerance)
        with torch.no_grad():
            for each in (*model.parameters(), *parallel.parameters()):
                each.mul_(-2)


def shard(model, **options):
    for each in (model[0], model[2], model):
        fully_shard(each, mesh=MESH, **options)
    return model


def check_sharded_experts():
    torch.manual_seed(0)
    layer = fusedfp8.FusedFP8Experts(4, 256, 128, bias=True).to(DEVICE)
    shapes = (RANKS, ROWS, 256), (RANKS, ROWS, 256), (RANKS, ROWS, 4)
    x, dy, scores = (torch.randn(shape).to(DEVICE) for shape in shapes)
    scores, ids = scores.topk(2)

    def gradients(module, rank):
        module.zero_grad()
        module(tokens := x[rank].clone().requires_grad_(), ids[rank], scores[rank]).backward(dy[rank])
        found = [tokens.grad, *(each.grad for each in module.parameters())]
        return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]

    apart = [gradients(layer, rank) for rank in range(RANKS)]
    means = [sum(each) / RANKS for each in zip(*apart)]
    sharded = fully_shard(copy.deepcopy(layer), mesh=MESH, reshard_after_forward=True)
    assert_close(gradients(sharded, RANK), [apart[RANK][0], *means[1:]])


def check_tensor_parallel(inner=512, frozen=False, sequence=False, compiled=False, tolerance=1e-5):
    model, x, dy = new_model(inner)
    fusedfp8.convert(model, freeze=frozen, min_features=0)
    expected = results(model, x, dy)
    ends = Shard(0) if sequence else Replicate()
    plan = {"0": ColwiseParallel(input_layouts=ends, use_local_output=False), "2": RowwiseParallel(output_layouts=ends)}
    parallelize_module(model, MESH, plan, src_data_rank=None)
    mine = slice(RANK * ROWS, (RANK + 1) * ROWS) if sequence else slice(None)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    assert_close(results(run, x[mine], dy[mine]), [expected[0][mine], expected[1][mine], *expected[2:]], tolerance)


def check_sharded_rows_and_refusals():
    model, x, dy = new_model()
    layer, expected = model[0], results(model[0], x, dy := dy.repeat(1, 2))
    for name, each in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(distribute_tensor(each, MESH, [Replicate()])))
    assert_close(
        results(layer, x := distribute_tensor(x, MESH, [Shard(0)]), distribute_tensor(dy, MESH, [Shard(0)])), expected
    )
    with pytest.raises(TypeError, match="must all be DTensors"):
        layer(x.to_local())
    with pytest.raises(ValueError, match="with DTensors, only"):
        fusedfp8.linear(x, layer.weight, epilogue=fusedfp8.epilogues.relu())
    if RANKS > 1:
        with pytest.raises(ValueError, match="shards must be whole blocks"):
            check_tensor_parallel(384, frozen=True)


if __name__ == "__main__":
    MESH = mesh_of_all_ranks(DEVICE)
    fusedfp8.set_batch_invariant(True)
    check_data_parallel(nn.parallel.DistributedDataParallel)
    check_data_parallel(shard)
    check_data_parallel(
        lambda model: shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), torch.bfloat16, 0.01
    )
    check_sharded_experts()
    for options in ({}, {"frozen": True}, {"sequence": True}, {"compiled": True}):
        check_tensor_parallel(**options)
    # Uneven shards have blocks of their own, so only FP8's error bounds the difference, and ReLU's flips.
    check_tensor_parallel(301, tolerance=0.2)
    check_sharded_rows_and_refusals()
    distributed.destroy_process_group()
    print(f"rank {RANK} agrees")
