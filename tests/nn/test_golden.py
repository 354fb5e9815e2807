"""Results recorded from Transformer Engine on an H200: three steps of each case, with and without FP8."""

import functools

import pytest
import torch

import ottava
from harness import DATA
from harness.modules import gap, region, scaling_state

DELAYED = ("linear-delayed", "norm-linear", "mlp-gelu", "layer-default", "layer-llama")
CASES = (*DELAYED, "linear-current", "linear-block", "mlp-swiglu")
WITHOUT_FP8 = ("layer-bert", "layer-decoder", "attention-window")


@functools.cache
def records():
    return torch.load(DATA / "te_golden.pt", weights_only=True)


def build(case, device):
    module = getattr(ottava, case["module"])(
        *case["args"], params_dtype=torch.bfloat16, device=device, **case["kwargs"]
    )
    module.load_state_dict(case["state"])
    return module


def run(case, device, fp8):
    """The last step's output and gradients, and the module after it."""
    module = build(case, device)
    recipe = getattr(ottava.recipe, case["recipe"][0])(**case["recipe"][1]) if fp8 else None
    call = {name: value.to(device) for name, value in case["call"].items()}
    for source, grad in zip(case["inputs"], case["grads"], strict=True):
        module.zero_grad()
        x = source.to(device, copy=True).requires_grad_()
        with region("block" if fp8 and recipe.float8_block_scaling() else "plain", device, recipe):
            y = module(x, **call)
        y.backward(grad.to(device))
    results = {"output": y, "input.grad": x.grad} | {f"{name}.grad": p.grad for name, p in module.named_parameters()}
    return {name: tensor.detach().cpu() for name, tensor in results.items()}, module


def error(case, results, name):
    """The relative distance from the unquantized result."""
    exact = case["exact"]
    floor = 0.1 * exact["input.grad"].double().norm()
    if "key_bias" in name:  # This gradient is zero but for rounding, so it is judged on the scale of another.
        floor = exact[name.replace("key_bias", "value_bias")].double().norm()
    return gap(results[name], exact[name]) / max(exact[name].double().norm(), floor)


def assert_scales(module, expected, tolerance):
    found = {f"{name}:{side}.{field}": value.cpu() for (name, side, field), value in scaling_state(module).items()}
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


def test_every_record_is_used():
    assert set(records()) == {*CASES, *WITHOUT_FP8}


@pytest.mark.parametrize("name", CASES + WITHOUT_FP8)
def test_high_precision_agrees_to_bf16_rounding(name, device):
    case = records()[name]
    ours, module = run(case, device, fp8=False)
    assert list(module.state_dict()) == list(case["state"])
    for key in case["exact"]:
        assert error(case, ours, key) <= (0.015 if case["module"] == "LayerNormMLP" else 0.025), key


@pytest.mark.parametrize("name", CASES)
def test_fp8_is_as_accurate_and_the_scales_agree(name, device):
    case = records()[name]
    (ours, module), theirs, single = run(case, device, fp8=True), case["fp8"], case["module"] == "Linear"
    assert error(case, ours, "output") >= 0.3 * error(case, theirs, "output"), "not FP8"
    for key, exact in case["exact"].items():
        assert error(case, ours, key) <= (1.25 if exact.numel() > 1000 else 1.6) * error(case, theirs, key) + 0.01, key
        if single:  # Both round the same values, but a scale that is one bit off flips ties.
            assert gap(ours[key], theirs[key]) <= 0.015 * theirs[key].double().norm(), key
    if name in DELAYED:
        assert_scales(module, case["scales"], 1e-5 if single else 0.3)


@pytest.mark.parametrize("name", DELAYED)
def test_trained_scales_load_exactly(name, device):
    case = records()[name]
    module = build(case, device)
    module.load_state_dict(case["state"] | case["trained_extra_state"])
    assert_scales(module, case["scales"], 0)
