"""What each of two CPU ranks runs: transparent weights under DDP and FSDP2, and transformers' tensor parallelism."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import ALL_EXPERTS, TOKENS, assert_same_bits, build, distance, logits
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import fusedfp8

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
BF16 = torch.bfloat16
EXPERTS = "model.layers.*.mlp.experts"
CUT_EXPERTS = {
    "tp_plan": {
        f"{EXPERTS}.gate_up_proj": "packed_colwise",
        f"{EXPERTS}.down_proj": "rowwise",
        EXPERTS: "moe_tp_experts",
    }
}


def new_model(inner=301, seed=0, transparent=True, dtype=torch.float32):
    """Only the first layer trains. Shards cut the others' blocks, and are uneven."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, inner, False), nn.Linear(inner, 256, False)).to(dtype)
    fusedfp8.convert(model, freeze=True, transparent=transparent, min_features=0, skip="0")
    return model


def shard(model, **options):
    for each in (model[1], model):
        fully_shard(each, mesh=MESH, **options)
    return model


def check_fsdp(dtype):
    whole, x = new_model().to(dtype), torch.randn(16, 256).to(dtype)
    model = shard(new_model(), mp_policy=MixedPrecisionPolicy(dtype))
    assert model[1].weight.to_local().fp8_data.untyped_storage().nbytes() == 151 * 256
    assert torch.equal(model[1].weight.full_tensor(), new_model()[1].weight)
    for seed in (1, 2):
        for each in (model, whole):
            each.zero_grad()
            each(x).backward(x)
        assert distance(model[0].weight.grad.full_tensor(), whole[0].weight.grad) < 1e-5
        assert torch.equal(model(x), whole(x))
        model.reshard()
        other = new_model(seed=seed)
        state = {key: each for key, each in other.state_dict().items() if not key.startswith("0.")}
        whole.load_state_dict(state, strict=False)
        if seed == 1:
            model.load_state_dict(state, strict=False)
        else:
            model.load_state_dict(shard(other).state_dict() | dict(model[0].named_parameters("0")))
    assert torch.equal(model(x), whole(x))
    model.reshard()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        model[1].weight.mul_(2)


def check_fsdp_checkpoints():
    source, x = shard(new_model()), torch.randn(16, 256)
    with torch.device("meta"):
        model = shard(new_model())
    set_model_state_dict(model.to_empty(device="cpu"), get_model_state_dict(source))
    assert torch.equal(model(x), source(x))
    state = get_model_state_dict(model, options=StateDictOptions())
    assert_same_bits(
        {"rows": state["1.weight"].to_local()}, {"rows": new_model(transparent=False)[1].weight.chunk(2)[RANK]}
    )


def check_raw_weights_refuse_a_policy():
    model = shard(new_model(transparent=False), mp_policy=MixedPrecisionPolicy(BF16))
    with pytest.raises(TypeError, match="transparent=True"):
        model(torch.randn(16, 256))


def check_ddp_and_broadcast():
    model, expected, x = new_model(seed=RANK), new_model(), torch.randn(16, 256)
    parallel = nn.parallel.DistributedDataParallel(model)
    parallel(x).sum().backward()
    assert distance(parallel(x), expected(x)) < 1e-3
    layer = new_model(seed=RANK, dtype=BF16)[1]
    distributed.broadcast(layer.weight.data, 0)
    assert_same_bits(layer.state_dict(), new_model(dtype=BF16)[1].state_dict())


def check_torch_s_tensor_parallelism():
    whole, x = new_model(512), torch.randn(16, 256)
    plan = {"1": ColwiseParallel(), "2": RowwiseParallel()}
    assert distance(parallelize_module(copy.deepcopy(whole), MESH, plan)(x), whole(x)) < 1e-3


def load_in_parallel(folder, recipe=None, **plan):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=fusedfp8.FusedFP8Config(recipe, min_features=0),
        distributed_config=DistributedConfig(tp_size=2, **plan),
    )


def stored(model, name):
    model.save_pretrained(FOLDER / name)
    distributed.barrier()
    return FOLDER / name


def check_transformers_tensor_parallelism(kind, recipe=None, whole_blocks=True, plan=None, **sizes):
    whole = build(kind, **sizes)
    floats = stored(whole, "floats")
    fusedfp8.convert(whole, freeze=True, recipe=recipe, min_features=0)
    fp8 = stored(whole, "fp8")
    for folder in (floats, fp8) if whole_blocks else (floats,):
        model = load_in_parallel(folder, recipe, **plan or {})
        weight = next(each for name, each in model.named_parameters() if "down_proj" in name)
        assert weight.dtype == BF16 and 2 * weight.to_local().numel() == weight.numel()
        assert weight.to_local().fp8_data.dtype == torch.float8_e4m3fn
        # Where each rank has scales of its own, for weights or tokens, only FP8's error bounds the difference.
        bound = 0.04 if whole_blocks and recipe is None else 0.12
        assert distance(logits(model), logits(whole)) < bound, distance(logits(model), logits(whole))
        assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)
    if not whole_blocks:
        with pytest.raises(ValueError, match="shards must be whole blocks"):
            load_in_parallel(fp8, **plan or {})
    distributed.barrier()
    return model


def check_gradients_and_reloads(model, **sizes):
    newer = build("llama", **sizes, initializer_range=0.05)
    source, weights = (
        load_in_parallel(stored(newer, "newer")),
        [key for key in newer.state_dict() if "proj.weight" in key],
    )
    model.load_state_dict({key: newer.state_dict()[key] for key in weights}, strict=False)
    for key in weights:
        assert torch.equal(model.get_parameter(key).full_tensor(), source.get_parameter(key).full_tensor())
    model.load_state_dict(source.state_dict())
    assert torch.equal(logits(model), logits(source))
    fusedfp8.convert(newer, freeze=True, min_features=0)
    for each in (model, newer):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert distance(*(each.model.layers[0].input_layernorm.weight.grad for each in (model, newer))) < 0.15
    with pytest.raises(ValueError, match="is sharded"):
        model.save_pretrained(FOLDER / "refused")


if __name__ == "__main__":
    MESH = init_device_mesh("cpu", (2,))
    check_fsdp(torch.float32)
    check_fsdp(BF16)
    check_fsdp_checkpoints()
    check_raw_weights_refuse_a_policy()
    check_ddp_and_broadcast()
    check_torch_s_tensor_parallelism()
    check_gradients_and_reloads(
        check_transformers_tensor_parallelism("llama", intermediate_size=512), intermediate_size=512
    )
    check_transformers_tensor_parallelism("llama", whole_blocks=False)
    check_transformers_tensor_parallelism("llama", fusedfp8.Recipe("token", "channel"))
    check_transformers_tensor_parallelism("mixtral", plan=CUT_EXPERTS, intermediate_size=256, **ALL_EXPERTS)
    check_transformers_tensor_parallelism("mixtral", whole_blocks=False, plan=CUT_EXPERTS, **ALL_EXPERTS)
    check_transformers_tensor_parallelism(
        "mixtral", plan={"enable_expert_parallel": True}, intermediate_size=200, **ALL_EXPERTS
    )
    distributed.destroy_process_group()
    print(f"rank {RANK} agrees")
