"""`MXFP8BlockScaling`, `NVFP4BlockScaling` and `backward_override` in the modules."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ottava
from harness import experts
from harness.compare import distance
from harness.language_models import batch, convert, is_fused, step, worst
from harness.modules import LLAMA, assert_equal, build
from ottava._core.operands import OutputSpec
from ottava._ops import reference
from ottava._ops.reference.quantize import dequantize
from ottava._report import measure
from ottava._runtime import hardware
from ottava._scaling import quantizers
from ottava._scaling.region import Settings
from ottava.recipe import Float8BlockScaling, Float8CurrentScaling, Format, MXFP8BlockScaling, NVFP4BlockScaling

pytestmark = pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
BF16, MX, FP4 = torch.bfloat16, MXFP8BlockScaling(), NVFP4BlockScaling()
BOTH = pytest.mark.parametrize(("recipe", "limit"), [(MX, 0.12), (FP4, 0.45)], ids=["MXFP8", "NVFP4"])


def results(module, x, recipe, run=None, **options):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    with ottava.autocast(recipe is not None, recipe=recipe, **options):
        y = (run or module)(x)
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    return y, *torch.autograd.grad(y, [x, *(p for p in module.parameters() if p.ndim > 1)], incoming)


@BOTH
def test_the_kernels_are_as_accurate_as_the_reference(kernel_device, recipe, limit):
    layer, x = build("TransformerLayer", 64, 48, kernel_device, BF16, **LLAMA), torch.randn(9, 2, 64)
    x, memory = x.to(kernel_device, BF16), "lean" if recipe is FP4 else "default"
    found, emulated = (results(layer, x, recipe, memory=memory, emulate=emulate) for emulate in (False, True))
    for ours, plain, exact in zip(found, emulated, results(layer, x, None, emulate=True), strict=True):
        assert distance(ours, exact) < 1.2 * distance(plain, exact) < limit


@BOTH
def test_experts(kernel_device, monkeypatch, recipe, limit):
    monkeypatch.setitem(experts.RECIPES, "micro", recipe)
    module = experts.build(kernel_device, BF16, (3, 48, 16))
    inputs = experts.routed(module, 30)
    found, emulated = (experts.ours(module, inputs, "micro", emulate=emulate) for emulate in (False, True))
    for name, exact in experts.exact(module, inputs).items():
        assert distance(found[name], exact) < 1.3 * distance(emulated[name], exact) < limit


def test_in_nvfp4_each_expert_has_its_own_tensor_scale(device):
    module = ottava.GroupedLinear(2, 32, 32, bias=False, device=device)
    x = torch.randn(40, 32, device=device) * torch.tensor([1e6, 1e-6], device=device).repeat_interleave(20)[:, None]
    found, exact = (results(module, x, recipe, lambda x: module(x, [20, 20])) for recipe in (FP4, None))
    assert distance(found[0][20:], exact[0][20:]) < 0.25 and distance(found[-1], exact[-1]) < 0.25


def test_stochastic_rounding_repeats_under_a_checkpoint(device):
    layer, x = build("TransformerLayer", device=device), torch.randn(9, 2, 64, device=device)
    assert_equal(results(layer, x, FP4, lambda x: checkpoint(layer, x, use_reentrant=False)), results(layer, x, FP4))


@BOTH
@pytest.mark.parametrize("stored", [False, True])
def test_a_converted_model_and_its_report(causal_lm, device, recipe, limit, stored):
    original = causal_lm(device=device, hidden_size=128, head_dim=64, num_attention_heads=2)
    convert(model := copy.deepcopy(original), recipe=recipe, fp8_weights=stored)
    with ottava.monitor(model):
        found, expected = step(model, batch(device=device)), step(original, batch(device=device))
    assert 0.01 < distance(found["logits"], expected["logits"]) < limit and worst(found, expected) < 3 * limit
    report = ottava.report(model)
    rows = [row for row in report.rows if row.tensor == "input"]
    assert is_fused(model) and type(recipe).__name__ in repr(report)
    assert {row.precision for row in rows} == {"E2M1" if recipe is FP4 else "E4M3"}
    assert all(row.saturated == 0 and (row.flushed > 0.02) == (recipe is FP4) for row in rows)


@pytest.mark.parametrize("recipe", [MX, Float8CurrentScaling()], ids=["MXFP8", "current"])
@pytest.mark.parametrize("grouped", [False, True])
def test_an_fp8_weight_of_another_kind_is_cast_again_and_only_its_codes_are_saved(kernel_device, recipe, grouped):
    make = partial(ottava.GroupedLinear, 1) if grouped else ottava.Linear
    with ottava.quantized_model_init(recipe=Float8BlockScaling()):
        stored = make(128, 128, bias=False, params_dtype=BF16, device=kernel_device)
    plain = make(128, 128, bias=False, params_dtype=BF16, device=kernel_device)
    next(plain.parameters()).data.copy_(next(stored.parameters()).dequantize())
    x, counts, sizes = torch.randn(16, 128).to(kernel_device, BF16), [[16]] * grouped, []
    assert_equal(*(results(each, x, recipe, lambda x, each=each: each(x, *counts)) for each in (stored, plain)))
    saving = torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x)
    with ottava.autocast(recipe=recipe), saving:
        stored.requires_grad_(False)(x.requires_grad_(), *counts)
    assert max(sizes) == 128 * 128


def test_a_large_operand_is_measured_in_pieces(monkeypatch):
    x = torch.randn(300, 64) * torch.rand(300, 1)
    outputs = reference.cast(x, x.dtype, OutputSpec(quantizers.casts_of(FP4).input))
    monkeypatch.setattr(measure, "_PIECE", 64)
    assert measure.measure(x, outputs).counts[1] == (dequantize(outputs.rowwise) == 0).sum() > 0


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override_may_start_after_the_first_microbatch(device, override):
    layer, x = ottava.Linear(32, 32, device=device), torch.randn(16, 32, device=device)
    results(layer, x, MX, partial(layer, is_first_microbatch=True))
    recipe = MXFP8BlockScaling(backward_override=override)
    assert_equal(results(layer, x, recipe, partial(layer, is_first_microbatch=False)), results(layer, x, recipe))


@pytest.mark.parametrize("kind", [Float8CurrentScaling, ottava.recipe.Float8TokenScaling, NVFP4BlockScaling])
def test_backward_override(kernel_device, kind):
    layer, x = ottava.Linear(48, 32, bias=False, device=kernel_device), torch.randn(20, 48, device=kernel_device)
    quantized, exact = results(layer, x, kind())[0], results(layer, x, None)
    y, *grads = results(layer, x, kind(backward_override="high_precision"))
    torch.testing.assert_close((y, *grads), (quantized, *exact[1:]))

    y, dx, dw = results(layer, x, kind(backward_override="dequantized"))
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    # Both gradients are those of the product of the rounded operands.
    torch.testing.assert_close(dx @ dw.t(), incoming @ y.t() @ incoming, rtol=1e-3, atol=1e-3)
    assert torch.equal(y, quantized) and distance(dx, exact[1]) > 0.01


def test_backward_override_in_whole_layers_and_experts(device, monkeypatch):
    recipe = MXFP8BlockScaling(backward_override="high_precision")
    layer, x = build("TransformerLayer", device=device), torch.randn(9, 2, 64, device=device)
    found, usual, exact = (results(layer, x, each, memory="lean") for each in (recipe, MX, None))
    assert all(distance(a, c) < distance(b, c) for a, b, c in zip(found[1:], usual[1:], exact[1:], strict=True))
    module, x = ottava.GroupedLinear(2, 32, 32, device=device), torch.randn(9, 32, device=device)
    torch.testing.assert_close(*(results(module, x, each, lambda x: module(x, [4, 5]))[1:] for each in (recipe, None)))
    with pytest.raises(NotImplementedError, match="not 'dequantized'"):
        results(module, x, MXFP8BlockScaling(backward_override="dequantized"), lambda x: module(x, [4, 5]))


@pytest.mark.parametrize(
    ("capability", "recipe", "runs", "warning"),
    [
        (80, FP4, FP4, "gives its rounding and not its speed"),
        (90, MX, MX, "gives its rounding and not its speed"),
        (100, FP4, FP4, None),
        (100, MXFP8BlockScaling(fp8_format=Format.HYBRID), MX, "In backward"),
        (120, Float8BlockScaling(), Float8BlockScaling(), None),
        (100, Float8BlockScaling(use_f32_scales=True), Float8CurrentScaling(), "Current scaling runs instead"),
        (89, Float8BlockScaling(backward_override="dequantized"), Float8CurrentScaling(), "Current scaling runs"),
        (90, Float8CurrentScaling(fp8_dpa=True), Float8CurrentScaling(), "attention runs in high precision"),
    ],
)
def test_what_each_chip_runs(monkeypatch, capability, recipe, runs, warning):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with hardware.simulating(hardware.Chip(capability, 100)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = quantizers.runnable(Settings(recipe), torch.device("cuda", 0))
        assert ottava.is_mxfp8_available() == ottava.is_nvfp4_available() == (capability >= 100)
    assert isinstance(found, type(runs)) and [warning in str(x.message) for x in caught] == [True] * bool(warning)
    assert quantizers.casts_of(found).input.format.is_microscaled == (type(runs) is not Float8CurrentScaling)
    assert found.backward_override == recipe.backward_override


def test_on_blackwell_a_missed_trial_does_not_change_the_recipe(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(hardware, "microscaled_gemm_problem", lambda device: "the GPU is full")
    with hardware.simulating(hardware.Chip(100, 100)), pytest.warns(match="Float8BlockScaling .* the GPU is full"):
        assert quantizers.is_microscaled(quantizers.runnable(Settings(Float8BlockScaling()), torch.device("cuda", 0)))
