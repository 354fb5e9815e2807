"""What `report` says of each tensor, and the forms in which it says it."""

import math
import re
import sys

import pytest
import torch
from torch import nn

import ottava
from harness import DOCS
from harness.modules import region
from harness.reports import batch, converted, delayed, feed, linear, rows, train, transformer
from ottava._report import monitor, report
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip
from ottava._scaling.region import Settings
from ottava._scaling.state import LatestCall
from ottava.recipe import Float8BlockScaling, Float8CurrentScaling, Format

pytestmark = pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")


def test_delayed_scales_histories_and_headroom_need_no_monitor(device):
    layer = linear(device)
    feed(layer, delayed(4, margin=1), [9, 2, 4, 3, 1], device)
    with torch.no_grad():
        row, weight, grad = report(layer).rows
    assert row.amax_history == pytest.approx((4, 3, 1))
    assert (row.precision, row.scale, row.headroom, row.saturated) == (
        "E4M3",
        pytest.approx(56),
        pytest.approx(3),
        None,
    )
    assert weight.amax_history[-1] == layer.weight.abs().max()
    assert (grad.precision, grad.scale, grad.headroom) == ("E5M2", 57344 / 2, 1)


def test_each_gemm_of_an_mlp_has_its_own_slots(device):
    model = transformer(device)
    train(model, batch(device), "delayed")
    meta, found = model[1].layernorm_mlp.fp8_meta, rows(model)
    scales = [found[f"1.layernorm_mlp.{g}", t].scale for t in ("input", "weight", "grad") for g in ("fc1", "fc2")]
    assert scales == meta["scaling_fwd"].scale[[0, 3, 1, 4]].tolist() + meta["scaling_bwd"].scale[[0, 2]].tolist()


def test_the_precision_is_that_of_the_latest_call(device):
    layer = linear(device)

    def state():
        row, _, grad = report(layer).rows
        return row.precision, grad.precision, row.scale is not None, row.why

    assert state() == ("unknown", "unknown", False, "it has not run")
    train(layer, batch(device), delayed(fp8_format=Format.E4M3))
    assert state() == (
        "E4M3",
        "E4M3",
        True,
        "DelayedScaling, emulated, which is slower than high precision (emulate=True)",
    )
    with torch.no_grad():
        layer(batch(device))
    assert state() == ("high", "high", True, "it ran outside autocast, or with enabled=False")
    assert report(layer).rows[2].headroom == pytest.approx(0, abs=1e-6)
    train(layer, batch(device), "block-lean")
    assert state()[:3] == ("E4M3", "E4M3", False) and re.match("Float8BlockScaling.*lean memory", state()[3])


@pytest.mark.parametrize(
    ("capability", "ran", "precision", "reason"),
    [(80, None, "high", "FP8 tensor cores need 8.9"), (89, Float8CurrentScaling(), "E4M3", "GEMMs need 9.0")],
)
def test_a_fallback_gives_its_reason(capability, ran, precision, reason):
    pytest.importorskip("triton")
    layer = linear("cpu")
    layer._scaling.latest = LatestCall(Settings(Float8BlockScaling()), ran, torch.device("cuda", 0), 8)
    with hardware.simulating(Chip(capability, 100)):
        row = report(layer).rows[0]
    assert row.precision == precision and "Float8BlockScaling was asked for" in row.why and reason in row.why


@pytest.mark.parametrize("mode", ["current", "block"])
def test_weights_that_are_stored_in_fp8(mode, device):
    with ottava.quantized_model_init(recipe=Float8BlockScaling() if mode == "block" else None):
        layer = ottava.Linear(32, 32, device=device).requires_grad_(False)
    amax = layer.weight.dequantize().abs().max().item()
    with monitor(layer):
        train(layer, batch(device), mode)
    row, weight, _ = report(layer).rows
    assert (weight.precision, weight.why, weight.amax_history, row.flushed) == ("E4M3", "stored in FP8", (amax,), 0)
    assert weight.scale == (None if mode == "block" else pytest.approx(448 / amax))
    with torch.no_grad(), region(mode, device):
        layer(batch(device))
    row, weight, _ = report(layer).rows
    assert (row.precision, weight.precision) == ("high", "E4M3") and "at most 64 tokens" in row.why


