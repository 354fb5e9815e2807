"""`is_first_microbatch`, and the FP8 weights that it keeps."""

import weakref

import pytest
import torch

from harness.modules import GEMM_MODULES, assert_equal, build, region, step
from ottava._ops import reference

FP8 = ("delayed", "current", "block")


def change_weights(module):
    """As some optimizers do, with no new version."""
    for parameter in module.parameters():
        if parameter.ndim == 2:
            parameter.data.neg_()


def has_new_weights(module, x, mode, old, **call):
    output = step(module, x, mode, **call)["output"]
    return (output - old["output"]).norm() > 0.5 * output.norm()


@pytest.mark.parametrize("mode", [*FP8, "current-lean"])
@pytest.mark.parametrize(("kind", "width"), [*((kind, 64) for kind in GEMM_MODULES), ("LayerNormMLP", 50)])
def test_only_false_uses_the_kept_weights(kind, width, mode):
    module, x = build(kind, width), torch.randn(5, 2, width)
    first = step(module, x, mode, is_first_microbatch=True)
    change_weights(module)
    assert_equal(step(module, x, mode, is_first_microbatch=False), first)
    assert has_new_weights(module, x, mode, first)
    assert has_new_weights(module, x, mode, first, is_first_microbatch=True)


@pytest.mark.parametrize("mode", FP8)
def test_keeping_changes_no_result(mode):
    module, x = build("TransformerLayer"), torch.randn(5, 2, 64)
    expected = step(module, x, mode)
    for flag in (False, True, False):
        assert_equal(step(module, x, mode, is_first_microbatch=flag), expected)


@pytest.mark.parametrize("mode", FP8)
@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_a_first_microbatch_without_gradients_can_precede_one_with(mode, without_gradients):
    module, x = build("LayerNormMLP"), torch.randn(5, 64)
    expected = step(module, x, mode)
    with without_gradients(), region(mode):
        module(x, is_first_microbatch=True)
    assert_equal(step(module, x, mode, is_first_microbatch=False), expected)


def test_a_kept_weight_has_its_own_scale_and_records_no_amax():
    module, x = build("Linear"), torch.randn(5, 64)
    step(module, x, "delayed")
    module.weight.data *= 1.3
    scales = module.fp8_meta["scaling_fwd"]
    used, first = scales.scale[1].item(), step(module, x, "delayed", is_first_microbatch=True)
    history = scales.amax_history[:, 1].clone()
    assert scales.scale[1] != used
    for _ in range(4):
        assert_equal(step(module, x, "delayed", is_first_microbatch=False), first)
    assert_equal(scales.amax_history[:, 1], history)


@pytest.mark.parametrize("event", ["load", "move", "first microbatch in high precision", "another recipe"])
def test_what_drops_the_kept_weights(event):
    module, x = build("Linear"), torch.randn(5, 64)
    first = step(module, x, "current", is_first_microbatch=True)
    change_weights(module)
    {
        "load": lambda: module.load_state_dict(module.state_dict()),
        "move": module.cpu,
        "first microbatch in high precision": lambda: module(x, is_first_microbatch=True),
        "another recipe": lambda: step(module, x, "block", is_first_microbatch=False),
    }[event]()
    assert has_new_weights(module, x, "current", first, is_first_microbatch=False)


def test_a_live_loss_does_not_hold_the_kept_weights(monkeypatch):
    made, cast = [], reference.cast

    def spy(*arguments):
        forms = cast(*arguments)
        made.extend(weakref.ref(matrix.data) for matrix in forms[:2] if matrix is not None)
        return forms

    monkeypatch.setattr(reference, "cast", spy)
    module = build("Linear")
    with region("delayed"):
        loss = module(torch.randn(5, 64, requires_grad=True), is_first_microbatch=True).sum()
    loss.backward()
    assert sum(reference() is not None for reference in made) == 2
    module.cpu()
    assert all(reference() is None for reference in made)
