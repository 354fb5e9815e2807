"""Advice comes when the numbers call for it, and following it helps."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ottava
from harness.reports import batch, chain, converted, delayed, emulating, feed, linear, train
from ottava._report import monitor, report
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip
from ottava._scaling.region import Settings
from ottava._scaling.state import LatestCall
from ottava.models import GPT, GPTConfig
from ottava.recipe import Float8BlockScaling, Float8CurrentScaling, Format

CURRENT, BLOCK = Float8CurrentScaling(), Float8BlockScaling()


def advice_on(recipe, amaxes, device, warm_up=(1,)):
    layer = linear(device)
    feed(layer, recipe, warm_up, device)
    with monitor(layer):
        feed(layer, recipe, amaxes, device)
    return " ".join(report(layer).advice)


@pytest.mark.parametrize("recipe", [delayed(), CURRENT, BLOCK, None], ids=["delayed", "current", "block", "plain"])
def test_a_sound_run_gets_none(recipe, device):
    model = GPT(GPTConfig(hidden=32, layers=2, heads=2, ffn=64, sequence=16), device=device)
    optimizer, text = torch.optim.AdamW(model.parameters(), 1e-3), torch.tensor(list(__doc__.encode()), device=device)
    with monitor(model):
        for step in range(12):
            tokens = text.roll(step)[:51].view(3, 17)
            with emulating(recipe):
                logits = model(tokens[:, :-1])
            F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert report(model).advice == ()


@pytest.mark.parametrize("side", ["forward", "backward"])
@pytest.mark.parametrize(
    ("recipe", "watched"), [(delayed(), True), (delayed(), False), (CURRENT, True), (BLOCK, True), (None, True)]
)
def test_a_planted_spike_is_traced(recipe, watched, side, device):
    model = chain(device)
    with monitor(model if watched else nn.Identity()):
        for step in range(6):
            setattr(model[1 if side == "forward" else 3], f"{side}_factor", 3000.0 if step == 4 else 1.0)
            with emulating(recipe):
                y = model(batch(device, step))
            y.backward(batch(device, 10 + step))
    named = re.search(r"the (input|weight|output gradient) of \d", report(model).advice[0])[0]
    assert named == ("the input of 2" if side == "forward" else "the output gradient of 2")


def test_a_margin(device):
    assert "margin=3" in advice_on(delayed(), [1, 6], device)
    assert "margin=3" in advice_on(delayed(margin=1), [1, 6], device)
    assert advice_on(delayed(margin=3), [1, 6], device) == ""


def test_another_recipe_for_a_jump_that_no_margin_covers(device):
    assert "use Float8CurrentScaling" in advice_on(delayed(), [1, 100], device)


def test_a_longer_history(device):
    amaxes = [6, 1, 1, 1, 1] * 3
    assert "amax_history_len=16" in advice_on(delayed(2), amaxes, device, [6])
    assert 'amax_compute_algo="max"' in advice_on(delayed(amax_compute_algo="most_recent"), amaxes, device, [6])
    assert advice_on(delayed(16), amaxes, device, [6]) == ""


def test_a_shorter_history_or_a_smaller_margin(device):
    assert "a shorter amax_history_len" in advice_on(delayed(), [1, 1], device, [4000])
    assert "a shorter amax_history_len" in advice_on(delayed(), [1, 1], device, [1e6])
    assert advice_on(delayed(2), [1, 1], device, [4000, 1, 1]) == ""
    assert "a margin below 12" in advice_on(delayed(margin=12), [1], device)


def flushing(model, recipe, x, grad=None):
    with monitor(model):
        with emulating(recipe):
            y = model(x.requires_grad_())
        y.backward(torch.ones_like(y) if grad is None else grad)
    return " ".join(report(model).advice)


def test_block_scaling_for_a_token_that_stands_out(device):
    x = batch(device)
    x[0] *= 1e6
    assert "use Float8BlockScaling" in flushing(linear(device), CURRENT, x)
    assert flushing(linear(device), BLOCK, x) == ""


def test_e5m2_for_gradients_of_wide_range(device):
    grad = batch(device)
    grad[..., 0] *= 1e6
    assert "Format.HYBRID" in flushing(linear(device), BLOCK, batch(device), grad)
    assert flushing(linear(device), Float8BlockScaling(fp8_format=Format.HYBRID), batch(device), grad) == ""


def test_a_layer_to_leave_out(device):
    x = batch(device)
    x[..., 0] *= 1e7
    assert "autocast(enabled=False)" in flushing(linear(device), BLOCK, x)
    assert "exclude=['0']" in flushing(converted(device), BLOCK, x)
    model = converted(device, exclude=["0"])
    assert "0" not in {row.layer for row in report(model).rows}


def speed_advice(model, tokens, emulate=False):
    pytest.importorskip("triton")
    for module in model.modules():
        if hasattr(module, "_scaling"):
            module._scaling.latest = LatestCall(
                Settings(CURRENT, emulate=emulate), CURRENT, torch.device("cuda", 0), tokens
            )
    with hardware.simulating(Chip(90, 132)):
        return " ".join(report(model).advice)


@pytest.mark.parametrize(
    ("width", "tokens", "loses"),
    [
        *((1024, 1024, True), (512, 65536, True), (768, 8192, True), (1024, 16384, True), (4096, 1000, True)),
        *((2048, 8192, False), (2048, 16384, False), (4096, 4096, False), (8192, 8192, False)),
    ],
)
def test_small_layers_are_called_slow_where_they_were_measured_to_be(width, tokens, loses):
    layer = ottava.TransformerLayer(width, 4 * width, width // 128, device="meta")
    advice = speed_advice(layer, tokens)
    assert ("may be slower than BF16 here in eager mode: the host" in advice) if loses else advice == ""
    assert speed_advice(layer, tokens, emulate=True) == ""


def test_narrow_and_padded_layers_among_large_ones():
    sizes = {"q": 4096, "k": 256, "v": 256, "odd": 4090}
    model = nn.ModuleDict({name: ottava.Linear(4096, width, device="meta") for name, width in sizes.items()})
    advice = speed_advice(model, 16384)
    assert "slower than BF16 in k (4096 to 256 on 16,384 tokens) and 1 more" in advice
    assert "pads the operands of odd" in advice and "the host" not in advice


@pytest.mark.gpu
def test_a_small_layer_on_tensor_cores_is_called_slow(device):
    if not ottava.is_fp8_available():
        pytest.skip("needs FP8 tensor cores")
    layer = linear(device, 1024, 1024, dtype=torch.bfloat16)
    train(layer, torch.randn(1024, 1024, dtype=torch.bfloat16, device=device), "current")
    assert "slower than BF16" in report(layer).advice[0]
