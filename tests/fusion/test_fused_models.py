"""`fuse=True` on other libraries' models: launches, errors, generate(), precompile and Inductor's cache."""

import copy
import json
from pydoc_data.topics import topics
from unittest import mock

import chains
import fake_driver
import pytest
import torch
from fusing import Launches, converted, error, launches_of, through_the_pass
from processes import run_python

import fusedfp8
from fusedfp8._jit import cache, driver
from fusedfp8._launch import planner
from fusedfp8._precompile import precompile as precompile_module
from fusedfp8._torch_ops import dispatch

transformers = pytest.importorskip("transformers")
import tiny_models  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")

ATTENTION, MLP = ["rms_norm 3", "1 residual"], ["rms_norm 2 swiglu fp8", "1 residual"]
GEMMA_MLP, GLM_MLP = ["pass+ 2 geglu_tanh fp8", "1"], ["pass+ 1 swiglu fp8", "1"]
GPT2_REST = ["1 bias residual", "pass 1 bias gelu_tanh fp8", "1 bias residual"]
ARCHITECTURES = {
    "llama": ({"attention_bias": False}, 2 * (ATTENTION + MLP)),
    "qwen3": ({}, 2 * (ATTENTION + MLP)),
    # Its norms multiply by 1 + weight, and there is one between each branch and the residual.
    "gemma3_text": ({}, ["fused 3", "1", *GEMMA_MLP, "pass+ 3", "1", *GEMMA_MLP]),
    "glm4": ({}, ["rms_norm 3", "1", *GLM_MLP, "pass+ 3", "1", *GLM_MLP]),
    "gpt2": ({}, ["pass+ 1 bias", *GPT2_REST, "pass 1 bias", *GPT2_REST]),
    "qwen3_moe": (tiny_models.ALL_EXPERTS, ATTENTION + MLP + ATTENTION),
    "phi3": ({}, 2 * ["rms_norm 1", "1 residual", "rms_norm 1 swiglu fp8", "1 residual"]),
}
TOKENS = torch.randint(3, 96, (4, 24), generator=torch.Generator().manual_seed(0))


def build(kind, device="cpu", **changes):
    if kind in tiny_models.CONFIGS:
        model = tiny_models.build(kind, **changes)
    else:
        config = transformers.AutoConfig.for_model(kind, **tiny_models.SIZES | changes, head_dim=128)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:  # all ones would hide a weight that was dropped
            parameter.data += 0.25 * torch.randn_like(parameter)
    return model.to(device)


@torch.no_grad()
def compare(model, run):
    """The launches under torch.compile. With it and without, the error is the unfused one, but for chance."""
    fused, unfused = converted(model), converted(model, fuse=False)
    (compiled, launches), eager, plain = launches_of(run, through_the_pass(fused)), run(fused), run(unfused)
    exact = run(model.float())
    assert max(error(compiled, exact), error(eager, exact)) < 1.05 * error(plain, exact)
    return launches


@pytest.mark.parametrize(
    ("device", "kind"),
    [("cpu", kind) for kind in ARCHITECTURES]
    + [pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("gemma3_text", "gpt2")],
)
def test_a_language_model_gets_its_launches(device, kind):
    changes, expected = ARCHITECTURES[kind]
    assert compare(build(kind, device, **changes), lambda model: model(TOKENS.to(device)).logits) == expected


def test_deepseek_v3_gets_its_launches(device):
    model = build("deepseek_v3", device, **tiny_models.ALL_EXPERTS)
    launches = compare(model, lambda model: model(TOKENS.to(device), use_cache=False).logits)
    attention = ["rms_norm 2", "rms_norm 1", "rms_norm 1", "1 residual"]
    # The router and the experts read the shared expert's norm too. Its epilogue adds their result and the residual.
    assert launches == [*attention, *MLP, *attention, "pass+ 2 swiglu fp8", "1 fused"]


