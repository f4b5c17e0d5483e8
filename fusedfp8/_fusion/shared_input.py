"""Layers that train on one input: one forward GEMM, one for the input's gradient, and one for the weights'."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._calls.call import MAX_WEIGHTS, Gradient, Training
from .._formats.blocks import BLOCK, scale_block_stride
from .._ops.chain import NO_OPS
from . import nodes
from .gemm import Gemm, adding_like, call_of, checkpoint_of, dtype_of, hand_over, read_gemm, rewrite, write_gemm
from .limits import Limits
from .nodes import Builder, same, value, width
from .side_by_side import SIDE_BY_SIDE

aten = torch.ops.aten
# Apart, a gate's derivative is read twice, while the GEMMs' work grows with their input's width. From this width on,
# the cost model puts the loss under 2% of the MLP's time.
LEAST_WIDTH_APART = 4096


def teams(
    gemms: Iterable[Gemm], key: Callable[[Gemm], Hashable], fits: Callable[[list[Gemm]], bool]
) -> list[list[Gemm]]:
    """Each team's first GEMM is its earliest, and has all that the others read ahead of it."""
    found: dict[Hashable, list[list[Gemm]]] = defaultdict(list)
    for gemm in sorted(gemms, key=lambda each: each.node):
        candidates = found[key(gemm)]
        for team in candidates:
            if len(team) < MAX_WEIGHTS and fits([*team, gemm]) and _is_independent(gemm, team):
                team.append(gemm)
                break
        else:
            candidates.append([gemm])
    return [team for candidates in found.values() for team in candidates]


def _is_independent(gemm: Gemm, team: Sequence[Gemm]) -> bool:
    """One layer's weight, or its dy, may be computed from another's result."""
    earliest = min(each.node for each in team)
    return nodes.needed_after(gemm.node.all_input_nodes, earliest).isdisjoint(each.node for each in team)


def _gather(team: Sequence[Gemm]) -> fx.Node | None:
    """Moves what they read ahead of the earliest, which it returns. Joining others may have made that impossible."""
    if not all(_is_independent(each, team) for each in team):
        return None
    earliest = min(each.node for each in team)
    nodes.hoist([node for each in team for node in each.node.all_input_nodes], earliest)
    return earliest


def _refreshed(team: Sequence[Gemm], builder: Builder) -> list[Gemm]:
    return [read_gemm(each.node, builder) for each in team]


# ---- The forward pass


def forward_teams(layers: Iterable[Gemm]) -> list[list[Gemm]]:
    def key(gemm: Gemm) -> Hashable:
        call = gemm.call
        return nodes.identity(call.x), call.recipe, call.out_dtype, dtype_of(call.weight), checkpoint_of(gemm.node)

    return teams(
        layers, key, lambda team: len({dtype_of(bias) for each in team for bias in each.call.chain.tensors}) < 2
    )


def join_forward(team: Sequence[Gemm], builder: Builder) -> Gemm | None:
    team = _refreshed(team, builder)
    if not (anchor := _gather(team)):
        return None
    trainer = next(each for each in team if each.transposed_copy)
    weights = [weight for each in team for weight in each.joinable_weights]
    with adding_like(anchor):
        joined = rewrite(trainer, trainer.call._replace(weights=weights, chain=NO_OPS), builder)
        for gemm, product in zip(team, joined.outputs.products):
            hand_over(gemm.product, product, builder)
            for old, new in zip(gemm.transposed_copy, joined.transposed_copy):
                old.replace_all_uses_with(new)
    for gemm in team:
        gemm.erase()
    return joined


# ---- The backward pass


def gradient_teams(gemms: Iterable[Gemm], limits: Limits) -> list[list[Gemm]]:
    """Of the GEMMs for an input's gradient, those whose products are only added up."""

    def key(gemm: Gemm) -> Hashable:
        call = gemm.call
        path = _way_to_total(gemm.product, limits)
        return path[-1], call.recipe, call.out_dtype, dtype_of(call.x), dtype_of(call.weight)

    def fits(team: list[Gemm]) -> bool:
        ragged = [each for each in team if _is_ragged(each)]
        bias_dtypes = {each.call.training.bias_dtype for each in team} - {None}
        return nodes.same_matrix(team[0].product, team[-1].product) and len(ragged) < 2 and len(bias_dtypes) < 2

    return [team for team in teams(gemms, key, fits) if len(team) > 1]


def _is_ragged(gemm: Gemm) -> bool:
    return not same(width(gemm.call.x) % BLOCK, 0)


