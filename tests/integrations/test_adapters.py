"""peft over frozen weights, and models that read a layer's weight for themselves."""

import copy

import pytest
import torch
import transformers
from tiny_models import ALL_EXPERTS, SIZES, TOKENS, build, distance, logits, on_devices
from torch import nn

import fusedfp8

peft = pytest.importorskip("peft")
NEAR = 0.15  # FP8 against float, through a whole tiny model
TARGETS = {"target_modules": ["v_proj", "down_proj"]}


@pytest.fixture(params=[True, False], ids=["transparent", "raw"])
def freeze(request):
    def freeze(model):
        fusedfp8.convert(model, freeze=True, transparent=request.param, min_features=0)
        return model

    return freeze


def save_adapter(folder, model, **settings):
    """One that matters, made on the float model. Gives the logits with it."""
    plain = logits(model)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, **settings)).eval()
    for name, each in tuned.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(each, std=0.1)
    tuned.save_pretrained(folder)
    assert distance(plain, logits(tuned)) > 2 * NEAR
    return logits(tuned)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("route", ["wrap", "wrap_then_freeze", "load_adapter"])
def test_a_stored_adapter_loads_by_each_route(tmp_path, freeze, route, use_dora, device):
    expected, model = save_adapter(tmp_path, build("llama"), **TARGETS, use_dora=use_dora), build("llama").to(device)
    if route == "wrap":
        model = peft.PeftModel.from_pretrained(freeze(model), tmp_path)
    elif route == "wrap_then_freeze":
        model = freeze(peft.PeftModel.from_pretrained(model, tmp_path))
    else:
        freeze(model).load_adapter(tmp_path)
    assert distance(logits(model.eval()), expected) < NEAR


@pytest.mark.parametrize("add", [peft.get_peft_model, lambda model, config: model.add_adapter(config) or model])
def test_a_new_adapter_is_the_float_model_s(freeze, add):
    adapters = []
    for model in (build("llama"), freeze(build("llama"))):
        torch.manual_seed(1)
        model = add(model, peft.LoraConfig(**TARGETS))
        adapters.append({name: each for name, each in model.named_parameters() if each.requires_grad})
    assert adapters[0] and adapters[0].keys() == adapters[1].keys()
    assert all(torch.equal(adapters[1][name], each) for name, each in adapters[0].items())


@pytest.mark.parametrize("safe_merge", [False, True])
@on_devices(
    ("kind", "settings"),
    [("llama", TARGETS), ("llama", TARGETS | {"use_dora": True}), ("gpt2", {"target_modules": ["c_proj"]})],
    [("llama", TARGETS)],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_merging_casts_the_sum(tmp_path, freeze, kind, settings, safe_merge, device):
    expected, model = save_adapter(tmp_path, build(kind), **settings), freeze(build(kind).to(device))
    plain, keys = logits(model), list(model.state_dict())
    tuned = peft.PeftModel.from_pretrained(model, tmp_path)
    tuned.merge_adapter()
    tuned.unmerge_adapter()
    with tuned.disable_adapter():
        assert distance(logits(tuned), plain) < NEAR
    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert list(merged.state_dict()) == keys and distance(logits(merged), expected) < NEAR
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(fusedfp8.load_pretrained(tmp_path / "merged", device=device)), logits(merged))


