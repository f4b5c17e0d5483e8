"""The mesh of a script that torchrun has started."""

import os

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def mesh_of_all_ranks(device):
    """NCCL refuses ranks that share a card, so those use gloo."""
    ranks = int(os.environ["WORLD_SIZE"])
    if device == "cpu" or ranks <= torch.cuda.device_count():
        return init_device_mesh(device, (ranks,))
    distributed.init_process_group("gloo")
    return DeviceMesh.from_group(distributed.group.WORLD, device)
