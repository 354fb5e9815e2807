"""Subclasses of `nn.Linear` that have a `forward` of their own."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ottava
from harness.language_models import batch, convert, step, worst

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")


class Delegating(nn.Linear):
    factor = 1  # It stands for what a probe cannot see, such as a collective that only runs under a mesh.

    def forward(self, x):
        return super().forward(x) * self.factor


class Multiplying(nn.Linear):
    def forward(self, input):
        return input @ self.weight.T + self.bias


class Stacked(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight, self.bias = (nn.Parameter(p.detach().unflatten(0, (2, -1))) for p in (self.weight, self.bias))

    def forward(self, x):
        return F.linear(x, self.weight.flatten(0, 1), bias=self.bias.flatten()).unflatten(-1, self.bias.shape)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *arguments):
        return F.linear(*arguments)


def results(layer, device):
    x = torch.randn(24, 32, generator=torch.Generator().manual_seed(1)).to(device).requires_grad_()
    y = layer(x).flatten(1)
    return [y, *(grad.flatten() for grad in torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]))]


@pytest.mark.parametrize("kind", [Delegating, Multiplying, Stacked])
def test_it_gives_what_a_converted_linear_does(kind, device):
    models = [
        nn.Sequential((torch.manual_seed(0) and each)(32, 64), nn.Identity()).to(device) for each in (kind, nn.Linear)
    ]
    assert [convert(model, include="0").share for model in models] == [1, 1]
    found, expected = (results(pickle.loads(pickle.dumps(model)), device) for model in models)
    torch.testing.assert_close(found, expected)
    compiled = torch.compile(models[0], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, device), expected)
    models[0](torch.ones(3, 32, device=device))
    assert [row.tensor for row in ottava.report(models[0]).rows] == ["input", "weight", "grad"]


def test_its_own_code_keeps_running_and_so_it_is_not_fused(causal_lm):
    original = causal_lm()
    original.model.layers[0].mlp.down_proj.__class__ = Delegating
    account = convert(model := copy.deepcopy(original), enabled=False)
    assert "model.layers.0.mlp.down_proj" in account.converted and "model.layers.0.mlp" in account.left
    for each in (model, original):
        each.model.layers[0].mlp.down_proj.factor = 3
    assert worst(step(model, batch()), step(original, batch())) < 1e-4


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.linear(x, self.weight, self.bias).relu(),
        lambda self, x: F.linear(x.float(), self.weight.float(), self.bias),
        lambda self, x: F.linear(F.dropout(x, 0.5, self.training), self.weight, self.bias),
        lambda self, x: torch.einsum("ti,oi->to", x, self.weight) + self.bias,
        lambda self, x: Opaque.apply(x, self.weight, self.bias),
    ],
)
def test_any_other_is_left(forward):
    model = nn.Sequential(type("Other", (nn.Linear,), {"forward": forward})(32, 64).eval())
    assert "a forward of its own" in convert(model, include="0").left["0"]
