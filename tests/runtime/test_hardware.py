"""What runs on each kind of device, and the one warning that says so."""

import pytest
import torch

import ottava
from harness.modules import assert_equal, build, step
from harness.posing import pose_in_plain_pytorch
from ottava import _ops
from ottava.recipe import DelayedScaling, Float8BlockScaling

GPU = torch.device("cuda", 0)


def output(module, x, recipe, **options):
    with ottava.autocast(recipe=recipe, **options):
        return module(x)


@pytest.mark.parametrize(
    ("gpu", "asked", "runs", "warning"),
    [
        ((90,), "delayed", "delayed", None),
        ((89,), "delayed", "delayed", None),
        ((120,), "delayed", "delayed", None),
        ((90,), "block", "block", None),
        ((90, "12.8"), "block", "current", "CUDA 12.8"),
        ((89,), "block", "current", "Current scaling runs"),
        ((100,), "block", "block", None),
        ((80,), "delayed", "plain", "capability 8.0, and FP8 tensor cores need 8.9. In its place, fused kernels run"),
        ((87,), "block", "plain", "fused kernels run"),
        ((75,), "delayed", "plain", "plain PyTorch runs"),
        ((90, "12.9", "Triton is broken"), "delayed", "plain", "Triton is broken. In its place, plain PyTorch runs"),
        ((90, None), "delayed", "plain", "not an NVIDIA GPU"),
    ],
    ids=str,
)
def test_what_runs_on_a_gpu(gpu, asked, runs, warning, monkeypatch, recwarn):
    module, x = build("LayerNormMLP"), torch.randn(5, 64)
    recipe = DelayedScaling() if asked == "delayed" else Float8BlockScaling()
    expected = {mode: step(module, x, mode) for mode in (asked, runs)}
    pose_in_plain_pytorch(monkeypatch, *gpu)
    assert_equal(output(module, x, recipe, emulate=True), expected[asked]["output"])
    module(x)
    assert not recwarn
    with ottava.autocast(recipe=recipe):
        assert_equal(module(x), expected[runs]["output"])
        module(x).sum().backward()
    assert module.fp8 == (runs != "plain")
    assert [(w.category, warning in str(w.message)) for w in recwarn] == [(ottava.FallbackWarning, True)] * bool(
        warning
    )


def test_the_cpu_emulates_with_one_warning(recwarn):
    module, x = build("Linear"), torch.randn(5, 64)
    expected = output(module, x, DelayedScaling(), emulate=True)
    assert not recwarn
    for _ in range(2):
        assert_equal(output(module, x, DelayedScaling()), expected)
    assert [(w.category, "emulated" in str(w.message)) for w in recwarn] == [(ottava.FallbackWarning, True)]


@pytest.mark.parametrize(
    ("gpu", "kernels", "fp8", "block"),
    [
        ((75,), False, False, False),
        ((80,), True, False, False),
        ((89,), True, True, False),
        ((90,), True, True, True),
        ((90, "12.9", "Triton is broken"), False, False, False),
    ],
    ids=str,
)
def test_availability(gpu, kernels, fp8, block, monkeypatch):
    class OnGpu:
        device = GPU

        def numel(self):
            return 1

    pose_in_plain_pytorch(monkeypatch, *gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_ops, "_kernels", lambda no_gluon: "the kernels")
    assert _ops.select(OnGpu()) == ("the kernels" if kernels else _ops.reference)
    for function, expected in ((ottava.is_fp8_available, fp8), (ottava.is_fp8_block_scaling_available, block)):
        answer, reason = function(return_reason=True)
        assert (function(), answer, not reason) == (expected,) * 3


@pytest.mark.parametrize("name", ["fp8", "fp8_block_scaling", "mxfp8", "nvfp4", "bf16"])
def test_nothing_is_available_without_a_gpu(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    function = getattr(ottava, f"is_{name}_available")
    answer, reason = function(True)
    assert function() is answer is False
    assert reason
