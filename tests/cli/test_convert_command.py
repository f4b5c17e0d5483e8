"""`fusedfp8 convert`."""

import json
import re
import shutil

import pytest
import torch
import transformers
from processes import run_python
from publishing import FP8, apart, write
from safetensors.torch import load_file
from tiny_models import CONFIGS, HALF_BLOCKS, RAGGED, UNUSUAL_CONFIGS, assert_same_bits, build

from fusedfp8 import Recipe, convert, load_pretrained, save_pretrained
from fusedfp8._cli.main import main
from fusedfp8._convert import checkpoint

MODELS = [*((kind, {}) for kind in CONFIGS | UNUSUAL_CONFIGS), ("llama", HALF_BLOCKS), ("qwen3_moe", RAGGED)]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(source, out, capsys):
    def run(flags="", destination=out):
        main(["convert", str(source), str(destination), *flags.split()])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(command, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match=r"^1$"):
            command(*arguments)
        return capsys.readouterr().err

    return run


def stored(folder):
    return {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}


def in_fp8(folder):
    return {key for key, each in stored(folder).items() if each.dtype == FP8}


@pytest.mark.filterwarnings("ignore:(?s).*stored as floats")
@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize(("kind", "sizes"), MODELS)
def test_it_writes_what_converting_and_saving_would(tmp_path, source, out, command, kind, sizes, portable):
    (model := build(kind, **sizes)).save_pretrained(source, max_shard_size="1MB")
    model = type(model).from_pretrained(source)
    command("--min-features 0" + ("" if portable else " --no-portable"))
    convert(model, freeze=True, min_features=0)
    assert_same_bits(load_pretrained(out).state_dict(), model.state_dict())
    save_pretrained(model, tmp_path / "saved", portable=portable)
    assert in_fp8(out) == in_fp8(tmp_path / "saved")


@pytest.mark.parametrize("head", ["apart", "tied", "ragged", "without its embedding"])
def test_it_takes_convert_s_options_and_brings_the_tokenizer(source, out, command, head):
    model = build("llama", tie_word_embeddings=head != "apart", vocab_size=100 if head == "ragged" else 128)
    model.save_pretrained(source)
    if head == "without its embedding":
        write(source / "model.safetensors", {k: v for k, v in model.state_dict().items() if "embed" not in k})
    (source / "additional_chat_templates").mkdir()
    for name in (companions := ["tokenizer.json", "merges.txt", "additional_chat_templates/tools.jinja"]):
        (source / name).write_text(name)
    printed = command("--skip v_proj --skip down_proj --include lm_head --recipe pow2")
    options = {"skip": ["v_proj", "down_proj"], "include": "lm_head", "recipe": Recipe(power_of_two=True)}
    report = convert(model, freeze=True, **options)
    assert_same_bits(load_pretrained(out).state_dict(), model.state_dict())
    assert [(out / name).read_text() for name in companions] == companions
    assert ("lm_head.weight" in in_fp8(out)) == (f"In FP8: {report.share:.1%}" in printed) == (head != "ragged")
    assert re.search(r"take 1\.\d MB in .*, and took 2\.\d MB", printed)