@on_devices(
    ("size", "targets"),
    [(size, targets) for size in (384, 328) for targets in (["gate_up_proj", "down_proj"], ["gate_up_proj"])],
    [(384, ["gate_up_proj"])],
)
def test_lora_on_experts(tmp_path, freeze, size, targets, device):
    sizes = ALL_EXPERTS | {"moe_intermediate_size": size, "mlp_only_layers": []}
    settings = {"target_modules": [], "target_parameters": [f"experts.{each}" for each in targets]}
    expected = save_adapter(tmp_path, build("qwen3_moe", **sizes), **settings)
    tuned = peft.PeftModel.from_pretrained(freeze(build("qwen3_moe", **sizes).to(device)), tmp_path)
    assert all(distance(logits(tuned), expected) < NEAR for _ in range(2))
    merged = tuned.merge_and_unload()
    assert merged.model.layers[0].mlp.experts.frozen and distance(logits(merged), expected) < NEAR


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(**TARGETS, use_dora=True),
        lambda: peft.LoraConfig(**TARGETS, init_lora_weights="pissa"),
        lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]),
        lambda: peft.LoHaConfig(**TARGETS),
    ],
    ids=["dora", "pissa", "ia3", "loha"],
)
def test_an_adapter_starts_at_the_base_model_and_trains(freeze, config):
    model = peft.prepare_model_for_kbit_training(freeze(build("llama")))
    plain = logits(model)
    tuned = peft.get_peft_model(model, config())
    assert distance(logits(tuned), plain) < NEAR
    before = tuned(TOKENS, labels=TOKENS).loss
    before.backward()
    torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], lr=3e-3).step()
    assert tuned(TOKENS, labels=TOKENS).loss < before
    assert tuned.base_model.model.model.layers[0].mlp.down_proj.base_layer.frozen


@pytest.mark.parametrize("trained", ["down_proj", "mlp"])
@pytest.mark.parametrize("freezes_first", [True, False])
def test_modules_to_save_load_and_train_as_floats(tmp_path, freeze, trained, freezes_first):
    expected = save_adapter(tmp_path, build("llama"), target_modules=["v_proj", "o_proj"], modules_to_save=[trained])
    model = build("llama")
    tuned = peft.PeftModel.from_pretrained(freeze(model) if freezes_first else model, tmp_path, is_trainable=True)
    tuned = tuned if freezes_first else freeze(tuned)
    assert distance(logits(tuned), expected) < NEAR
    tuned(TOKENS, labels=TOKENS).loss.backward()
    copies = [each for name, each in tuned.named_parameters() if "modules_to_save" in name]
    assert copies and all(each.grad.any() for each in copies)


def test_a_model_is_not_saved_with_its_adapter_in_it(tmp_path, freeze):
    wrapped, added = freeze(build("llama")), freeze(build("llama"))
    peft.get_peft_model(wrapped, peft.LoraConfig(**TARGETS))
    added.add_adapter(peft.LoraConfig(**TARGETS))
    for save in (lambda: wrapped.save_pretrained(tmp_path), lambda: fusedfp8.save_pretrained(added, tmp_path)):
        with pytest.raises(ValueError, match="v_proj has a peft adapter"):
            save()
    assert not list(tmp_path.iterdir())


T5 = dict(vocab_size=96, d_model=256, d_ff=256, d_kv=64, num_heads=2, num_layers=1)
GEMMA_VISION = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2, head_dim=64)
READERS = {
    "umt5": ("UMT5EncoderModel", T5),
    "longt5": ("LongT5EncoderModel", T5),
    "mamba": ("MambaModel", dict(vocab_size=96, hidden_size=128, num_hidden_layers=1)),
    "rwkv": ("RwkvModel", dict(vocab_size=96, hidden_size=128, num_hidden_layers=2, rescale_every=1)),
    "jamba": ("JambaModel", SIZES | dict(num_experts=1, use_mamba_kernels=False, attn_layer_offset=1)),
    "gemma4_vision": ("Gemma4VisionModel", GEMMA_VISION | dict(num_key_value_heads=2, patch_size=4)),
}


@pytest.mark.parametrize("kind", READERS)
@torch.no_grad()
def test_a_model_that_reads_weights_stays_close(kind):
    name, sizes = READERS[kind]
    model = getattr(transformers, name)(transformers.AutoConfig.for_model(kind, **sizes)).eval().bfloat16()
    positions = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    inputs = (torch.rand(1, 36, 48), positions) if kind == "gemma4_vision" else (TOKENS,)
    expected = copy.deepcopy(model)(*inputs)[0]
    fusedfp8.convert(model, freeze=True, min_features=0)
    assert 0 < distance(model(*inputs)[0], expected) < NEAR