def _is_sum(node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    return all(
        nodes.is_tensor(term)
        and dtype_of(term) == dtype_of(node)
        and nodes.same_shape(value(term).shape, value(node).shape)
        for term in node.all_input_nodes
    )


def _way_to_total(product: fx.Node, limits: Limits) -> list[fx.Node]:
    """It goes through sums, casts and reshapes, as long as nothing else reads them."""
    path = [product]
    while len(path[-1].users) == 1:
        (user,) = path[-1].users
        if not (limits.may_take(user) and (_is_sum(user) or nodes.is_reshape(user) or nodes.is_cast(user))):
            break
        path.append(user)
    return path


def why_apart(team: Sequence[Gemm]) -> str:
    if not _joining_pays(team):
        return "copying their output gradients together would cost more"
    return "it would raise the step's peak memory" if _joining_sets_the_peak(team) else ""


def _joining_pays(team: Sequence[Gemm]) -> bool:
    """Inductor computes a dy where the GEMM wants it, but must copy one that is in memory for another reason.

    Each GEMM that goes saves writing and reading a product. The launches that go are counted as one more.
    """
    copied = sum(width(each.call.x) for each in team if not _is_made_for(each))
    return statically_known_true(copied <= len(team) * width(team[0].product))


def _joining_sets_the_peak(team: Sequence[Gemm]) -> bool:
    """For a large MLP's gate and up. One launch would hold two FP8 copies of both their dys, beside all that is saved.

    Apart, each holds half of that, and what only the first one's derivative reads is freed before the second.
    """
    hidden = width(team[0].product)
    return statically_known_true(hidden >= LEAST_WIDTH_APART) and all(
        each.transposed_copy and _is_made_for(each) and statically_known_true(width(each.call.x) >= 2 * hidden)
        for each in team
    )


def _is_made_for(gemm: Gemm) -> bool:
    base = nodes.original(gemm.call.x, nodes.is_view)
    return not nodes.is_in_memory(base) and nodes.readers(base, nodes.is_view) == [gemm.node]


def join_gradients(team: Sequence[Gemm], limits: Limits) -> Gemm | None:
    builder = limits.builder
    # Autograd meets the layers last to first. Only the last dy may end inside a block.
    team = sorted(reversed(_refreshed(team, builder)), key=_is_ragged)
    if not (anchor := _gather(team)):
        return None
    trainers = [each for each in team if each.transposed_copy]
    bias_dtype = next(filter(None, (each.call.training.bias_dtype for each in trainers)), None)
    with adding_like(anchor):
        call = team[0].call._replace(
            x=builder.call(SIDE_BY_SIDE, [each.call.x for each in team]),
            weights=[each.call.weights[0] for each in team],
            training=Training(Gradient.INPUT, bool(trainers), bias_dtype),
        )
        joined = write_gemm(call, builder)
        hand_over(team[0].product, joined.product, builder)
        if weight_gemms := _weight_gemms(team, builder):
            _join_weight_gradients(joined, weight_gemms, builder)
        else:
            _share_out_copy(joined, team, builder)
    for gemm in team[1:]:
        _leave_out(gemm.product, limits)
    for gemm in [*weight_gemms, *team]:
        gemm.erase()
    return joined


def _leave_out(product: fx.Node, limits: Limits) -> None:
    path = _way_to_total(product, limits)
    term, total = next(pair for pair in itertools.pairwise(path) if _is_sum(pair[1]))
    total.replace_all_uses_with(next(each for each in total.all_input_nodes if each is not term))
    nodes.erase_unread([total])


def _weight_gemms(team: Sequence[Gemm], builder: Builder) -> list[Gemm]:
    """Each one's GEMM for the weight's gradient, if they can be one. A gradient that goes into a buffer cannot."""
    readers = [{user for part in each.transposed_copy for user in part.users} for each in team]
    if not all(len(each) == 1 and call_of(*each) for each in readers):
        return []
    gemms = [read_gemm(each.pop(), builder) for each in readers]
    return gemms if len({(*each.call.weights, each.call.out_dtype) for each in gemms}) == 1 else []


def _join_weight_gradients(joined: Gemm, gemms: Sequence[Gemm], builder: Builder) -> None:
    values, scale = joined.transposed_copy
    training = Training(Gradient.WEIGHT, False, joined.call.training.bias_dtype)
    whole = write_gemm(gemms[0].call._replace(x=values, x_scale=scale, training=training), builder)
    start = 0
    for gemm in gemms:
        end = start + len(value(gemm.product))
        for old, new in ((gemm.product, whole.product), (gemm.outputs.bias_gradient, whole.outputs.bias_gradient)):
            if old is not None:
                old.replace_all_uses_with(builder.call(aten.slice.Tensor, new, 0, start, end))
        start = end


def _share_out_copy(joined: Gemm, team: Sequence[Gemm], builder: Builder) -> None:
    """Each layer that trains gets its own columns of the transposed copy."""
    start = 0
    for gemm in team:
        end = start + int(width(gemm.call.x))
        if gemm.transposed_copy:
            drops_sums = gemm.call.training.bias_dtype != joined.call.training.bias_dtype
            columns = functools.partial(_columns_of, start=start, end=end, drops_sums=drops_sums)
            for old, new in zip(gemm.transposed_copy, builder.trace(columns, joined.transposed_copy)):
                old.replace_all_uses_with(new)
        start = end


def _columns_of(copy: Sequence[Tensor], start: int, end: int, drops_sums: bool) -> list[Tensor]:
    """Its scales are gathered, and stay flat: see `empty_transposed_copy`."""
    values, scales = copy
    stride, own_stride = scale_block_stride(len(values)), scale_block_stride(end - start)
    count = scales.shape[0] // (stride * (1 + drops_sums)) * own_stride
    index = torch.ops.prims.iota(count, start=0, step=1, dtype=torch.int64, device=scales.device, requires_grad=False)
    return [
        values[start:end],
        scales[index.div(own_stride, rounding_mode="floor") * stride + index % own_stride + start],
    ]