def test_a_converted_mlp_stands_for_its_layers_while_it_is_fused(device):
    model = converted(device)
    for hooked, names in ((False, ["gate_up_proj", "down_proj"]), (True, ["gate_proj", "up_proj", "down_proj"])):
        if hooked:
            model[1].up_proj.register_forward_hook(lambda *_: None)
        with monitor(model):
            train(model, batch(device), None)
        weights = [row for row in report(model).rows if row.tensor == "weight"]
        assert [row.layer for row in weights] == ["0", *(f"1.{name}" for name in names)]
        assert {(row.precision, row.saturated) for row in report(model).rows} == {("E4M3", 0), ("E5M2", 0)}
        assert weights[-1].amax_history == (model[1].down_proj.weight.abs().max(),)


@pytest.mark.parametrize("mode", ["current", "block"])
def test_a_transposed_weight_is_compared_with_its_own_codes(mode, device):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 32).to(device)
    ottava.convert(conv1d, min_features=16, enabled=False)
    conv1d.weight.data.fill_(1)[3, :6] = 1e-9
    with monitor(conv1d):
        train(conv1d, batch(device), mode)
    assert report(conv1d).rows[1].flushed == 6 / (48 * 32)


def test_models_with_nothing_to_read():
    assert "ottava.convert" in str(report(nn.Linear(2, 2)))
    assert {row.amax_history for row in report(ottava.Linear(16, 16, device="meta")).rows} == {()}
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        report({})


def test_the_table_and_the_flat_dict(device):
    model = nn.ModuleDict({"a\x1b[31m\n": linear(device), "idle": linear(device)})
    with monitor(model):
        feed(model["a\x1b[31m\n"], delayed(), [2, 1], device)
    found = report(model)
    lines = str(found).splitlines()
    assert " ".join(lines[0].split()) == "layer tensor precision scale amax peak history headroom saturated flushed"
    assert " ".join(lines[1].split()) == r"'a\x1b[31m\n' input E4M3 [1] 224 1 2 2 0.0 0% 0%"
    assert lines[-3:] == ["[2] it has not run", "", "No advice: these numbers show nothing wrong."]
    flat = found.to_dict()
    assert all(type(value) is float and math.isfinite(value) for value in flat.values())
    assert flat["fp8/a\x1b[31m\n/input/scale"] == pytest.approx(224) and "fp8/idle/input/scale" not in flat


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_plot_has_each_history_and_names_stay_text(device, tmp_path):
    pytest.importorskip("matplotlib")
    model = nn.ModuleDict({name: linear(device) for name in (r"$\nonsense{$", "_hidden", "\u5c64\n")})
    for peak, layer in zip((5, 4, 3), model.values(), strict=True):
        feed(layer, delayed(), [1, peak, 2], device)
    axes = report(model).plot(tmp_path / "amax.png").axes[0]
    assert [text.get_text().strip() for text in axes.get_legend().get_texts()] == [*list(model)[:2], r"'\u5c64\n'"]
    assert list(axes.lines[0].get_ydata()) == pytest.approx([1, 5, 2])
    assert (tmp_path / "amax.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"ottava\[plot\]"):
        report(linear("cpu")).plot()


def test_the_example_in_the_manual(device, capsys):
    page = (DOCS / "diagnosis.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "Values were clipped in the input of 0" in capsys.readouterr().out


def test_a_frozen_layer_that_no_gradient_passes_claims_no_precision_for_one(device):
    model = nn.Sequential(linear(device).requires_grad_(False), linear(device), linear(device).requires_grad_(False))
    with region("delayed", device):
        y = model(torch.randn(16, model[0].in_features).to(model[0].weight))
    y.sum().backward()
    assert [row.precision for row in report(model).rows if row.tensor == "grad"] == ["unknown", "E5M2", "E5M2"]
