"""The four kinds of model that a user can have, and one way to run them all."""

import contextlib

import pytest
import torch
from torch import nn

import ottava
from harness.modules import CPU, FP32, RECIPES, build, gap, noise_like, region
from ottava._runtime import hardware

KINDS = ("layer", "stored", "converted", "converted-stored")  # "stored": the weights are held in FP8.
FP8 = ("delayed", "current", "block")
every_kind = pytest.mark.parametrize("kind", KINDS)
trainable_kinds = pytest.mark.parametrize("kind", ["layer", "converted"])
every_recipe = pytest.mark.parametrize("mode", FP8)


class GatedMLP(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down_proj, self.act_fn = nn.Linear(inner, width, bias=False), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Plain PyTorch with all that `convert` takes over: norms, layers that share an input, and a gated MLP."""

    def __init__(self, width, inner):
        super().__init__()
        self.norms = nn.ModuleList((nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-5)))
        self.mixer = nn.ModuleDict({name: nn.Linear(width, width) for name in ("k_proj", "v_proj", "o_proj")})
        self.mlp = GatedMLP(width, inner)

    def forward(self, x):
        normalized = self.norms[0](x)
        x = x + self.mixer.o_proj(self.mixer.k_proj(normalized).sigmoid() * self.mixer.v_proj(normalized))
        return x + self.mlp(self.norms[1](x))


def make(kind, mode, device=CPU, dtype=FP32, width=32, inner=48):
    """A model from `[sequence, batch, width]` to the same. A converted one runs in `mode` with no region around it."""
    recipe, stored = RECIPES[mode][0], kind.endswith("stored")
    if kind.startswith("converted"):
        model, support = Block(width, inner).to(device, dtype), hardware.support(device)
        emulate = bool(support.no_block_scaling if mode == "block" else support.no_fp8)
        options = {"recipe": recipe, "enabled": recipe is not None, "emulate": emulate, "fp8_weights": stored}
        left = ottava.convert(model, min_features=16, **options).left
        assert left.keys() == ({"mlp"} if stored and mode == "block" and inner % 128 else set())
        model.own_mode = mode
        return model
    model = build("TransformerLayer", width, inner, device, dtype, fuse_qkv_params=True)
    if stored:
        weights = model.state_dict()
        with ottava.quantized_model_init(recipe=recipe):
            model = ottava.TransformerLayer(
                width, inner, 4, None, 1e-5, 0.0, 0.0, fuse_qkv_params=True, params_dtype=dtype, device=device
            )
        model.load_state_dict(weights)
    return model


def on_device(kind, mode, device):
    """The sizes of the other tests that use the GPU, so that few new kernels are compiled."""
    return make(kind, mode, device, torch.bfloat16, 128, 256)


def region_for(model, mode, device=CPU):
    return contextlib.nullcontext() if getattr(model, "own_mode", None) == mode else region(mode, device)


def forward(model, x, mode, **call):
    with region_for(model, mode, x.device):
        return model(x, **call)


def step(model, x, mode, grad=1.0, run=forward, **call):
    """The output and the gradients. `grad` is the output's gradient, or the size of a random one."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = run(model, x, mode, **call)
    y.backward(grad if torch.is_tensor(grad) else grad * noise_like(y))
    return {"output": y.detach(), "input": x.grad} | {name: p.grad for name, p in model.named_parameters()}


def batch(size=1.0, tokens=6):
    return size * torch.randn(tokens, 2, 32)


def assert_near(actual, exact):
    """FP8's own error in these models is up to a tenth. A scale that saturates or flushes gives several times that."""
    for name, target in exact.items():
        assert gap(actual[name], target) <= 0.2 * target.double().norm(), name
