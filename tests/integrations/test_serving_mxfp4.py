"""The layers that serve MXFP4 experts, with loaders that do what both engines' do."""

import pytest
import torch
from four_bit import random_matrices
from tiny_models import distance

from fusedfp8 import FP4Tensor, epilogues
from fusedfp8._integrations.serving import storage
from fusedfp8._integrations.serving.fp4_experts import GptOssExperts

EXPERTS, HIDDEN = 3, 160


def copy_into_the_corner(parameter, tensor, **unused):
    parameter.data[tuple(map(slice, tensor.shape))].copy_(tensor)


def new_rank(intermediate, ranks, rank, device):
    stored, sizes = storage.fp4_storage({"quant_method": "mxfp4"}, "_scale"), (EXPERTS, HIDDEN, intermediate)
    experts = GptOssExperts("experts", stored, epilogues.clamped_swiglu(), sizes, ranks, torch.bfloat16, rank)
    with torch.device(device):
        experts.create_weights(layer := torch.nn.Module(), copy_into_the_corner, None)
    return experts, layer


@pytest.mark.parametrize(
    ("intermediate", "ranks"), [(96, 1), (160, 2), (96, 4)], ids=["whole", "uneven", "one is idle"]
)
def test_the_ranks_sum_to_gpt_oss_s_layer(intermediate, ranks, device):
    gate_up, down = random_matrices(EXPERTS, 2 * intermediate, HIDDEN), random_matrices(EXPERTS, HIDDEN, intermediate)
    first_bias, last_bias = (torch.randn(EXPERTS, size).bfloat16() / 4 for size in (2 * intermediate, HIDDEN))
    x, (weights, ids) = torch.randn(20, HIDDEN).bfloat16(), torch.rand(20, EXPERTS).topk(2)
    total = 0
    for rank in range(ranks):
        experts, layer = new_rank(intermediate, ranks, rank, device)
        start, end = rank * experts.width, (rank + 1) * experts.width
        parts = {
            "w13_weight": gate_up[0][:, 2 * start : 2 * end],
            "w13_weight_scale": gate_up[1][:, 2 * start : 2 * end],
            "w13_bias": first_bias[:, 2 * start : 2 * end],
            "w2_weight": down[0][..., start // 2 : end // 2],
            "w2_weight_scale": down[1][..., start // 32 : end // 32],
            "w2_bias": last_bias * (rank == 0),
        }
        for name, parameter in layer.named_parameters():
            parameter.data.view(torch.uint8).fill_(255)  # NaN, as memory that an engine has discarded may be
            parameter.weight_loader(parameter, parts[name])
        experts.check_loaded(layer)
        total += experts.apply(layer, x.to(device), ids.to(device), weights.to(device)).float().cpu()

    sums = torch.einsum("tknh,th->tkn", FP4Tensor(*gate_up).dequantize()[ids], x.float()) + first_bias[ids]
    gate, up = sums[..., ::2].clamp(max=7), sums[..., 1::2].clamp(-7, 7)
    rows = torch.einsum("tkhi,tki->tkh", FP4Tensor(*down).dequantize()[ids], gate * (1.702 * gate).sigmoid() * (up + 1))
    assert distance(total, ((rows + last_bias[ids]) * weights[..., None]).sum(1)) < 0.05


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(EXPERTS, HIDDEN, 3), "scales must be MXFP4's"),
        (torch.ones(EXPERTS, HIDDEN, 2, dtype=torch.uint8), r"scales must be \[3, 160, 3\]"),
    ],
)
def test_a_tensor_that_the_engine_would_convert_or_pad_is_refused(tensor, message):
    scale = new_rank(96, 1, 0, "cpu")[1].w2_weight_scale
    with pytest.raises(ValueError, match=message):
        scale.weight_loader(scale, tensor)
