"""`compare`, and its command."""

import copy
import re
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from tiny_models import ALL_EXPERTS, RAGGED, TOKENS, assert_same_bits, build, distance, frozen, logits, on_devices
from torch import nn

from fusedfp8 import FusedFP8Linear, Recipe, compare, convert
from fusedfp8._cli.main import main

MODELS = [("llama", {}), ("gpt2", {}), ("qwen3_moe", RAGGED | ALL_EXPERTS)]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def change(expected, found):
    expected, found = (each.double().log_softmax(-1) for each in (expected, found))
    kl = (expected.exp() * (expected - found)).sum(-1).mean()
    return pytest.approx((float(kl), float((expected.argmax(-1) == found.argmax(-1)).double().mean())), rel=0.01)


@on_devices(
    ("kind", "sizes", "recipe"),
    [(*model, recipe) for model in MODELS for recipe in (None, Recipe("token", "channel"))],
    [("llama", {}, None)],
)
def test_it_measures_what_convert_does(kind, sizes, recipe, device):
    model = build(kind, **sizes).to(device)
    result, expected = compare(model, TOKENS.to(device), recipe=recipe, min_features=0), logits(model)
    report = convert(model, freeze=True, recipe=recipe, min_features=0)
    assert (result.kl, result.top1) == change(expected, logits(model)) and result.skip == []
    assert sorted(result.errors) == sorted(report.converted)
    assert list(result.errors.values()) == sorted(result.errors.values(), reverse=True)


@torch.no_grad()
def test_a_layer_s_error_is_its_own_on_the_real_input():
    model, x = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 128)), torch.randn(9, 128)
    model[1].weight[0, 0], model[0].weight[0], model[0].bias[0] = 1e5, 0, 0  # an outlier that the input never meets
    result = compare(model, x, min_features=0)
    assert next(iter(result.errors)) == "1" and "1" in str(result).splitlines()[2]
    for index, layer in enumerate(model):
        given = model[:index](x)
        assert result.errors[str(index)] == pytest.approx(
            distance(FusedFP8Linear.from_linear(layer)(given), layer(given))
        )


@pytest.mark.parametrize("share", [2, 0.5, 0.1, 0])
def test_the_skip_list_meets_the_budget(share):
    model = build("llama", torch.float32)
    expected, budget = logits(model), share * compare(model, TOKENS).kl
    result = compare(model, input_ids=TOKENS, budget=budget)
    report = convert(model, freeze=True, skip=result.skip)
    assert result.with_skip == change(expected, logits(model)) and result.with_skip.kl <= budget
    assert (bool(result.skip), bool(report.converted)) == (share < 1, share > 0)
    assert f"skip={result.skip}" in str(result)


def test_the_model_and_its_inputs_are_unchanged():
    model = build("qwen3_moe", attention_dropout=0.5)
    cache = model(TOKENS).past_key_values
    expected, before = compare(model, TOKENS, past_key_values=cache), copy.deepcopy(model.train())
    parameters, random_state = list(model.parameters()), torch.get_rng_state()
    assert compare(model, TOKENS, past_key_values=cache) == expected and cache.get_seq_length() == 12
    with pytest.raises(IndexError):
        compare(model, TOKENS + 1000)
    assert_same_bits(model.state_dict(), before.state_dict())
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), random_state)
    for now, then in zip(model.modules(), before.modules(), strict=True):
        assert type(now) is type(then) and vars(now).keys() == vars(then).keys()
        assert now.training and not now._forward_hooks


@torch.no_grad()
def test_a_model_that_has_run_compiled_is_measured(fresh_compiler):
    model, x = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).eval(), torch.randn(4, 128)
    expected = compare(model, x, min_features=0)
    model.compile(backend="eager")
    model(x)
    assert compare(model, x, min_features=0) == expected and expected.kl > 0


def test_padding_does_not_count():
    model, mask = build("llama", torch.float32), torch.ones_like(TOKENS)
    mask[:, 7:] = 0
    assert compare(model, TOKENS, attention_mask=mask).kl == pytest.approx(compare(model, TOKENS[:, :7]).kl, rel=0.01)


def test_a_bad_argument_is_named():
    for arguments in ({"budget": -1}, {"budget": float("nan")}, {"skip": 3}, {"recipe": "block"}):
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} must"):
            compare(build("llama"), TOKENS, **arguments)
    for model, options in ((frozen("llama"), {}), (build("llama"), {"min_features": 1024}), ("gpt2", {})):
        with pytest.raises((TypeError, ValueError), match=r"^model must"):
            compare(model, TOKENS, **options)


def test_the_command_refuses_what_it_cannot_compare(tmp_path, capsys):
    frozen("llama").save_pretrained(tmp_path)
    for arguments, message in (([], "in FP8 already"), (["--budget", "-1"], "--budget must")):
        with pytest.raises(SystemExit):
            main(["compare", str(tmp_path), *arguments])
        assert message in capsys.readouterr().err


@pytest.mark.hub
def test_the_command_on_smollm2(capsys):
    main(["compare", SMOLLM2, "--tokens", "32", "--dtype", "fp32", "--layers", "3"])
    out = capsys.readouterr().out
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(topics["execmodel"], return_tensors="pt").input_ids
    result = compare(model.to("cuda" if torch.cuda.is_available() else "cpu"), tokens[:, :32].to(model.device))
    assert len(result.errors) == 210 and 0 < result.kl < 0.1 and result.describe(3) in out
    assert len(re.findall(r"model\.layers", out)) == 3
