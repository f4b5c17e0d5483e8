"""Lists the kernels that serving a model can need, from its config alone, for `fusedfp8 precompile`.

An engine cannot build its model without a GPU. So this reads transformers' model, and repeats what both engines do
to the layers with these names, and what the graph pass then fuses in vLLM.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ... import epilogues, prologues
from ..._checkpoints.files import read_blueprint
from ..._checkpoints.scheme import fp4_form
from ..._formats.blocks import FP8
from ..._formats.recipe import has_plain_blocks
from ..._frozen.fp4_layout import GPT_OSS
from ..._jit.render import Program
from ..._modules.frozen_layers import frozen_layers
from ..._planning.chain import chain_kernels
from ..._planning.problem import Problem
from ..._planning.source import chain_source
from ..._transformers_layers.experts import are_experts
from .dense import Dense
from .experts import GATES
from .fp4_experts import experts_class
from .kernels import dense_kernels, dense_problem, expert_kernels, meta
from .shards import Shard, Span
from .storage import FLOATS, Storage, is_router

# The matrices that an engine stacks in one layer.
STACKS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))
KEY_HEADS = ("k_proj", "v_proj")
SPLIT_BY_ROWS = ("q_proj", *KEY_HEADS, "qkv_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "gate_up_proj")
SPLIT_BY_COLUMNS = ("o_proj", "down_proj")
BEFORE_ATTENTION, GATED = ("q_proj", "qkv_proj", "q_a_proj"), ("gate_proj", "gate_up_proj")
AFTER_A_NORM = (*BEFORE_ATTENTION, "q_b_proj", *GATED)

Stack = tuple[tuple[str, int], ...]  # each matrix's name and rows


def model_kernels(source: str, dtype: torch.dtype, ranks: int, expert_parallel: bool) -> list[Program]:
    blueprint = read_blueprint(source)
    scheme = blueprint.scheme
    storage = FLOATS if scheme is None else FLOATS._replace(recipe=scheme.recipe, in_floats=False, scheme=scheme)
    model = blueprint.on_meta(dtype)
    layers = _Layers(blueprint.config.get_text_config(), storage, dtype, ranks)
    in_floats = fp4_form(frozen_layers(model)) == GPT_OSS  # all but its experts
    described = [] if in_floats else list(dict.fromkeys(_dense_layers(model)))
    kernels = [kernel for each in described for rank in range(ranks) for kernel in layers.dense(*each, rank)]
    kernels += (chain_source(each) for chain in layers.chains() for each in chain_kernels(chain))
    for module in {each.down_proj.shape: each for each in model.modules() if are_experts(each)}.values():
        kernels += layers.experts(module, expert_parallel)
    return kernels


def _dense_layers(model: Any) -> Iterator[tuple[Stack, int, bool]]:
    """Each with its columns, and whether it has a bias."""
    for prefix, parent in model.named_modules():
        layers = {
            name: child
            for name, child in parent.named_children()
            if isinstance(child, nn.Linear)
            and child is not model.get_output_embeddings()
            and not is_router(f"{prefix}.{name}")
        }
        stacks: list[tuple[str, ...]] = [names for names in STACKS if layers.keys() >= set(names)]
        stacks += [(name,) for name in layers if not any(name in names for names in stacks)]
        for names in stacks:
            first = layers[names[0]]
            yield tuple((name, layers[name].out_features) for name in names), first.in_features, first.bias is not None


class _Layers:
    def __init__(self, config: Any, storage: Storage, dtype: torch.dtype, ranks: int) -> None:
        self.storage, self.dtype, self.ranks = storage, dtype, ranks
        self.key_heads = getattr(config, "num_key_value_heads", None) or ranks
        self.gate = GATES.get(getattr(config, "hidden_act", "silu"))
        self.listed: set[object] = set()  # most ranks' shards are alike
        self.problems: dict[str, list[Problem]] = defaultdict(list)  # by the layer's name, with each of its fusions

    def dense(self, stack: Stack, columns: int, biased: bool, rank: int) -> list[Program]:
        name = stack[0][0]
        rows = [self._span(each, size, rank, SPLIT_BY_ROWS) for each, size in stack]
        shard = Shard.of(rows, self._span(name, columns, rank, SPLIT_BY_COLUMNS), self.storage.recipe)
        key = name, shard.shape, shard.pads_rows, shard.columns.offset, biased, biased and rank
        if key in self.listed:
            return []
        self.listed.add(key)
        layer = Dense(name, self.storage, shard, self.dtype)
        biases = {biased, False} if name in SPLIT_BY_COLUMNS else {biased}  # an engine may add it after the all-reduce
        calls = list(itertools.product(biases, self._fusions(layer)))
        self.problems[name] += (dense_problem(layer, bias, **fusion) for bias, fusion in calls)
        return [kernel for bias, fusion in calls for kernel in dense_kernels(layer, bias, **fusion)]

    def chains(self) -> Iterator[tuple[Problem, ...]]:
        """Of the layers listed so far: each MLP, and with one rank, the projections before and after it."""

        def named(*names: str) -> list[Problem]:
            return list(dict.fromkeys(each for name in names for each in self.problems[name]))

        def adds_residual(problem: Problem) -> bool:
            return any(op is epilogues.residual for op, _ in problem.ops)

        for gated, down in itertools.product(named(*GATED), named("down_proj")):
            if not (gated.out_dtype == down.x_dtype == FP8 and gated.out_width == down.k):
                continue
            yield gated, down
            for out in filter(adds_residual, named("o_proj") if gated.has_prologue else ()):
                yield out, gated, down
                following = named(*BEFORE_ATTENTION) if adds_residual(down) else ()
                yield from ((out, gated, down, each) for each in following if each.has_prologue)

    def experts(self, module: Any, expert_parallel: bool) -> list[Program]:
        (count, hidden, intermediate), storage, gate = module.down_proj.shape, self.storage, self.gate
        if form := fp4_form({"experts": module}):
            hidden, intermediate, storage, gate = (
                module.hidden,
                module.intermediate,
                storage._replace(fp4=form),
                module.activation,
            )
        if gate is None:
            return []
        counts = {count // self.ranks, -(-count // self.ranks)} - {0} if expert_parallel else {count}
        layer = functools.partial(experts_class(storage), "experts", storage, gate, dtype=self.dtype)
        layers = [layer((each, hidden, intermediate), 1 if expert_parallel else self.ranks) for each in counts]
        return [kernel for each in layers for kernel in expert_kernels(each)]

    def _span(self, name: str, whole: int, rank: int, split: tuple[str, ...]) -> Span:
        shards = 1 if name not in split else min(self.ranks, self.key_heads) if name in KEY_HEADS else self.ranks
        if whole % shards or self.ranks % shards:
            raise ValueError(f"--tensor-parallel-size must split {name}'s {whole} features evenly, not {self.ranks}")
        return Span.of_rank(whole, whole // shards, rank * shards // self.ranks)

    def _fusions(self, layer: Dense) -> Iterator[dict[str, Any]]:
        """Every combination, since an all-reduce, a router or LoRA can keep any of them out."""
        (n, k), passes_fp8 = layer.shard.shape, has_plain_blocks(self.storage.recipe)
        before: list[dict[str, Any]] = [{}]
        after: list[dict[str, Any]] = [{}]
        if layer.name in AFTER_A_NORM:
            before.append({"prologue": [prologues.rms_norm(meta(k, dtype=self.dtype))]})
        if layer.name == "down_proj" and passes_fp8:
            before.append({"takes_fp8": True})
        if layer.name in GATED and self.gate and not layer.kept_rows:
            after.append({"epilogue": [self.gate], "gives_fp8": passes_fp8})
        if layer.name in SPLIT_BY_COLUMNS and self.ranks == 1:
            after.append({"epilogue": [epilogues.residual(meta(1, n, dtype=self.dtype))]})
        return (first | second for first, second in itertools.product(before, after))
