"""`include`: layers that the rules would leave."""

import pytest
import torch
import transformers
from tiny_models import TOKENS, assert_same_bits, build, distance, frozen, logits
from torch import nn

from fusedfp8 import FusedFP8Config, FusedFP8Linear, Recipe, compare, convert, load_pretrained
from fusedfp8._cli.precompile import converted_models

TIED = pytest.mark.parametrize("tied", [False, True], ids=["apart", "tied"])


def with_head(tied, **options):
    model = build("llama", tie_word_embeddings=tied, vocab_size=128)
    assert "lm_head" in convert(model, freeze=True, include="lm_head", **options).converted
    return model


def test_it_overrules_roles_and_sizes_and_skip_overrules_it():
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in ("lm_head", "router", "small", "skipped", "other")})
    report = convert(model, include=["lm_head", "router", "s*"], skip="skipped")
    assert report.converted == ["lm_head", "router", "small"] and list(report.left) == ["skipped", "other"]


def test_what_it_cannot_take_gives_a_warning():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(16, 2)})
    with pytest.warns(UserWarning, match=r"include cannot take attention\.out_proj: .* is a subclass"):
        assert not convert(model, include="out_proj").converted
    with pytest.warns(UserWarning, match="the include pattern 'lm_haed' matches no module"):
        convert(model, include="lm_haed")
    for call in (lambda **options: convert(model, **options), FusedFP8Config):
        with pytest.raises(TypeError, match=r"^include must"):
            call(include=3)


@TIED
def test_a_frozen_head_saves_and_loads(tmp_path, tied):
    plain, model = build("llama", tie_word_embeddings=tied, vocab_size=128), with_head(tied)
    model.tie_weights()
    assert model.lm_head.frozen and torch.equal(model.model.embed_tokens.weight, plain.model.embed_tokens.weight)
    assert 0 < distance(logits(model), logits(plain)) < 0.12
    model.save_pretrained(tmp_path)
    assert_same_bits(load_pretrained(tmp_path).state_dict(), model.state_dict())
    stock = type(model).from_pretrained(
        tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert torch.equal(stock.lm_head.weight, model.lm_head.weight)


def test_a_head_that_trains_keeps_its_tie():
    convert(model := build("llama"), include="lm_head")
    assert isinstance(model.lm_head, FusedFP8Linear) and model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.tie_word_embeddings


@TIED
@pytest.mark.parametrize("stored", ["floats", "fp8"])
def test_loading_equals_converting(tmp_path, tied, stored):
    model, recipe = build("llama", tie_word_embeddings=tied, vocab_size=128), Recipe("token", "channel")
    if stored == "fp8":
        convert(model, freeze=True, recipe=recipe)
    model.save_pretrained(tmp_path)
    config = FusedFP8Config(recipe if stored == "floats" else None, include=["lm_head"])
    loaded = load_pretrained(tmp_path, quantization_config=config)
    assert_same_bits(loaded.state_dict(), with_head(tied, recipe=recipe).state_dict())
    assert not loaded.hf_quantizer.report.left and not loaded.config.tie_word_embeddings


def test_a_model_whose_config_has_other_ties_keeps_its_head(tmp_path):
    with pytest.warns(UserWarning, match="include cannot take lm_head: its weight is tied"):
        convert(model := build("zamba2"), freeze=True, include="lm_head", min_features=0)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="include cannot take lm_head: its weight is tied"):
        loaded = load_pretrained(tmp_path, quantization_config=FusedFP8Config(include="lm_head"))
    assert_same_bits(loaded.state_dict(), frozen("zamba2").state_dict())


def test_compare_and_precompile_take_the_same_layers(tmp_path):
    model = build("llama", vocab_size=128)
    result = compare(model, TOKENS, include="lm_head")
    expected = (logits(with_head(True)).argmax(-1) == logits(model).argmax(-1)).float().mean()
    assert "lm_head" in result.errors and result.top1 == expected and model.config.tie_word_embeddings
    model.save_pretrained(tmp_path)
    assert all(
        each.lm_head.frozen for each in converted_models(tmp_path, torch.bfloat16, True, None, True, ["lm_head"])
    )
