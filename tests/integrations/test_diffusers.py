"""diffusers' save, load, adapters and offloading, over frozen weights."""

import pytest
import torch
from processes import run_python
from publishing import write
from safetensors.torch import load_file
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


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize("recipe", [None, fusedfp8.Recipe("token", "channel")], ids=["blocks", "channels"])
@pytest.mark.parametrize("transparent", [True, False], ids=["transparent", "raw"])
def test_a_frozen_model_saves_at_fp8_s_size_and_loads_bit_for_bit(tmp_path, recipe, transparent):
    (model := build()).save_pretrained(tmp_path / "floats")
    fusedfp8.convert(model, freeze=True, transparent=transparent, min_features=128, recipe=recipe)
    expected = denoise(model)
    assert 0 < distance(expected, denoise(build())) < NEAR
    model.save_pretrained(tmp_path, max_shard_size="50KB")  # which parts some weights from their scales
    assert size_of(tmp_path) < 0.55 * size_of(tmp_path / "floats") and "quantization_config" not in model.config
    loaded = fusedfp8.load_pretrained(tmp_path, transparent=transparent)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert [each.dtype for each in loaded.parameters()] == [each.dtype for each in model.parameters()]
    assert torch.equal(denoise(loaded), expected)


def test_a_loaded_model_is_like_a_converted_one(tmp_path):
    fusedfp8.convert(model := build(), freeze=True, min_features=128)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, torch_dtype=torch.float32, device_map="cpu")
    assert_same_bits(loaded.state_dict(), model.float().state_dict())
    loaded.bfloat16().save_pretrained(tmp_path)
    assert_same_bits(fusedfp8.load_pretrained(tmp_path).state_dict(), model.bfloat16().state_dict())
    for layer in loaded.modules():
        if isinstance(layer, fusedfp8.FusedFP8Linear):
            layer.unfreeze()
    loaded.save_pretrained(tmp_path)
    floats = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert type(floats.context_embedder) is torch.nn.Linear and distance(denoise(floats), denoise(model)) < NEAR


LOAD_A_PIPELINE = """
import sys, diffusers, pytest, torch, fusedfp8
from torch.utils._python_dispatch import TorchDispatchMode

class NoFloatMatrices(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if type(out) is torch.Tensor and out.shape == (768, 128) and not out.is_meta and "empty" not in str(op):
            assert out.itemsize == 1, op
        return out

with pytest.raises(ValueError, match="fusedfp8"):  # diffusers alone refuses it, and never misreads it
    diffusers.FluxTransformer2DModel.from_pretrained(sys.argv[1], subfolder="transformer")
with NoFloatMatrices():
    pipeline = fusedfp8.load_pretrained(sys.argv[1], **dict.fromkeys(sys.argv[2:]))
torch.save(pipeline.transformer.state_dict(), sys.argv[1] + "/state.pt")
"""


def test_a_new_process_loads_a_pipeline_in_one_call_without_the_floats(tmp_path):
    fusedfp8.convert(model := build(), freeze=True, min_features=128)
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), **absent, transformer=model).save_pretrained(
        tmp_path
    )
    run_python("-c", LOAD_A_PIPELINE, tmp_path, *absent)
    assert_same_bits(torch.load(tmp_path / "state.pt"), model.state_dict())


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("context_embedder.weight_scale_inv", None, "lacks"),
        ("context_embedder.weight_scale_inv", lambda scale: scale.repeat(2, 1), r"must be \[1, 1\]"),
        ("context_embedder.weight", lambda weight: weight.bfloat16(), "not torch.bfloat16"),
        ("x_embedder.weight", lambda weight: weight.to(torch.float8_e4m3fn), "does not name its layer"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, key, change, message):
    fusedfp8.convert(model := build(), freeze=True, min_features=128)
    model.save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "diffusion_pytorch_model.safetensors")
    tensor = tensors.pop(key)
    write(file, tensors | ({key: change(tensor)} if change else {}))
    with pytest.raises(ValueError, match=message) as error:
        fusedfp8.load_pretrained(tmp_path)
    assert key in str(error.value)


def test_a_model_with_an_adapter_is_not_saved(tmp_path):
    fusedfp8.convert(model := build(), freeze=True, min_features=128)
    model.add_adapter(peft.LoraConfig(target_modules=["to_v"]))
    with pytest.raises(ValueError, match="unload any adapter"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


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