@pytest.mark.parametrize("flags", ["", "--recipe token"])
def test_stock_transformers_reads_it(source, out, command, flags):
    pytest.importorskip("compressed_tensors")
    build("llama", **HALF_BLOCKS).save_pretrained(source, max_shard_size="500KB")
    command(f"--min-features 0 {flags}")
    options = {} if flags else {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    stock, ours = transformers.AutoModelForCausalLM.from_pretrained(out, **options), load_pretrained(out)
    stock(torch.ones(1, 1, dtype=torch.long))  # which decompresses it
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(stock.get_parameter(name), weight.detach().clone(), rtol=2**-6, atol=0)


def test_it_says_what_stayed_float_and_why(source, command):
    build("qwen3_vl_moe").save_pretrained(source)
    printed = command()
    assert "mlp.experts: stock transformers misreads" in printed and "--no-portable" in printed


def test_a_pickle_and_a_prediction_layer_are_taken(source, out, command):
    model = build("llama")
    model.save_pretrained(source)
    (source / "model.safetensors").unlink()
    torch.save(model.state_dict() | {"mtp.fc.weight": torch.ones(256, 256)}, source / "pytorch_model.bin")
    command()
    convert(model, freeze=True)
    assert_same_bits(load_pretrained(out).state_dict(), model.state_dict())
    assert "mtp.fc" in json.loads((out / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert torch.equal(stored(out)["mtp.fc.weight"], torch.ones(256, 256))


def test_it_overwrites_nothing(tmp_path, source, out, command, refusal):
    build("llama").save_pretrained(source)
    before = {file: file.read_bytes() for file in source.iterdir()}
    (tmp_path / "link").symlink_to(source)
    for destination in (source, tmp_path / "link", tmp_path, source / "config.json"):
        assert "must be a new or empty folder" in refusal("", destination)
    assert {file: file.read_bytes() for file in source.iterdir()} == before


def test_a_bad_source_is_named_before_anything_is_written(source, out, refusal):
    assert "no folder" in refusal()
    (model := build("llama")).save_pretrained(source)
    assert "no layer would be converted" in refusal("--min-features 4096")
    tensors, key = stored(source), "model.layers.1.mlp.up_proj.weight"
    write(source / "model.safetensors", tensors | {key: tensors[key][:8]})
    assert f"{key} must be [384, 256]" in refusal()
    write(source / "model.safetensors", {name: each for name, each in tensors.items() if name != "model.norm.weight"})
    assert "lacks model.norm.weight" in refusal()
    (source / "model.safetensors").rename(source.parent / "elsewhere")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {key: "../elsewhere"}}))
    assert "in its own folder" in refusal()
    convert(model, freeze=True)
    model.save_pretrained(source)
    assert "in FP8 already" in refusal() and not out.exists()


def test_a_run_that_is_killed_leaves_nothing_that_loads_and_can_be_repeated(
    tmp_path, source, out, command, monkeypatch
):
    build("llama").save_pretrained(source, max_shard_size="1MB")
    save_file, left = checkpoint.save_file, tmp_path / "left"

    def die_after_the_second(tensors, file, metadata):
        save_file(tensors, file, metadata)
        if "00002-of" in file.name:
            shutil.copytree(out, left)  # as a kill would leave it
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save_file", die_after_the_second)
        command()
    assert not list(out.iterdir())
    for folder in (left, *left.iterdir()):
        with pytest.raises(FileNotFoundError, match=r"no config\.json"):
            load_pretrained(folder)
    command("", left)
    assert load_pretrained(left).model.layers[1].mlp.up_proj.frozen


PEAK = """
import re, sys
from fusedfp8._cli.main import main
def memory(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
main(["convert", sys.argv[1], sys.argv[1] + "-fp8"])  # for its imports
before = memory("VmRSS")
main(["convert", sys.argv[2], sys.argv[2] + "-fp8"])
print(memory("VmHWM") - before)
"""


def test_it_needs_memory_for_two_shards_even_if_a_layer_s_experts_are_more(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "small")
    with torch.device("meta"):
        large = build("qwen3_moe", hidden_size=1024, moe_intermediate_size=512, num_experts=48)
    large.config.architectures = [type(large).__name__]
    large.config.save_pretrained(folder := tmp_path / "large")
    tensors = apart(large.state_dict())
    files = {key: f"{index // 16}.safetensors" for index, key in enumerate(tensors)}  # 16 of its 1 MB matrices each
    for name in set(files.values()):
        write(folder / name, {key: torch.ones_like(tensors[key], device="cpu") for key in files if files[key] == name})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert int(run_python("-c", PEAK, tmp_path / "small", tmp_path / "large").split()[-1]) < 32e6
