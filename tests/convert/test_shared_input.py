"""Neighbouring layers quantize their common input once, and never use a cast that is out of date."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import assert_equal
from ottava._scaling.plan import SharedInput

pytestmark = pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")


class InARow(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return self.q_proj(x) + self.k_proj(x).view(x.shape) * self.v_proj(x)


class WritesThroughData(InARow):
    def forward(self, x):
        query = self.q_proj(x)
        x.data.mul_(-2)
        return query + self.k_proj(x) * self.v_proj(x)


class WritesInPlace(InARow):
    def forward(self, x):
        query = self.q_proj(x)
        x *= -2
        return query + self.k_proj(x) * self.v_proj(x)


class CheckpointsOne(InARow):
    def forward(self, x):
        return self.q_proj(x) + checkpoint(self.k_proj, x, use_reentrant=False) * self.v_proj(x)


def converted(model, device):
    model = model.to(device, torch.bfloat16)
    return model, ottava.convert(model, min_features=16, include=["*", "v_proj"])


def unshared(model):
    model = copy.deepcopy(model)
    for layer in model.children():
        layer._shared = None
    return model


def results(model, x):
    x = x.clone().requires_grad_()
    y = model(x.clone())
    return y, *torch.autograd.grad(y.sum(), [x, *(p for p in model.parameters() if p.requires_grad)])


@pytest.fixture
def x(device):
    return torch.randn(16, 32).to(device, torch.bfloat16)


@pytest.fixture
def reuses(monkeypatch):
    """For each look into a shared input, whether it found a cast."""
    found, lookup = [], SharedInput.lookup

    def watched(shared, want):
        forms = lookup(shared, want)
        found.append(forms is not None)
        return forms

    monkeypatch.setattr(SharedInput, "lookup", watched)
    return found


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_each_call_of_the_parent_casts_once(device, x, reuses, copied):
    model, account = converted(InARow(), device)
    model = copied(model)
    for _ in range(2):
        assert_equal(results(model, x), results(unshared(model), x))
    assert reuses == [False, True, True] * 2
    assert "quantized once" in account.converted["k_proj"]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", [InARow, WritesThroughData, WritesInPlace, CheckpointsOne])
def test_sharing_changes_no_result(device, x, kind, frozen):
    model, account = converted(kind(), device)
    model.q_proj.requires_grad_(not frozen)
    assert_equal(results(model, x), results(unshared(model), x))
    assert ("quantized once" in account.converted["k_proj"]) == (kind in (InARow, WritesInPlace))


def test_nothing_is_shared_outside_a_call_of_the_parent(device, x, reuses):
    model, _ = converted(InARow(), device)
    with pytest.raises(ValueError, match="last dimension"):
        model(x[:, :16])
    model.q_proj(x)
    x.data.mul_(-2)
    assert_equal(model.k_proj(x), unshared(model).k_proj(x))
    assert not reuses


def test_nothing_is_shared_across_a_hook(device, x):
    model, _ = converted(InARow(), device)
    model.k_proj.register_forward_pre_hook(lambda _, args: args[0].data.mul_(-2) is None or None)
    assert_equal(results(model, x), results(unshared(model), x))


def test_converting_again_adds_no_hooks(device):
    model, _ = converted(converted(InARow(), device)[0], device)
    assert len(model._forward_pre_hooks) == len(model._forward_hooks) == 1


def test_a_llama_that_is_not_fused_shares_the_input_of_its_attention(causal_lm, device, reuses):
    model = causal_lm(device=device, dtype=torch.bfloat16, attn_implementation="eager")
    ottava.convert(model, min_features=16)
    model(torch.randint(96, (2, 8), device=device))
    assert reuses == [False, True, True] * 2