@torch.no_grad()
def test_compiled_generate_runs_fused_decoding_steps():
    model = converted(build("llama", attention_bias=False, num_hidden_layers=1))
    prompt = TOKENS[:1, :5]
    config = transformers.CompileConfig(fullgraph=True, mode="default")
    config._compile_all_devices = True
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    out, launches = launches_of(model.generate, prompt, cache_implementation="static", compile_config=config, **options)
    assert launches == ["1"] * 7 + 2 * (ATTENTION + MLP)
    assert error(torch.stack(out.logits, 1), model(out.sequences).logits[:, 4:-1]) < 0.1


@pytest.mark.gpu
@torch.no_grad()
def test_generate_replays_fused_decoding_steps_as_cuda_graphs():
    model = converted(build("llama", "cuda", attention_bias=False, num_hidden_layers=1))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    counters = torch._dynamo.utils.counters
    counters.clear()
    out = model.generate(TOKENS[:1, :5].cuda(), cache_implementation="static", **options)
    assert counters["stats"]["unique_graphs"] > 0 and counters["inductor"]["cudagraph_skips"] == 0
    assert error(torch.stack(out.logits, 1), model(out.sequences).logits[:, 4:-1]) < 0.1


@pytest.fixture
def listed(monkeypatch, short_menus):
    programs = set()
    monkeypatch.setattr(precompile_module, "compile_all", lambda sources, **options: programs.update(sources) or [])
    return programs


def programs_of(launches):
    """That a GPU would load, with the cast apart and without."""
    programs = set()
    for apart in (False, True):
        with (
            fake_driver.installed(),
            mock.patch.object(driver, "load", lambda program, *_: programs.add(program) or program),
            mock.patch.object(planner, "apart_is_faster", return_value=mock.Mock(return_value=apart)),
        ):
            for call in launches.calls:
                dispatch.linear(call)
            with chains.forced(2):
                for steps in launches.chain_steps:
                    dispatch.chain(steps)
    return programs


@pytest.mark.slow
@torch.no_grad()
def test_precompile_lists_what_a_fused_model_launches(listed):
    """This model's cache reads a norm's result, so what is fused differs between calls."""
    model = build("deepseek_v3", num_hidden_layers=1)
    fused = converted(model)
    fusedfp8.precompile(converted(model).to("meta"), progress=False)
    with Launches() as launches:
        fused(TOKENS)
        through_the_pass(fused)(TOKENS[:1, :1])
        through_the_pass(fused, dynamic=True)(TOKENS, use_cache=False)
    assert len(launches.calls) == 8 + 6 + 6
    assert programs_of(launches) <= listed


class TwoInputs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = torch.nn.BatchNorm1d(128), torch.nn.Linear(128, 128)

    def forward(self, x, rest):
        return self.layer(self.norm(x)) + rest


@torch.no_grad()
def test_precompile_leaves_a_cache_as_it_was(listed):
    model, cache = converted(build("llama", num_hidden_layers=1)), transformers.DynamicCache()
    model(TOKENS, past_key_values=cache)
    fusedfp8.precompile(model, example_inputs={"input_ids": TOKENS, "past_key_values": cache}, progress=False)
    assert cache.get_seq_length() == TOKENS.shape[1]


def test_precompile_takes_examples_and_leaves_the_model_as_it_was(listed):
    model, x = converted(TwoInputs()), torch.randn(4, 128)
    with pytest.warns(match="pass example_inputs"):
        fusedfp8.precompile(model, progress=False)
    with pytest.warns(match="meta device"):
        fusedfp8.precompile(converted(TwoInputs()).to("meta"), out_dtype=torch.bfloat16, progress=False)
    fusedfp8.precompile(model, example_inputs={"x": x, "rest": x}, training=True, progress=False)
    assert model.norm.num_batches_tracked == 0 and all(each.grad is None for each in model.parameters())
    with Launches() as launches:
        through_the_pass(model)(x, x).sum().backward()
    assert launches.in_words() == ["1 bias residual", "1"]
    assert programs_of(launches) <= listed


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(128, 128) for _ in range(3))

    def forward(self, x):
        return x + self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


