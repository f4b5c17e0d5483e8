import functools
import gc
import os

import forcing
import pytest
import torch

import fusedfp8
from fusedfp8._jit import cache
from fusedfp8._jit.compiler import Compiled
from fusedfp8._planning import cast_apart, choice

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
gc.set_threshold(100_000)  # tracing makes millions of objects, and by default every 700 start a collection
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers fill the cores, and spinning threads would slow them tenfold
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """transformers and Dynamo collect garbage often, and would each time search all that the imports have made."""
    gc.collect()
    gc.freeze()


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
def never_apart():
    """For tests of the GEMM's own cast, at token counts where a separate one is faster."""
    with forcing.casting_apart(False):
        yield


@pytest.fixture
def always_apart():
    with forcing.casting_apart(True):
        yield


short_menu = functools.cache(choice._menu.__wrapped__)


@pytest.fixture
def short_menus(monkeypatch):
    """For tests of which kernels are listed. Any menu will do, so theirs come from fewer token counts."""

    def forget_choices():
        choice.chooser.cache_clear()
        cast_apart.apart_is_faster.cache_clear()

    monkeypatch.setattr(choice, "MENU_TOKENS", (1, 64, 512, choice.MENU_TOKENS[-1]))
    monkeypatch.setattr(choice, "MORE_EXPERT_ROWS", ())
    monkeypatch.setattr(choice, "_menu", short_menu)
    forget_choices()
    yield
    forget_choices()


@pytest.fixture
def stub_compiler(monkeypatch, short_menus):
    monkeypatch.setattr(cache, "compile_source", lambda source: Compiled(b"cubin", ""))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # Inductor's disk cache does not notice a change to an op's fake implementation.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
