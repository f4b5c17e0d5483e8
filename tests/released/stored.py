"""The modules and models that are stored: as small as they can be with more than one block."""

import torch

import fusedfp8

WIDTH = 144
RECIPES = {
    "default": fusedfp8.Recipe(),
    "power_of_two": fusedfp8.Recipe(power_of_two=True),
    "256": fusedfp8.Recipe(block_k=256),
    "token": fusedfp8.Recipe("token", "channel"),
}
MODULES = {
    "linear": (fusedfp8.FusedFP8Linear, WIDTH, 130),
    "mlp": (fusedfp8.FusedFP8MLP, WIDTH, 8, 0.25),  # an eps large enough to be missed
    "experts": (fusedfp8.FusedFP8Experts, 2, WIDTH, 8),
}
MODELS = {
    "gpt2": dict(n_embd=40, n_inner=WIDTH, n_layer=1, n_head=2, n_positions=8),
    "qwen3_moe": dict(
        hidden_size=48,
        num_hidden_layers=1,
        num_attention_heads=3,
        num_key_value_heads=1,
        head_dim=48,
        num_experts=2,
        num_experts_per_tok=2,  # with every expert chosen, no rounding can flip the routing
        moe_intermediate_size=16,
    ),
}
DENSE = dict(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
# Each has a kind of checkpoint of its own.
OTHER_MODELS = {
    "llama": dict(DENSE, hidden_size=64, intermediate_size=192, head_dim=64),  # its blocks are stored as 64x64
    "gpt_oss": dict(
        DENSE,
        hidden_size=48,
        intermediate_size=16,
        head_dim=48,
        num_local_experts=2,
        num_experts_per_tok=2,
        layer_types=["full_attention"],
    ),
}
TOKENS = torch.arange(3, 9).view(1, 6)


def build_module(kind, recipe):
    cls, *sizes = MODULES[kind]
    return cls(*sizes, recipe=RECIPES[recipe], dtype=torch.bfloat16)


def call_module(module, device="cpu"):
    x = torch.arange(3 * WIDTH).view(3, WIDTH) * 37 % 101 / 32 - 1.5  # not random: a generator may change
    routing = torch.tensor([[0, 1], [1, 0], [1, 1]]), torch.tensor([[0.75, 0.25]] * 3)
    inputs = (x, *routing) if isinstance(module, fusedfp8.FusedFP8Experts) else (x,)
    return module.to(device)(*(each.to(device) for each in inputs))


def build_mlp():
    layers = torch.nn.Linear(WIDTH, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)
    return torch.nn.Sequential(*layers).bfloat16()


def build_model(kind, recipe="default", freeze=True, transparent=False, fuse=False):
    import transformers

    config = transformers.AutoConfig.for_model(
        kind, vocab_size=16, bos_token_id=1, eos_token_id=2, initializer_range=0.1, **(MODELS | OTHER_MODELS)[kind]
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    fusedfp8.convert(model, freeze=freeze, transparent=transparent, fuse=fuse, recipe=RECIPES[recipe], min_features=0)
    return model
