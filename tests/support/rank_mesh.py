"""The mesh of a script that torchrun has started."""

import functools
import os

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

COLLECTIVES = torch.ops._c10d_functional


def through_the_host(collective, tensor, *rest):
    return COLLECTIVES.wait_tensor(collective(tensor.cpu(), *rest)).to(tensor.device)


def mesh_of_all_ranks(device):
    """NCCL refuses ranks that share a card, so those use gloo."""
    ranks = int(os.environ["WORLD_SIZE"])
    if device == "cpu" or ranks <= torch.cuda.device_count():
        return init_device_mesh(device, (ranks,))
    distributed.init_process_group("gloo")
    # DTensor's gather crashes in gloo on a GPU's memory.
    gather = functools.partial(through_the_host, COLLECTIVES.all_gather_into_tensor)
    torch.library.impl("_c10d_functional::all_gather_into_tensor", "cuda", gather)
    return DeviceMesh.from_group(distributed.group.WORLD, device)
