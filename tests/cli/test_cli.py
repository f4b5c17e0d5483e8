"""The `fusedfp8` command."""

import json
import re
import runpy
import sys

import pytest
import tiny_models
import torch
from torch import nn

import fusedfp8
from fusedfp8._cli.main import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command line, and returns what it printed."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(line):
        main(line.split())
        return capsys.readouterr().out

    return run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def test_python_dash_m_runs_the_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fusedfp8", "--version"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("fusedfp8", run_name="__main__")
    assert capsys.readouterr().out == fusedfp8.__version__ + "\n"


def test_the_demo_says_what_it_did_without_hopper(command, no_gpu):
    out = command("demo")
    assert "no Hopper GPU" in out and "PyTorch reference" in out and "Compiled the SM90 kernel" in out
    (error,) = percentages(out)
    assert 0 < error < 6


@pytest.mark.gpu
def test_the_demo_prints_error_and_speed_on_hopper(command):
    out = command("demo")
    errors = percentages(out)
    assert errors and all(0 < error < 6 for error in errors)
    assert len(re.findall(r"\d\.\d\dx", out)) == len(errors)


def test_info_names_the_card_versions_and_cache(command, folder, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setenv("FUSEDFP8_STRICT", "1")
    facts = dict(line.split(maxsplit=1) for line in command("info").splitlines())
    assert facts["card"].startswith(torch.cuda.get_device_name() if device == "cuda" else "none")
    assert (facts["fusedfp8"], facts["torch"], facts["strict"]) == (fusedfp8.__version__, torch.__version__, "on")
    assert re.fullmatch(r"\d+\.\d+", facts["NVRTC"])
    assert facts["cache"].startswith(f"{folder}: 0 kernels")


def test_info_shows_the_kernel_for_each_token_count_and_its_source(command):
    kernels = dict(re.findall(r"(?m)^\s*(\d+)\s+((?:few|many)_\w+)", command("info 4096x7168 --tokens 1 8192")))
    assert list(kernels) == ["1", "8192"] and kernels["1"].startswith("few") and kernels["8192"].startswith("many")
    source = command("info 4096x7168 --tokens 8192 --source")
    assert "__global__" in source and f"fusedfp8_{kernels['8192']}_n4096_k7168" in source


@pytest.mark.parametrize(
    ("arguments", "build"),
    [
        ("256x384", lambda: fusedfp8.FusedFP8Linear(384, 256, bias=False).bfloat16().freeze()),
        ("256x384 --bias --dtype fp16 --weight-dtype fp16", lambda: fusedfp8.FusedFP8Linear(384, 256).half()),
        (
            "256x384 --bias --recipe token,pow2",
            lambda: (
                fusedfp8.FusedFP8Linear(384, 256, recipe=fusedfp8.Recipe("token", "channel", 128, True))
                .bfloat16()
                .freeze()
            ),
        ),
        ("--mlp 384x256 --workers 1", lambda: nn.Sequential(fusedfp8.FusedFP8MLP(384, 256).bfloat16().freeze())),
    ],
)
def test_precompile_fills_the_cache_for_the_layers_it_describes(command, folder, stub_compiler, arguments, build):
    out = command(f"precompile {arguments}")
    kernels, missing = fusedfp8.precompile(build())
    assert missing == 0
    assert out == f"{kernels} kernels are in {folder}; {kernels} of them are new\n"
    assert command(f"precompile {arguments}").endswith("; 0 of them are new\n")
    assert f"{folder}: {kernels} kernels" in command("info")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("train", "invalid choice: 'train'"),
        ("info 4096", "NxK: must be two sizes"),
        ("info 0x128", "NxK: must be two sizes"),
        ("info 128x128 --tokens 0", "--tokens: must be a whole number"),
        ("info --dtype int8", "--dtype: invalid choice"),
        ("info --recipe block,token", "--recipe: must be block or token"),
        ("info --source", "--source needs a shape"),
        ("precompile", "name at least one weight"),
        ("precompile 128*128", "must be two sizes"),
        ("precompile ./absent", "there is no folder ./absent"),
        ("precompile 128x128 --workers 1.5", "--workers: must be a whole number"),
        ("precompile 128x128 --fuse", "--fuse needs a model"),
        ("precompile --mlp 128x128 --dtype fp8", "--dtype cannot be fp8"),
        ("bench --shapes 1x2x3", "--shapes must have 2 sizes each"),
        ("bench --json no/such/folder.json", "--json must name a file in an existing folder"),
        ("bench --chart blocks.txt", "--chart must end in .png or .svg"),
        ("bench", "needs a Hopper GPU"),
    ],
)
def test_a_bad_command_line_fails_with_its_reason(command, capsys, no_gpu, line, message):
    with pytest.raises(SystemExit, match=r"^[12]$"):
        command(line)
    out, err = capsys.readouterr()
    assert message in err and out == ""


@pytest.mark.gpu
def test_bench_prints_only_json_on_request(command, tmp_path):
    report = json.loads(command(f"bench --shapes 512x512 --tokens 16 --json - --chart {tmp_path}/ratios.svg"))
    assert "vs BF16" in (tmp_path / "ratios.svg").read_text("utf-8")
    (row,) = report["rows"]
    assert (report["card"], row["tokens"], row["shape"]) == (torch.cuda.get_device_name(), 16, [512, 512])
    assert row["microseconds"].keys() >= {"frozen", "unfrozen", "BF16"}
    assert report["geometric_means"]["16"] == pytest.approx(row["ratios"])


@pytest.mark.parametrize(
    ("kind", "sizes"), [("gpt2", {"n_layer": 1}), pytest.param("qwen3_moe", tiny_models.RAGGED, marks=pytest.mark.slow)]
)
def test_precompile_needs_only_a_model_s_config(command, folder, stub_compiler, tmp_path_factory, kind, sizes):
    model, checkpoint = tiny_models.frozen(kind, **sizes), tmp_path_factory.mktemp("checkpoint")
    fusedfp8.save_pretrained(model, checkpoint)
    (checkpoint / "model.safetensors").unlink()
    out = command(f"precompile {checkpoint}")
    kernels, missing = fusedfp8.precompile(model)
    assert missing == 0 and out.startswith(f"{kernels} kernels")


def test_precompile_covers_a_fused_model_from_its_config(command, folder, stub_compiler, tmp_path_factory):
    model, checkpoint = tiny_models.build("llama", num_hidden_layers=1), tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(checkpoint)
    command(f"precompile {checkpoint} --fuse")
    fusedfp8.convert(model, freeze=True, min_features=0, fuse=True)
    assert fusedfp8.precompile(model).compiled == 0


def test_precompile_covers_training_under_autocast(command, folder, stub_compiler):
    command("precompile 256x384 --bias --training --dtype fp32 --weight-dtype fp32 --autocast bf16")
    assert fusedfp8.precompile(fusedfp8.FusedFP8Linear(384, 256), out_dtype=torch.bfloat16, training=True).compiled == 0


def test_precompile_says_when_a_model_loads_in_another_dtype(folder, stub_compiler, capsys, tmp_path_factory):
    tiny_models.build("gpt2", torch.float16).save_pretrained(checkpoint := tmp_path_factory.mktemp("checkpoint"))
    for options, says in (([], True), (["--dtype", "fp16"], False)):
        main(["precompile", str(checkpoint), "--no-fuse", *options])
        assert ("loads in torch.float16" in capsys.readouterr().err) == says
