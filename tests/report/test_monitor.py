"""What `monitor` counts and finds, and that it disturbs nothing."""

import copy
import gc
import math
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ottava
from harness.modules import BF16, FP16, MODES, assert_equal, build, region
from harness.reports import batch, chain, converted, delayed, emulating, feed, linear, rows, train, transformer
from ottava._core import torch_internals
from ottava._report import measure, monitor, report, tally
from ottava._runtime import hardware
from ottava.recipe import Float8BlockScaling, Float8CurrentScaling

pytestmark = pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")


def run(model, x, how, watched, call=None, steps=2):
    """Everything that some steps of a copy of `model` produce, and that copy."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    with monitor(model) if watched else nullcontext():
        for step in range(steps):
            y, dx = train(model, x * 3**step, how, call and partial(call, model))
    grads = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    return {"y": y, "dx": dx, "random": torch.rand(1), **grads, **model.state_dict()}, model


def first(model):
    found = report(model).first_nonfinite
    return found and (found.layer, found.tensor, found.phase)


@pytest.mark.parametrize("mode", MODES)
def test_results_do_not_change_by_a_bit(mode, device):
    model, x = transformer(device, hidden_dropout=0.1), batch(device)
    results, watched = run(model, x, mode, True)
    assert_equal(results, run(model, x, mode, False)[0])
    assert [len(row.amax_history) for row in report(watched).rows] == [2] * 24
    assert {row.saturated is None for row in report(watched).rows} == {mode.startswith("plain")}


@pytest.mark.parametrize("mode", ["delayed", "block"])
def test_the_kernels_give_the_same_results_and_the_counts_of_the_reference(mode, kernel_device):
    model, x = build("LayerNormMLP", 32, 32, kernel_device, BF16), batch(kernel_device, dtype=BF16)
    results, watched = run(model, x, mode, True)
    assert_equal(results, run(model, x, mode, False)[0])
    emulated = run(model, x, delayed(4) if mode == "delayed" else Float8BlockScaling(), True)[1]
    for row, expected in zip(report(watched).rows, report(emulated).rows, strict=True):
        assert row.amax_history == pytest.approx(expected.amax_history, rel=0.1)
        assert (row.saturated, row.flushed) == pytest.approx((expected.saturated, expected.flushed), abs=0.01)


@pytest.mark.parametrize("width", [32, 20], ids=["whole", "padded"])
def test_the_shares_are_exact(width, device, monkeypatch):
    monkeypatch.setattr(measure, "_PIECE", 100)
    layer, x = linear(device, width, width), torch.ones(10, width, device=device)
    train(layer, x, delayed())  # Now 1 becomes 448, and anything under 2**-10 / 448 becomes zero.
    x[0, :3], x[9, :5], x[4, :7], x[5, 0] = -8.0, 1e-6, 0.0, 1e-5
    with monitor(layer):
        train(layer, x, delayed())
    row = rows(layer)["(model)", "input"]
    assert (row.saturated, row.flushed, row.headroom) == pytest.approx((3 / x.numel(), 5 / x.numel(), -3))


def test_a_gradient_that_is_made_by_columns_alone_is_counted(device):
    layer, grad = linear(device), torch.ones(5, 32, device=device)
    grad[1, :4] = 1e-12
    with monitor(layer):
        with region("current", device):
            y = layer(torch.ones_like(grad))
        y.backward(grad)
    assert rows(layer)["(model)", "grad"].flushed == 4 / 160


@pytest.mark.parametrize("mode", ["current", "block"])
def test_a_scale_from_the_current_amax_saturates_nothing(mode, device):
    model = run(transformer(device, dtype=BF16), batch(device, dtype=BF16), mode, True)[1]
    assert {row.saturated for row in report(model).rows} == {0.0}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["delayed", "current-lean", None])
def test_checkpointing_counts_nothing_twice(how, reentrant, device):
    model, x = transformer(device) if how else converted(device), batch(device)
    expected = report(run(model, x, how, True)[1])
    assert report(run(model, x, how, True, partial(checkpoint, use_reentrant=reentrant))[1]) == expected
    assert {len(row.amax_history) for row in expected.rows} == {2}


def test_selective_checkpointing_gets_its_own_products_back(device):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    call, model = partial(checkpoint, use_reentrant=False, context_fn=contexts), converted(device)
    results, watched = run(model, batch(device), None, True, call)
    assert_equal(results, run(model, batch(device), None, False)[0])
    assert {len(row.amax_history) for row in report(watched).rows} == {2}


def test_a_compiled_model_is_watched_like_an_eager_one(device):
    model, x = transformer(device)[0], batch(device)
    results, eager = run(model, x, "delayed", True)
    compiled = run(model, x, "delayed", True, lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True)(x))
    assert_equal(compiled[0], results)
    assert report(compiled[1]) == report(eager)


def test_calibration_goes_on_under_a_monitor(device):
    layer, x = linear(device), batch(device)
    with monitor(layer), torch.no_grad(), ottava.autocast(False, calibrating=True):
        layer(x)
    assert layer.fp8_meta["scaling_fwd"].amax_history[0, 0] == x.abs().max()
    assert "calibrating" in report(layer).rows[0].why


def test_the_host_reads_nothing_back_and_runs_nothing_extra_afterwards(device):
    model, x = transformer(device), batch(device)

    def operators():
        names = []
        with torch_internals.WatchOperators(lambda operator, *_: names.append(operator.overloadpacket.__name__)):
            train(model, x, Float8CurrentScaling())
        model.zero_grad()
        return names

    before = operators()
    with monitor(model):
        inside = operators()
    assert len(inside) > len(before) and operators() == before
    for waits in ("_local_scalar_dense", "nonzero", "lift_fresh"):
        assert inside.count(waits) == before.count(waits)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["delayed", "current", "block"])
def test_the_host_does_not_wait_for_the_gpu(mode, device):
    model, x = transformer(device, dtype=BF16), batch(device, dtype=BF16)
    for _ in range(3):
        train(model, x, mode)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with monitor(model):
            train(model, x, mode)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert None not in {row.flushed for row in report(model).rows}


@pytest.mark.parametrize("factor", [math.nan, math.inf])
@pytest.mark.parametrize("mode", ["plain", "delayed", "current-lean", "block"])
@pytest.mark.parametrize(
    ("side", "expected", "before"),
    [("forward", ("4", "input", "forward"), "weight of 2"), ("backward", ("2", "grad", "backward"), "gradient of 4")],
)
def test_a_planted_nan_is_traced(side, expected, before, mode, factor, device):
    model = chain(device)
    with monitor(model):
        train(model, batch(device), mode)
        assert first(model) is None
        setattr(model[3], f"{side}_factor", factor)
        train(model, batch(device), mode)
        train(model, batch(device) * math.nan, mode)  # Later, every layer sees one.
    found = report(model)
    assert first(model) == expected and before in found.advice[0] and "call 2" in found.advice[0]
    assert found.to_dict()["fp8/nonfinite"] == 1 and all(map(math.isfinite, found.to_dict().values()))


def test_the_order_is_that_of_execution(device):
    model = chain(device)
    with monitor(model):
        train(model, batch(device) * math.nan, "current", nn.Sequential(*reversed(model)))
    assert first(model) == ("4", "input", "forward") and "look at the data" in report(model).advice[0]


def test_nan_from_attention_is_seen_by_the_projection_after_it(device):
    model, bias = transformer(device), torch.full((1, 4, 12, 12), math.nan, device=device)
    options = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    with monitor(model):
        train(model, batch(device), "delayed", lambda x: model[1](model[0](x), **options))
    assert first(model) == ("1.self_attention.proj", "input", "forward")
    assert "weight of 1.self_attention.layernorm_qkv was finite" in report(model).advice[0]


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("0.layernorm_mlp.fc2_bias", ("0.layernorm_mlp", "fc2_bias")),
        ("0.layernorm_mlp.fc2_weight", ("0.layernorm_mlp.fc2", "weight")),
        ("1.layernorm_mlp.layer_norm_weight", ("1.layernorm_mlp", "layer_norm_weight")),
    ],
)
def test_nan_in_a_parameter_is_laid_to_its_own_layer(parameter, expected, device):
    model = transformer(device)
    model.get_parameter(parameter).data.view(-1)[3] = math.nan
    assert report(model).advice[0].startswith(f"{parameter} holds")
    with monitor(model):
        train(model, batch(device), "delayed")
    assert first(model) == (*expected, "forward")


def test_nan_in_a_weight_that_is_stored_in_fp8(device):
    model = converted(device, fp8_weights=True).requires_grad_(False)
    model[1].up_proj.weight.copy_(torch.full((48, 32), math.nan))
    with monitor(model):
        train(model, batch(device), None)
    assert first(model) == ("1", "up_proj.weight", "forward")


def test_an_overflow_in_the_gradient_of_the_loss_points_at_the_loss_and_at_fp16(device):
    layer = linear(device)
    with monitor(layer), torch.autocast(device.type, FP16):
        (layer(batch(device)).float().sum() * 1e6).backward()
    assert first(layer) == ("(model)", "grad", "backward")
    assert "the loss" in report(layer).advice[0] and "GradScaler" in report(layer).advice[0]


def test_inference_mode_no_tokens_and_then_training(device):
    layer = linear(device)
    with monitor(layer):
        with torch.inference_mode(), emulating(Float8CurrentScaling()):
            layer(batch(device))
            layer(batch(device)[:0])
        train(layer, batch(device), "current")
    assert [len(row.amax_history) for row in report(layer).rows] == [2, 3, 1]


def test_the_newest_calls_are_kept_and_each_monitor_counts_afresh(device, monkeypatch):
    monkeypatch.setattr(tally, "KEPT_CALLS", 3)
    layer = linear(device)
    for amaxes in ([1, 2, 3, 4, 5], [6]):
        with monitor(layer):
            feed(layer, Float8CurrentScaling(), amaxes, device)
        assert report(layer).rows[0].amax_history == pytest.approx(amaxes[-3:])


def test_it_does_not_nest_ends_with_an_exception_and_keeps_no_model_alive(device):
    model = chain(device)
    with pytest.raises(RuntimeError, match="monitored already"), monitor(model), monitor(model[2]):
        pass
    with monitor(model):
        train(model, batch(device), "current")
        assert report(copy.deepcopy(model)).rows[0].saturated is None
    state = weakref.ref(model[0]._scaling)
    del model
    gc.collect()
    assert state() is None


def test_a_graph_that_is_being_captured_is_not_watched(device, monkeypatch):
    layer = linear(device)
    monkeypatch.setattr(hardware, "is_capturing", lambda device: True)
    with pytest.warns(ottava.FallbackWarning, match="monitor sees nothing"), monitor(layer):
        train(layer, batch(device), Float8CurrentScaling())
    assert report(layer).rows[0].saturated is None
