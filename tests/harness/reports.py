"""Small models, and ways to run them and to read their reports."""

import torch
import torch.nn.functional as F
from torch import nn

import ottava
from harness.modules import build, region
from ottava._report import report
from ottava.recipe import DelayedScaling


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Tap(nn.Module):
    """A module that is not ours. It multiplies one value by `forward_factor`, and its gradient by `backward_factor`."""

    forward_factor = backward_factor = 1.0

    def forward(self, x):
        x = self._with_one_scaled(x, self.forward_factor)
        if x.requires_grad:
            x.register_hook(lambda grad: self._with_one_scaled(grad, self.backward_factor))
        return x

    @staticmethod
    def _with_one_scaled(x, factor):
        factors = torch.ones_like(x)
        factors.view(-1)[:1].fill_(factor)
        return x * factors


def linear(device, inputs=32, outputs=32, **options):
    return build("Linear", inputs, outputs, device, **options)


def chain(device):
    """Linear layers 0, 2 and 4, with a tap after each."""
    return nn.Sequential(*(part for _ in range(3) for part in (linear(device), Tap())))


def transformer(device, **options):
    return nn.Sequential(*(build("TransformerLayer", 32, 48, device, **options) for _ in range(2)))


def converted(device, **options):
    """A lone linear layer 0 and a fused MLP 1."""
    model = nn.Sequential(nn.Linear(32, 32), Gated()).to(device)
    ottava.convert(model, min_features=16, emulate=True, **options)
    return model


def batch(device, seed=0, dtype=torch.float32):
    return torch.randn(12, 2, 32, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def emulating(recipe):
    """On a GPU, emulation also keeps advice on speed out of the report of these tiny layers."""
    return ottava.autocast(recipe is not None, recipe=recipe, emulate=True)


def train(model, x, how, call=None):
    """One step in `how`: a mode of `modules.running`, a recipe to emulate, or None for no region at all."""
    x = x.detach().requires_grad_()
    with torch.enable_grad() if how is None else region(how, x.device) if isinstance(how, str) else emulating(how):
        y = (call or model)(x)
    F.mse_loss(y.float(), torch.ones_like(y, dtype=torch.float32)).backward()
    return y.detach(), x.grad


def feed(layer, recipe, amaxes, device):
    """Steps on one input, scaled to each of `amaxes` in turn."""
    x = batch(device)
    for amax in amaxes:
        with emulating(recipe):
            layer(x * (amax / x.abs().max())).sum().backward()


def rows(model):
    return {(row.layer, row.tensor): row for row in report(model).rows}


def delayed(length=16, **options):
    return DelayedScaling(amax_history_len=length, **options)
