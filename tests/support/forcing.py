"""Runs a call on a kernel of the test's choosing, not the cost model's, and sees which kernels ran."""

import contextlib
from unittest import mock

import torch

from fusedfp8._functional import shortcut
from fusedfp8._jit.parallel import compile_all
from fusedfp8._launch import planner
from fusedfp8._planning import choice
from fusedfp8._planning.config import MAX_CLUSTER, legal_configs, splits_of
from fusedfp8._planning.problem import Grouping
from fusedfp8._planning.source import gemm_source
from fusedfp8._torch_ops import dispatch


@contextlib.contextmanager
def no_launchers():
    with (
        mock.patch.multiple(dispatch, _launchers={}, _chain_launchers={}, _expert_layers={}, _expert_gradients={}),
        mock.patch.multiple(shortcut, _layers={}, _last_calls={}),
    ):
        yield


@contextlib.contextmanager
def casting_apart(always):
    """Wherever a call may, or never."""
    with mock.patch.object(planner, "apart_is_faster", lambda *_: lambda _: always), no_launchers():
        yield


@contextlib.contextmanager
def _choosing(chooser):
    with mock.patch.object(planner, "chooser", chooser), casting_apart(False):
        yield


def gradient_of(problem):
    if problem.grouping is Grouping.K:
        return "weight"
    return "input" if problem.weight_transposed else ""


def problem_of(run, gradient=""):
    """With the K that it was called with."""

    class Found(Exception):
        pass

    def chooser(problem, *settings):
        def choose(tokens):
            raise Found(problem.with_tokens(tokens)[0])

        return choose if gradient_of(problem) == gradient else choice.chooser(problem, *settings)

    try:
        with _choosing(chooser), torch.autograd.set_multithreading_enabled(False):
            run()
    except Found as found:
        return found.args[0]
    raise AssertionError("the call did not reach the kernels")


def forced(wanted, config, split):
    """Other problems in the same call keep the cost model's choice."""

    def chooser(problem, *settings):
        return (lambda _: (config, split)) if problem == wanted.as_compiled else choice.chooser(problem, *settings)

    return _choosing(chooser)


def one_of_each_family(configs):
    """The smallest and largest tile for each way of moving the operands."""
    families = {}
    for config in sorted(configs, key=lambda config: (config.tile_m * config.tile_n, config.tile_m)):
        key = (
            config.swap_ab,
            not config.swap_ab and config.tile_m < 128,
            config.multicast,
            config.token_source,
            config.weight_source,
            config.cast_warps,
            config.ctas_per_sm,
            config.casters,
        )
        families.setdefault(key, []).append(config)
    return list(dict.fromkeys(config for family in families.values() for config in (family[0], family[-1])))


def largest_of_each_family(configs):
    """The largest tile is the shortest of registers."""
    ordered = sorted(configs, key=lambda config: (config.tile_m * config.tile_n, config.tile_n))
    return list({config._replace(tile_m=0, tile_n=0): config for config in ordered}.values())


def on_every_kernel(run, select=list, gradient=""):
    """Yields `(config, split, run())` for the legal kernels, at splits of 1, 2, 3 and the largest cluster."""
    problem = problem_of(run, gradient)
    configs = select(legal_configs(problem))
    compile_all(gemm_source(problem, config) for config in configs)
    for config in configs:
        splits = [split for split in splits_of(problem, config) if split <= MAX_CLUSTER]
        for split in sorted({*splits[:3], splits[-1]}):
            with forced(problem, config, split):
                yield config, split, run()


def gpu_activity(run):
    """The names of the kernels, copies and memsets of one warm call."""
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
