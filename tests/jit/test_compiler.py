"""What is asked of each version of NVRTC."""

import pytest

from fusedfp8 import CompileError
from fusedfp8._jit import compiler
from fusedfp8._jit.render import Program

EMPTY = Program("empty", 'extern "C" __global__ void empty() {}')


def test_an_nvrtc_that_lacks_our_instructions_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "12.6")
    with pytest.raises(CompileError, match=r"need NVRTC 12\.8 or later, not 12\.6"):
        compiler.compile_source(EMPTY)


@pytest.mark.parametrize(("version", "has_a_cache"), [("12.8", False), ("12.9", True), ("12.10", True), ("13.0", True)])
def test_only_an_nvrtc_with_a_cache_is_told_to_leave_it(monkeypatch, version, has_a_cache):
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version)
    assert (b"--no-cache" in compiler._options()) == has_a_cache
