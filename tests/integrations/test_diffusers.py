"""diffusers' save, load, adapters and offloading, over frozen weights."""

import pytest
import torch
from tiny_models import assert_same_bits, distance

import fusedfp8

diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
SIZES = dict(in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=64, num_attention_heads=2)
SIZES |= dict(joint_attention_dim=128, pooled_projection_dim=128, axes_dims_rope=(16, 24, 24))
NEAR = 0.06


def build():
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(**SIZES).bfloat16().eval()


@pytest.fixture(params=[True, False], ids=["transparent", "raw"])
def freeze(request):
    def freeze(model):
        assert fusedfp8.convert(model, freeze=True, transparent=request.param, min_features=128).converted
        return model

    return freeze


@torch.no_grad()
def denoise(model):
    torch.manual_seed(1)
    image, text, pooled = (torch.randn(*shape).bfloat16() for shape in ((1, 8, 16), (1, 4, 128), (1, 128)))
    ids = {"img_ids": torch.rand(8, 3), "txt_ids": torch.rand(4, 3)}
    return model(image, text, pooled, timestep=torch.tensor([0.5]), **ids).sample


def test_a_saved_model_loads_as_the_floats_that_it_stands_for(tmp_path, freeze):
    model = freeze(build())
    expected = denoise(model)
    assert 0 < distance(expected, denoise(build())) < NEAR
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    loaded = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert distance(denoise(loaded), expected) < NEAR
    assert_same_bits(freeze(loaded).state_dict(), model.state_dict())
    assert torch.equal(denoise(model), expected)


def test_an_adapter_loads_fuses_and_unfuses(tmp_path, freeze):
    tuned = build()
    tuned.add_adapter(peft.LoraConfig(target_modules=["to_v", "proj_mlp", "net.2"]))
    for name, each in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(each, std=1)
    tuned.save_lora_adapter(tmp_path)
    expected, model = denoise(tuned), freeze(build())
    plain = denoise(model)
    assert distance(plain, expected) > 2 * NEAR
    model.load_lora_adapter(tmp_path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert distance(denoise(model), expected) < NEAR
    model.fuse_lora()
    assert distance(denoise(model), expected) < NEAR
    model.unfuse_lora()
    model.unload_lora()
    assert distance(denoise(model), plain) < NEAR


def test_transparent_weights_are_offloaded_and_joined():
    fusedfp8.convert(model := build(), freeze=True, transparent=True, min_features=0)
    expected = denoise(model)
    assert model.dtype == torch.bfloat16
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert torch.equal(denoise(model), expected)
    model.fuse_qkv_projections()
    assert distance(denoise(model), expected) < NEAR


def test_frozen_weights_are_offloaded_to_disk(tmp_path, freeze):
    expected = denoise(model := freeze(build()))
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    assert all(torch.equal(denoise(model), expected) for _ in range(2))


def test_a_controlnet_does_not_start_from_unscaled_values(freeze):
    with pytest.raises(RuntimeError, match="unfreeze"):
        diffusers.FluxControlNetModel.from_transformer(freeze(build()), 1, 1, 64, 2)
