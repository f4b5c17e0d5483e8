import os

import pytest
import torch

import fusedfp8
from fusedfp8._jit import cache
from fusedfp8._jit.compiler import Compiled

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers fill the cores, and spinning threads would slow them tenfold


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The reference and the kernels must pass the same tests."""
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_default_settings():
    torch.manual_seed(0)
    yield
    fusedfp8.set_sm_limit(None)
    fusedfp8.set_batch_invariant(False)


@pytest.fixture
def stub_compiler(monkeypatch):
    """For tests of which kernels are listed."""
    monkeypatch.setattr(cache, "compile_source", lambda source: Compiled(b"cubin", ""))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # Inductor's disk cache does not notice a change to an op's fake implementation.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
