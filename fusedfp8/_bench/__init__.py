"""Benchmarks: the timing method, the baselines and the suites."""
