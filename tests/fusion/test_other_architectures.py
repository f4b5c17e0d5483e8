"""Diffusion, vision, speech and encoder models: their LayerNorms are row passes, and their results stay right."""

from pydoc_data.topics import topics

import pytest
import torch
from fusing import converted, error, launches_of, through_the_pass
from torch.nn import functional as F

import fusedfp8

transformers, diffusers = pytest.importorskip("transformers"), pytest.importorskip("diffusers")
pytestmark = pytest.mark.usefixtures("fresh_compiler")
HEADS = {"attention_head_dim": 64, "num_attention_heads": 2}


def flux(samples):
    widths = {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (16, 24, 24)}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **HEADS, **widths)
    streams = torch.randn(samples, 40, 32), torch.randn(samples, 24, 32)
    return model, (*streams, torch.randn(samples, 32), torch.rand(samples), torch.randn(40, 3), torch.randn(24, 3))


def wan(samples):
    model = diffusers.WanTransformer3DModel(**HEADS, text_dim=32, freq_dim=32, ffn_dim=256, num_layers=1)
    return model, (torch.randn(samples, 16, 2, 8, 6), torch.rand(samples), torch.randn(samples, 10, 32))


def sd3(samples):
    widths = {"joint_attention_dim": 32, "caption_projection_dim": 128, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(sample_size=8, num_layers=2, pos_embed_max_size=8, **HEADS, **widths)
    return model, (
        torch.randn(samples, 16, 8, 8),
        torch.randn(samples, 10, 32),
        torch.randn(samples, 32),
        torch.rand(samples),
    )


# With how many launches take a row pass's FP8, and how many end in a gated residual.
@pytest.mark.parametrize(
    ("build", "samples", "passes", "gates"), [(flux, 2, 6, 5), (wan, 1, 4, 2), (wan, 3, 4, 2), (sd3, 2, 8, 6)]
)
@torch.no_grad()
def test_a_diffusion_transformer_fuses_its_norms_and_gates(build, samples, passes, gates):
    model, inputs = build(samples)
    fused, unfused = converted(model.eval()), converted(model, fuse=False)
    out, launches = launches_of(through_the_pass(fused), *inputs)
    exact = model(*inputs).sample
    assert error(out.sample, exact) < 1.1 * error(unfused(*inputs).sample, exact)
    assert sum(each.startswith("pass") for each in launches) == passes
    assert sum(each.endswith("1 bias fused") for each in launches) >= gates


def vit():
    # Smooth, as a photograph is.
    image = F.interpolate(torch.randn(1, 3, 7, 7), (224, 224), mode="bicubic")
    return transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), {
        "pixel_values": image
    }


def bert():
    name = "google-bert/bert-base-uncased"
    text = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"][:300], return_tensors="pt")
    return transformers.BertForMaskedLM.from_pretrained(name), {"input_ids": text.input_ids}


def whisper():
    name, seconds = "openai/whisper-tiny", torch.arange(48000) / 16000
    sound = torch.sin(2000 * seconds * (1 + seconds)).numpy()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    ids = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"][:100], return_tensors="pt").input_ids
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return model, {"input_features": features.input_features, "decoder_input_ids": ids, "use_cache": False}


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("load", "passes"), [(vit, 24), (bert, 25), (whisper, 22)])
@torch.no_grad()
def test_a_published_model_keeps_its_predictions(load, passes):
    model, inputs = load()
    exact = model(**inputs).logits
    fusedfp8.convert(model, freeze=True)
    out, launches = launches_of(through_the_pass(model), **inputs)

    def divergence(logits):
        return float(
            F.kl_div(logits.log_softmax(-1), exact.log_softmax(-1), reduction="none", log_target=True).sum(-1).mean()
        )

    fused, unfused = divergence(out.logits), divergence(model(**inputs).logits)
    print(f"{load.__name__}: KL divergence {fused:.4f}, and {unfused:.4f} without fusion")
    assert fused < min(0.1, 1.25 * unfused + 0.005)
    assert sum(each.startswith("pass") for each in launches) == passes
