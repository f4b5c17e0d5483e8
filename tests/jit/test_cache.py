"""The disk cache, and the kinds of process that use it."""

import errno
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import ROOT

from fusedfp8 import CompileError
from fusedfp8._jit import cache
from fusedfp8._jit.cache import cubin_for_launch, entry_path, read_entry
from fusedfp8._jit.render import Program, headers
from fusedfp8._planning.source import quantize_source

ELF = b"\x7fELF"
# For a new process: `kernel(k)` is a real kernel that compiles quickly.
PRELUDE = """
import os, torch
from fusedfp8._jit import cache
from fusedfp8._planning.source import quantize_source
def kernel(k): return quantize_source(torch.bfloat16, k, 1)
"""


def tiny(value=1):
    return Program("tiny", f'extern "C" __global__ void tiny(int* out) {{ *out = {value}; }}')


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDFP8_CACHE_DIR", str(tmp_path / "cache"))
    for switch in ("FUSEDFP8_STRICT", "FUSEDFP8_KEEP_SOURCE"):
        monkeypatch.delenv(switch, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiles():
    with mock.patch.object(cache, "compile_source", wraps=cache.compile_source) as spy:
        yield spy


def python(code, prelude=PRELUDE, **environment):
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_a_kernel_is_compiled_once(compiles):
    first = cubin_for_launch(tiny())
    assert first.startswith(ELF) and cubin_for_launch(tiny()) == first
    assert compiles.call_count == 1


@pytest.mark.parametrize(
    ("name", "value"), [("nvrtc_version", lambda: "99.0"), ("OPTIONS", ("-G",)), ("headers", lambda: {"ptx.cuh": ""})]
)
def test_another_compiler_or_core_gets_another_entry(monkeypatch, name, value):
    before = entry_path(tiny())
    monkeypatch.setattr(cache, name, value)
    assert entry_path(tiny()) != before


def test_an_entry_depends_on_the_code_but_not_on_where_it_is_installed():
    here, there = (Program("tiny", f'#line 3 "{root}/op.py"\n{tiny().text}') for root in ("/here", "/there"))
    assert entry_path(here) == entry_path(there)
    assert entry_path(tiny(1)) != entry_path(tiny(2))


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSEDFP8_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_dir() == tmp_path / "fusedfp8"


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[: len(entry) // 2], lambda entry: entry[:99] + b"damage" + entry[105:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_rebuilt(damage):
    good, path = cubin_for_launch(tiny()), entry_path(tiny())
    path.write_bytes(damage(path.read_bytes()))
    assert cubin_for_launch(tiny()) == good
    assert read_entry(path) == good


def test_a_failed_compile_is_reported_and_leaves_no_entry(folder):
    with pytest.raises(CompileError, match="undeclared_name"):
        cubin_for_launch(tiny("undeclared_name"))
    assert not list(folder.glob("*"))


def test_eight_processes_race_on_an_empty_cache(folder):
    done = python("""
        import multiprocessing
        context = multiprocessing.get_context("fork")
        start = context.Barrier(8)

        def rank(_):
            start.wait(120)
            return tuple(cache.cubin_for_launch(kernel(k)) for k in (128, 256))

        with context.Pool(8) as pool:
            assert len(set(pool.map(rank, range(8), chunksize=1))) == 1
    """)
    assert "cannot write" not in done.stderr
    entries = list(folder.iterdir())
    assert len(entries) == 2 and all(read_entry(entry).startswith(ELF) for entry in entries)


def test_a_read_only_cache_serves_its_entries_and_warns_once_about_the_rest(folder):
    folder.mkdir()
    done = python("""
        import sys, warnings
        os.umask(0o022)
        kept = cache.cubin_for_launch(kernel(128))
        # By a relative path, as the folders above are closed to other users.
        os.chdir(cache.cache_dir())
        os.environ["FUSEDFP8_CACHE_DIR"] = "."
        os.chmod(".", 0o555)
        if os.geteuid() == 0:  # root may write anywhere
            os.setuid(65534)
        warnings.simplefilter("always")

        os.environ["FUSEDFP8_STRICT"] = "1"
        assert cache.cubin_for_launch(kernel(128)) == kept
        print("served", file=sys.stderr)
        os.environ["FUSEDFP8_STRICT"] = "0"
        assert all(cache.cubin_for_launch(kernel(k))[:4] == kept[:4] for k in (256, 384))
    """)
    folder.chmod(0o755)
    assert [part.count("cannot write") for part in done.stderr.split("served\n")] == [0, 1]
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_made_costs_one_warning(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="cannot write") as caught:
        assert all(cubin_for_launch(tiny(value)).startswith(ELF) for value in range(3))
    assert len(caught) == 1


def test_a_full_disk_costs_one_warning_and_leaves_no_litter(folder, monkeypatch):
    def write_some(path, content):
        path.write_text("the first bytes")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_some)
    with pytest.warns(UserWarning, match="No space left") as caught:
        assert all(cubin_for_launch(tiny(value)).startswith(ELF) for value in range(3))
    assert len(caught) == 1 and not list(folder.iterdir())


def test_strict_mode_loads_but_never_compiles(monkeypatch, compiles):
    cubin = cubin_for_launch(tiny(1))
    monkeypatch.setenv("FUSEDFP8_STRICT", "1")
    assert cubin_for_launch(tiny(1)) == cubin
    with pytest.raises(CompileError, match="FUSEDFP8_STRICT forbids compiling tiny"):
        cubin_for_launch(tiny(2))
    assert compiles.call_count == 1


@pytest.mark.parametrize("switch", ["FUSEDFP8_STRICT", "FUSEDFP8_KEEP_SOURCE"])
def test_a_misspelt_switch_is_named(monkeypatch, switch):
    monkeypatch.setenv(switch, "yes")
    with pytest.raises(ValueError, match=f"{switch} must be 0 or 1"):
        cubin_for_launch(tiny())


def test_the_source_is_kept_on_request_even_for_a_cached_kernel(folder, monkeypatch):
    source = quantize_source(torch.bfloat16, 128, 1)
    cubin_for_launch(source)
    assert list(folder.iterdir()) == [entry_path(source)]
    monkeypatch.setenv("FUSEDFP8_KEEP_SOURCE", "1")
    cubin_for_launch(source)
    assert entry_path(source).with_suffix(".cu").read_text("utf-8") == source.text
    assert {str(path.relative_to(folder)): path.read_text("utf-8") for path in folder.rglob("*.cuh")} == headers()


def test_it_compiles_with_no_toolkit(folder, tmp_path):
    nowhere = str(tmp_path / "nowhere")
    python("cache.cubin_for_launch(kernel(128))", PATH=nowhere, CUDA_HOME=nowhere, CUDA_PATH=nowhere)
    assert [read_entry(entry)[:4] for entry in folder.iterdir()] == [ELF]


def test_importing_and_building_a_module_touch_neither_cuda_nor_the_cache(folder):
    code = """
        from unittest import mock
        import torch
        from cuda.bindings import driver

        spy = mock.Mock()
        torch.cuda._lazy_init, torch.cuda.is_available, driver.cuInit = spy.lazy_init, spy.is_available, spy.cuInit
        import fusedfp8
        fusedfp8.FusedFP8Linear(8, 8).freeze(), fusedfp8.FusedFP8MLP(8, 8).freeze(), fusedfp8.set_sm_limit(4)
        print(spy.mock_calls, torch.cuda.is_initialized())
    """
    assert python(code, prelude="").stdout == "[] False\n"
    assert not folder.exists()


@pytest.mark.gpu
def test_a_forked_child_uses_the_gpu_after_its_parent_built_a_layer_and_compiled():
    done = python("""
        import multiprocessing, fusedfp8
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        torch.manual_seed(0)
        layer, x = fusedfp8.FusedFP8Linear(256, 128).freeze(), torch.randn(4, 256)
        cache.cubin_for_launch(kernel(128))
        expected = layer(x).detach()

        def child():
            return float((layer.cuda()(x.cuda()).detach().cpu() - expected).abs().max())

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(child))
    """)
    assert float(done.stdout) < 0.01
