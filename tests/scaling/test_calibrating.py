"""`autocast(enabled=False, calibrating=True)`"""

import pytest
import torch
import torch.nn.functional as F

import ottava
from harness.modules import build, region
from ottava.recipe import DelayedScaling, Float8CurrentScaling


def calibrated(device):
    mlp, batches = build("LayerNormMLP", device=device), torch.randn(3, 8, 64, device=device)
    with torch.no_grad(), ottava.autocast(False, True, DelayedScaling(amax_history_len=4)):
        outputs = [mlp(x) for x in batches]
    assert torch.equal(outputs[0], mlp.requires_grad_(False)(batches[0]).detach())
    normalized = F.layer_norm(batches, (64,), mlp.layer_norm_weight, mlp.layer_norm_bias)
    hidden = F.gelu(F.linear(normalized, mlp.fc1_weight, mlp.fc1_bias), approximate="tanh")
    tensors = normalized, mlp.fc1_weight, hidden[:0], hidden, mlp.fc2_weight, hidden[:0]
    return mlp, torch.tensor([t.abs().max() if t.numel() else 0 for t in tensors], device=device)


def test_amaxes_are_collected_in_high_precision(device):
    mlp, amaxes = calibrated(device)
    torch.testing.assert_close(mlp.fp8_meta["scaling_fwd"].amax_history[0], amaxes, rtol=2e-3, atol=0)
    assert (mlp.fp8_meta["scaling_fwd"].scale == 1).all()


@pytest.mark.parametrize("through_a_file", [False, True])
def test_inference_then_uses_them(device, through_a_file):
    mlp, amaxes = calibrated(device)
    if through_a_file:
        state, mlp = mlp.state_dict(), build("LayerNormMLP", device=device)
        mlp.load_state_dict(state)
    x = torch.randn(8, 64, device=device)
    with torch.no_grad(), region("delayed", device):
        assert torch.equal(mlp(x)[:3], mlp(torch.cat((x[:3], x[3:] * 0)))[:3]), "the scales do not depend on the batch"
    expected = torch.where(amaxes > 0, 448 / amaxes, 1)
    torch.testing.assert_close(mlp.fp8_meta["scaling_fwd"].scale, expected, rtol=2e-3, atol=0)


def test_a_recipe_without_state_has_nothing_to_collect():
    layer = build("Linear")
    with ottava.autocast(False, True, Float8CurrentScaling()):
        layer(torch.randn(4, 64)).sum().backward()
    assert "scaling_fwd" not in layer.fp8_meta
