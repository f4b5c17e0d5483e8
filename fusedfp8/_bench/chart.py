"""Draws a benchmark's ratios against the token count."""

from collections.abc import Mapping
from pathlib import Path


def draw(means: Mapping[int, Mapping[str, float]], title: str, file: Path) -> None:
    """`means` has each ratio's value for each token count."""
    from matplotlib.figure import Figure  # an extra

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes, counts = figure.subplots(), sorted(means)
    for name in dict.fromkeys(name for ratios in means.values() for name in ratios):
        points = [(count, means[count][name]) for count in counts if name in means[count]]
        axes.plot(*zip(*points), marker="o", label=name)
    axes.axhline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, map(str, counts))
    axes.set(title=title, xlabel="tokens", ylabel="ratio")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file)
