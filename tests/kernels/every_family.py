"""Launches every kernel family once, for compute-sanitizer. docs/kernel.md has the commands."""

import argparse

import chains
import forcing
import torch
from workloads import WORKLOADS

import fusedfp8
from fusedfp8._jit.render import Program, render
from fusedfp8._planning import source


def render_for(tool):
    """See the macros in `instructions/base.cuh`."""

    def with_macro(*arguments, **values):
        program = render(*arguments, **values)
        return Program(program.name, f"#define FOR_{tool.upper()} true\n{program.text}")

    return with_macro


def run_chains(*tiling):
    for name, m in (("ragged block", 5), ("odd block", 29), ("ragged mlp", 13)):
        steps = chains.CHAINS[name](m, "cuda")
        with chains.forced(*tiling):
            chains.run(steps)
        torch.cuda.synchronize()
        print(f"chains: {name}, {m} tokens", flush=True)


def run_row_passes():
    for k in (77, 3072):
        x, w = torch.randn(2, 5, k, device="cuda").bfloat16(), torch.randn(64, k, device="cuda").bfloat16()
        ops = [fusedfp8.prologues.layer_norm(w[0], w[1]), fusedfp8.prologues.rms_norm(w[2])]
        fusedfp8.linear(x, w, prologue=ops)
        torch.cuda.synchronize()
        print(f"row-passes: {k} columns", flush=True)


if __name__ == "__main__":
    names = [*WORKLOADS, "chains", "row-passes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=names, help=f"any of {', '.join(names)}")
    parser.add_argument(
        "--forms", choices=["racecheck", "synccheck"], help="synchronize in the forms that this tool follows"
    )
    parser.add_argument("--unsplit", action="store_true", help="never split K over a cluster")
    options = parser.parse_args()
    if options.forms:
        source.render = render_for(options.forms)
    if "chains" in options.workloads:
        run_chains(4, 0 if options.unsplit else -1)
    if "row-passes" in options.workloads:
        run_row_passes()
    if options.unsplit:
        fusedfp8.set_batch_invariant(True)
        forcing.splits_of = lambda *_: [1]

    fusedfp8.set_sm_limit(8)  # so that CTAs take several tiles
    for name in filter(WORKLOADS.get, options.workloads):
        _, run, gradient = WORKLOADS[name](135, "cuda")
        for config, split, _ in forcing.on_every_kernel(run, forcing.one_of_each_family, gradient):
            torch.cuda.synchronize()
            print(f"{name}: {config.name}, split {split}", flush=True)
        print(f"{name} is done", flush=True)
