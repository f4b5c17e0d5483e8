"""SGLang's real model runner: `.ci/with-engine sglang pytest tests/engines/test_sglang.py`."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import checkpoints
import publishing
import pytest
import torch
from agreement import NEW_TOKENS, PROMPTS, TOLERANCE, assert_best_tokens, expected_logits
from processes import run_python
from safetensors.torch import save_file
from tiny_models import distance

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")
HERE = Path(__file__).parent
ALL_EXPERTS = {"mlp_only_layers": []}  # SGLang's Qwen3-MoE has no dense blocks
SCALED_ROUTING = {"n_routed_experts": 8, "routed_scaling_factor": 2.5}


def serve(folder, jobs, ranks=1, options=(), device="cpu"):
    """What the first rank saw of each job, and its log."""
    listed = [(old.folder, new and new.folder) for old, new in jobs]
    (folder / "jobs.json").write_text(json.dumps(listed))

    def run(rank):
        run_python(HERE / "sglang_rank.py", device, rank, folder, "--tp-size", ranks, *options, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))
    return torch.load(folder / "0.pt")


def assert_agrees(runs, reference):
    for prompt, (tokens, logits) in zip(PROMPTS, runs, strict=True):
        assert distance(logits, expected_logits(reference, prompt, tokens)) < TOLERANCE
        assert_best_tokens(reference, prompt, tokens)


def layers_left(seen):
    candidates = {name: method for name, method in seen["methods"].items() if "_proj" in name or "experts" in name}
    assert candidates
    return {name for name, method in candidates.items() if not method.startswith("FusedFP8")}


def assert_all_served(jobs, results):
    for (old, new), seen in zip(jobs, results, strict=True):
        assert not layers_left(seen)
        assert_agrees(seen["runs"], old.reference)
        done, reason = seen["direct_update"]
        assert not done and "load_format='direct'" in reason
        if any(name.endswith("experts") for name in seen["methods"]):
            assert "its gate is clamped" in seen["late_clamp"]
        if new:
            assert seen["kept_addresses"]
            assert_agrees(seen["reloaded_runs"], new.reference)


def each_kind(folder, model, kinds=checkpoints.KINDS):
    return [
        [checkpoints.write(folder / f"{kind}-{seed}", model, kind, seed, **ALL_EXPERTS) for seed in range(2)]
        for kind in kinds
    ]


def test_each_kind_of_checkpoint_gives_transformers_tokens_and_reloads(tmp_path):
    jobs = [*each_kind(tmp_path, "ragged"), (checkpoints.write(tmp_path / "dense"), None)]
    narrow = checkpoints.write(tmp_path / "narrow", kind="bf16", intermediate_size=64)
    (*results, left), (line,) = serve(tmp_path, [*jobs, (narrow, None)])
    assert_all_served(jobs, results)
    assert not any(seen["batch_invariant"] for seen in results)

    assert layers_left(left) == {f"model.layers.{index}.mlp.down_proj" for index in range(2)}
    assert line.startswith("fusedfp8 leaves model.layers.*.mlp.down_proj on the engine's kernel: it is narrower")
    assert_agrees(left["runs"], narrow.reference)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "kind", "changes", "options"),
    [
        ("dense", "fp8", {}, ()),
        ("moe", "bf16", ALL_EXPERTS, ()),
        # On a GPU, SGLang stacks a shared expert with the others, or else runs it on a second stream.
        ("glm", "fp8", SCALED_ROUTING, ()),
        ("glm", "bf16", SCALED_ROUTING, ("--disable-shared-experts-fusion",)),
    ],
    ids=["dense", "moe", "stacked", "shared"],
)
def test_cuda_graphs_decode_as_transformers_does_and_follow_a_reload(tmp_path, model, kind, changes, options):
    jobs = [[checkpoints.write(tmp_path / str(seed), model, kind, seed, **changes) for seed in range(2)]]
    results, _ = serve(tmp_path, jobs, options=options, device="cuda")
    assert_all_served(jobs, results)
    assert results[0]["replays"] == NEW_TOKENS - 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_mlp_and_a_shared_expert_are_each_one_call_and_follow_a_reload(tmp_path, ranks):
    cases = ("glm", "fp8"), ("dense", "compressed-channel"), ("llama", "bf16")
    jobs = [[checkpoints.write(tmp_path / f"{case[0]}-{seed}", *case, seed) for seed in range(2)] for case in cases]
    results, _ = serve(tmp_path, jobs, ranks)
    assert_all_served(jobs, results)
    mlp, shared = (f"{2 * width // ranks}x256, 256x{width // ranks}" for width in (512, 256))
    assert [set(seen["chains"]) for seen in results] == [{mlp, shared}, {mlp}, {mlp}]


@pytest.mark.parametrize("expert_ranks", [1, 2])
def test_two_ranks_serve_shards_that_cut_blocks(tmp_path, expert_ranks):
    jobs = each_kind(tmp_path, "ragged")
    results, log = serve(tmp_path, jobs, 2, ("--ep-size", expert_ranks))
    assert_all_served(jobs, results)
    assert not log


def test_two_ranks_serve_other_formats_and_reload_them(tmp_path):
    jobs = each_kind(tmp_path, "ragged", publishing.FORMATS)
    results, log = serve(tmp_path, jobs, 2)
    assert_all_served(jobs, results)
    assert log and all(line.startswith(("fusedfp8: Activations get", "fusedfp8: MXFP8")) for line in log)


def test_what_fusedfp8_writes_loads_and_reloads(tmp_path):
    jobs = [
        [checkpoints.write_ours(tmp_path / f"{index}-{seed}", case, bool(seed), seed) for seed in range(2)]
        for index, case in enumerate(checkpoints.OWN)
    ]
    for case, (old, new), seen in zip(checkpoints.OWN, jobs, serve(tmp_path, jobs, 2)[0], strict=True):
        assert {name.rpartition(".")[2] for name in layers_left(seen)} == checkpoints.IN_FLOATS.get(case, set())
        assert_agrees(seen["runs"], old.reference)
        assert_agrees(seen["reloaded_runs"], new.reference)


@pytest.mark.parametrize("expert_ranks", [1, 2])
def test_two_ranks_serve_mxfp4_and_reload_it(tmp_path, expert_ranks):
    """gpt-oss comes second, as SGLang would refuse to start it with attention in PyTorch."""
    apart = [checkpoints.write_fp4_apart(tmp_path / f"apart-{seed}", "_scale_inv", seed) for seed in range(2)]
    old, new = (checkpoints.write_gpt_oss(tmp_path / str(seed), seed) for seed in range(2))
    (first, seen), _ = serve(
        tmp_path, [apart, (old, new)], 2, ("--ep-size", expert_ranks, "--disable-hybrid-swa-memory")
    )
    assert_all_served([apart], [first])
    assert {name.rpartition(".")[2] for name in layers_left(seen)} == {"qkv_proj", "o_proj"}  # they are floats
    assert_agrees(seen["runs"], old.reference)
    assert_agrees(seen["reloaded_runs"], new.reference)
    assert seen["kept_addresses"]


def test_what_is_asked_for_and_what_is_not(tmp_path):
    checkpoints.write(tmp_path)
    run_python(HERE / "sglang_requests.py", tmp_path, checkpoints.write_gpt_oss(tmp_path / "gpt-oss").folder)


def test_a_router_in_fp8_is_refused_and_not_read_as_floats(tmp_path):
    source = checkpoints.write(tmp_path / "floats", "moe", "bf16", **ALL_EXPERTS)
    key = "model.layers.0.mlp.gate.weight"
    stored = checkpoints.write(tmp_path / "fp8", "moe", "fp8", **ALL_EXPERTS)
    values, scale, _ = publishing.cast(source.tensors[key], publishing.BLOCKS)
    save_file(stored.tensors | {key: values, key + "_scale_inv": scale}, Path(stored.folder, "model.safetensors"))
    with pytest.raises(AssertionError, match="would drop its scales"):
        serve(tmp_path, [(stored, None)])
