"""The models of which `tests/data/v1_*` were saved by the first release. Pickles name `Block` and `GatedMLP` here."""

import torch
from torch import nn

import ottava
from ottava.recipe import DelayedScaling, Float8BlockScaling

RECIPE = DelayedScaling(amax_history_len=4)


class GatedMLP(nn.Module):
    def __init__(self, inner=48):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, inner), nn.Linear(32, inner), nn.Linear(inner, 32)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Has each kind of module that `convert` takes."""

    def __init__(self):
        super().__init__()
        self.norm, self.post_norm, self.mlp = nn.LayerNorm(32), nn.RMSNorm(32), GatedMLP()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        y = self.norm(x)
        x = x + self.q_proj(y) * self.k_proj(y) + self.v_proj(y)
        return x + self.mlp(self.post_norm(x))


def native(**options):
    quiet = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": "cpu"}
    return nn.Sequential(
        ottava.TransformerLayer(32, 48, 2, **quiet, **options),
        ottava.TransformerLayer(32, 48, 2, 1, normalization="RMSNorm", activation="swiglu", **quiet, **options),
        ottava.LayerNormLinear(32, 32, device="cpu"),
        ottava.LayerNorm(32, device="cpu"),
        ottava.RMSNorm(32, device="cpu"),
        ottava.Linear(32, 32, device="cpu"),
    )


def native_fp8_weights():
    with ottava.quantized_model_init():
        model = native(fuse_qkv_params=True)
    with ottava.quantized_model_init(recipe=Float8BlockScaling()):
        return model.append(ottava.Linear(32, 32, device="cpu"))


def converted(**options):
    model = nn.Sequential(Block())
    ottava.convert(model, min_features=16, include=["*", "0.v_proj"], **options)
    return model


MODELS = {
    "native": native,
    "native_fp8_weights": native_fp8_weights,
    "converted": converted,
    "converted_delayed": lambda: converted(recipe=RECIPE, memory="lean"),
    "converted_fp8_weights": lambda: converted(fp8_weights=True, recipe=Float8BlockScaling()),
}


def train_step(name, model, x):
    """Returns the output and all the gradients of one step. A converted model runs by its own settings."""
    model.zero_grad()
    if name.startswith("native"):
        with ottava.autocast(recipe=RECIPE):
            y = model(x)
    else:
        y = model(x)
    y.square().mean().backward()
    return {"output": y.detach(), "gradients": torch.cat([p.grad.flatten() for p in model.parameters()])}