def test_precompile_lists_what_a_fused_training_step_launches(listed):
    model = converted(Gated().bfloat16(), freeze=False)
    on_meta = copy.deepcopy(model).to("meta")
    for each in (model, on_meta):
        each.up.weight_grad_into = torch.zeros_like(each.up.weight, dtype=torch.float32)
    fusedfp8.precompile(on_meta, training=True, progress=False)
    with Launches() as launches:
        for needs_gradient in (False, True):
            x = torch.randn(2, 100, 128, dtype=torch.bfloat16, requires_grad=needs_gradient)
            through_the_pass(model)(x).sum().backward()
    assert "fused 2" in launches.in_words()
    with torch.no_grad():
        assert programs_of(launches) <= listed


@pytest.mark.gpu
@torch.no_grad()
def test_strict_mode_needs_no_kernel_after_precompile(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path))
    # No other test has this shape, so no kernel is loaded already.
    model = converted(torch.nn.Sequential(torch.nn.RMSNorm(256), torch.nn.Linear(256, 648, False)).bfloat16())
    fusedfp8.precompile(model, progress=False)
    monkeypatch.setenv("FUSEDFP8_STRICT", "1")
    assert cache.is_strict()
    run = torch.compile(model.cuda())
    for m in (1, 100, 1200):
        x = torch.randn(m, 256, device="cuda").bfloat16()
        assert error(run(x), model(x)) < 0.06


CACHED = """
import json, torch, fusing
from torch._dynamo.utils import counters

torch.manual_seed(0)
model = fusing.converted(torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Mish(), torch.nn.Linear(128, 128)))
with torch.no_grad():
    out, launches = fusing.launches_of(torch.compile(model), torch.ones(2, 128))
print(json.dumps([counters["inductor"]["fxgraph_cache_hit"], launches, out.sum().item()]))
"""


def test_a_cached_graph_runs_in_a_process_that_never_fused_it(tmp_path):
    first, second = (json.loads(run_python("-c", CACHED, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))) for _ in range(2))
    assert (first[0], second[0]) == (0, 1)
    assert first[1:] == second[1:] and first[1] == ["1 bias fused fp8", "1 bias"]


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_smollm2_keeps_its_loss():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"][:3000], return_tensors="pt").input_ids
    fused = converted(model, min_features=None)
    assert sum(getattr(each, "frozen", False) for each in fused.modules()) == 7 * 30
    runs = {"float": model, "converted": fused, "compiled": through_the_pass(fused)}
    losses = {kind: float(run(text, labels=text, use_cache=False).loss) for kind, run in runs.items()}
    print(text.shape, losses)
    assert len(set(losses.values())) == 3 and all(abs(loss / losses["float"] - 1) < 0.02 for loss in losses.values())


@pytest.mark.parametrize(
    "kind", ["qwen3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt2", "qwen3_moe"))]
)
@torch.no_grad()
def test_transparent_weights_fuse_as_raw_ones_do(tmp_path, kind):
    changes, expected = ARCHITECTURES[kind]
    model = build(kind, **changes)
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    config = fusedfp8.FusedFP8Config(min_features=0)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    transparent = converted(model)
    fusedfp8.convert(model, freeze=True, transparent=False, min_features=0)

    def run(model):
        return model(TOKENS).logits

    eager, compiled = launches_of(run, model), run(through_the_pass(model))
    for each in transparent, loaded:
        for (logits, launches), wanted in (
            (launches_of(run, each), eager),
            (launches_of(run, through_the_pass(each)), (compiled, expected)),
        ):
            assert launches == wanted[1] and torch.equal(logits, wanted[0])
