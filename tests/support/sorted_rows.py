"""Rows that are sorted by expert."""

import torch

# Empty experts first, last and between; runs that start anywhere; odd and even counts of every tile.
SIZES = [0, 1, 127, 0, 33, 300, 129, 16, 0]


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, device=device, dtype=dtype)


def runs(sizes):
    ends = torch.tensor(sizes).cumsum(0).tolist()
    return [slice(end - size, end) for size, end in zip(sizes, ends)]


def offsets_of(sizes, device):
    return integers([run.stop for run in runs(sizes)], device)
