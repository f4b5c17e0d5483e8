"""What the pass did with a GEMM, in words."""

from dataclasses import dataclass, field

SUMMARY = "fusedfp8_summary"  # in the `meta` of each GEMM that the pass has seen


@dataclass
class Summary:
    fused: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # what was not, and why
