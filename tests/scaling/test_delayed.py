"""Delayed scaling: Transformer Engine's formulas, and the rules in which Ottava differs."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ottava
from harness.exact_modules import E4M3, E5M2
from harness.modules import RECIPES, assert_equal, build, gap, noise_like, region, scaling_state, step
from ottava.recipe import DelayedScaling, Float8CurrentScaling, Format

PATTERN = torch.linspace(-1, 0.7, 64).view(4, 16)  # Its amax is 1.


def identity():
    return ottava.Linear(16, 16, bias=False, init_method=torch.nn.init.eye_, device="cpu")


def feed(module, amax, grad_amax=1.0, recipe=None):
    """Through `identity()`, this returns the input and the gradient as they were rounded."""
    x = (amax * PATTERN).requires_grad_()
    with region("delayed", recipe=recipe):
        y = module(x)
    y.backward(grad_amax * PATTERN)
    return y.detach(), x.grad


def history(module, side, slot=0):
    return module.fp8_meta[f"scaling_{side}"].amax_history[:, slot].tolist()


def scale(module, side, slot=0):
    return module.fp8_meta[f"scaling_{side}"].scale[slot].item()


class Slot:
    """One slot, as Transformer Engine updates it."""

    def __init__(self, recipe, dtype):
        self.recipe, self.dtype, self.scale, self.history = recipe, dtype, None, [0.0] * recipe.amax_history_len
        self.largest = torch.finfo(dtype).max

    def round_and_update(self, amax):
        limit = torch.tensor(self.largest * 2.0**-self.recipe.margin)
        used = self.scale or (limit / amax if amax else 1.0)
        if amax:
            chosen = max(amax, *self.history) if self.recipe.amax_compute_algo == "max" else amax
            self.scale, self.history = limit / chosen, [0.0, *self.history[2:], amax][: len(self.history)]
        return (amax * PATTERN * used).clamp(-self.largest, self.largest).to(self.dtype).float() / used


AMAXES = st.one_of(st.just(0.0), st.floats(2**-20, 2**10, width=32))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.builds(
        DelayedScaling,
        st.integers(0, 3),
        st.sampled_from([Format.E4M3, Format.HYBRID]),
        st.integers(1, 5),
        st.sampled_from(["max", "most_recent"]),
    ),
    st.lists(st.tuples(AMAXES, AMAXES), min_size=1, max_size=8),
)
def test_scales_and_histories_follow_the_formulas(recipe, steps):
    module = identity()
    slots = {"fwd": Slot(recipe, E4M3), "bwd": Slot(recipe, E5M2 if recipe.fp8_format is Format.HYBRID else E4M3)}
    for amaxes in steps:
        for (side, slot), amax, rounded in zip(slots.items(), amaxes, feed(module, *amaxes, recipe), strict=True):
            torch.testing.assert_close(rounded, slot.round_and_update(amax), rtol=1e-6, atol=0)
            assert (scale(module, side), history(module, side)) == (float(slot.scale or 1), slot.history)


def test_slot_layout_of_an_mlp():
    module, x = build("LayerNormMLP", activation="relu"), torch.randn(5, 64)
    results = step(module, x, "delayed")
    forward, backward = (module.fp8_meta[side].amax_history[-1] for side in ("scaling_fwd", "scaling_bwd"))
    normalized = torch.nn.functional.layer_norm(x, (64,), module.layer_norm_weight, module.layer_norm_bias)
    hidden, grad = (normalized @ module.fc1_weight.T + module.fc1_bias).relu(), noise_like(results["output"])
    zero = torch.zeros(1)
    tensors = normalized, module.fc1_weight, zero, hidden, module.fc2_weight, zero
    tensors += (grad @ module.fc2_weight * (hidden > 0), zero, grad, zero)
    expected = torch.stack([tensor.abs().max() for tensor in tensors])
    torch.testing.assert_close(torch.cat((forward, backward)), expected, rtol=0.1, atol=0)
    assert [module.fp8_meta[key] for key in ("num_gemms", "fp8_max_fwd", "fp8_max_bwd")] == [2, 448, 57344]
    assert module.fp8_meta["recipe"] == RECIPES["delayed"][0]


def test_the_state_is_live():
    feed(module := identity(), 1.0)
    scales = module.fp8_meta["scaling_fwd"]
    held = scales.scale, scales.amax_history
    feed(module, 2.0)
    assert (held[0][0], held[1][-1, 0]) == (224, 2)
    scales.scale[0] = 4480
    assert feed(module, 1.0)[0].abs().max().item() == pytest.approx(0.1)


def test_callables_choose_the_amax_and_the_scale():
    def halved(amax, old, fp8_max, recipe):
        assert (recipe.margin, old.shape) == (3, amax.shape)
        return fp8_max / amax / 2

    by_sum = DelayedScaling(1, amax_history_len=3, amax_compute_algo=lambda history: history.sum(0))
    by_scale = DelayedScaling(3, amax_history_len=3, scaling_factor_compute_algo=halved)
    for recipe, amax in ((by_sum, 7), (by_scale, 4)):
        module = identity()
        for size in (1, 4, 2):
            feed(module, size, size, recipe)
        assert (scale(module, "fwd"), scale(module, "bwd")) == (224 / amax, 28672 / amax)
        assert history(module, "fwd") == history(module, "bwd") == [0, 4, 2]
        assert scale(module, "fwd", slot=2) == 1  # It is never used.
        feed(module, 0, 0, recipe)
        assert history(module, "fwd") == [0, 2, 0]


def test_a_new_history_length_keeps_the_newest_amaxes():
    module = identity()
    for amax, length, expected in ((8, 4, [0, 0, 0, 8]), (2, 4, [0, 0, 8, 2]), (1, 2, [0, 1]), (3, 4, [0, 0, 1, 3])):
        feed(module, amax, amax, DelayedScaling(amax_history_len=length))
        assert history(module, "fwd") == history(module, "bwd") == expected


def assert_accurate(results, amaxes):
    for rounded, amax in zip(results, amaxes, strict=True):
        assert gap(rounded, amax * PATTERN) < 0.07 * amax * PATTERN.norm()


def test_the_first_step_is_accurate_with_tiny_gradients():
    assert_accurate(feed(identity(), 1e4, 1e-12), (1e4, 1e-12))


def test_a_slot_that_has_seen_only_zeros_still_scales_by_the_current_amax():
    module = identity()
    for _ in range(2):
        assert not feed(module, 1.0, 0.0)[1].any()
    assert_accurate(feed(module, 1.0, 1e-12), (1.0, 1e-12))


@pytest.mark.parametrize("mode", ["no region", "plain", "current"])
def test_the_first_step_after_another_precision_is_accurate(mode):
    feed(module := identity(), 1.0)
    module(PATTERN) if mode == "no region" else step(module, PATTERN, mode)
    assert_accurate(feed(module, 1e4, 1e-12), (1e4, 1e-12))
    assert feed(module, 1e6)[0].abs().max().item() == pytest.approx(1e4)  # The history is in use again.


def test_the_first_step_in_another_format_is_accurate():
    feed(module := identity(), 1.0)
    assert_accurate(feed(module, 1.0, recipe=DelayedScaling(fp8_format=Format.E4M3)), (1.0, 1.0))


def test_finite_overflow_saturates():
    feed(module := identity(), 1.0)
    for rounded in feed(module, 1000.0, 1000.0):
        torch.testing.assert_close(rounded, PATTERN.sign())
    assert_accurate(feed(module, 1000.0, 1000.0), (1000.0, 1000.0))


@pytest.mark.parametrize("mode", ["delayed", "current", "block"])
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_infinity_and_nan_stay_visible_and_out_of_the_history(bad, mode):
    module, clean = identity(), identity()
    x = PATTERN.clone()
    x[2, 3] = bad
    for _ in range(2):  # With no history, and with one.
        with region(mode):
            y, expected = module(x.requires_grad_()), clean(PATTERN)
        (grad,) = torch.autograd.grad(y, x, x.detach())
        expected.backward(PATTERN)
        assert y.isfinite().all(1).tolist() == grad.isfinite().all(1).tolist() == [True, True, False, True]
        assert_equal(y[:2], expected[:2])
        assert_equal(scaling_state(module), scaling_state(clean))


@pytest.mark.parametrize("mode", ["delayed", "current", "block", "delayed-lean"])
def test_zeros_give_zeros(mode):
    module = build("LayerNormMLP", bias=False, normalization="RMSNorm", activation="swiglu")
    results = step(module, torch.zeros(5, 64), mode)
    assert not any(tensor.any() for tensor in results.values())
    assert all(tensor.isfinite().all() for tensor in scaling_state(module).values())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_validation_is_repeatable_and_leaves_training_alone(context):
    plain = build("TransformerLayer")
    validated, probe = copy.deepcopy(plain), 50 * torch.randn(5, 2, 64)
    for size in (1, 3, 2):
        for recipe in (DelayedScaling(fp8_format=Format.E4M3), Float8CurrentScaling(), None):
            outputs = []
            for _ in range(2):
                with context(), region("plain", recipe=recipe):
                    outputs.append(validated(probe))
            assert_equal(*outputs)
        x = size * torch.randn(5, 2, 64)
        assert_equal(step(validated, x, "delayed"), step(plain, x, "delayed"))
        assert_equal(scaling_state(validated), scaling_state(plain))


def test_the_gradient_mode_at_entry_decides_and_eval_does_not():
    module = identity().eval()
    with region("delayed"), torch.no_grad():
        module(2 * PATTERN)
    with torch.no_grad(), region("delayed"), torch.enable_grad():
        module(3 * PATTERN)
    assert history(module, "fwd") == [0, 0, 0, 2]


def test_calibrating_records_without_gradients():
    module = identity()
    with torch.no_grad(), ottava.autocast(calibrating=True, emulate=True):
        module(2 * PATTERN)
    assert scale(module, "fwd") == 224


def test_calls_in_one_region_share_an_entry_and_idle_modules_stay_as_they_are():
    module, idle = identity(), identity()
    feed(idle, 5.0)
    before = scaling_state(idle)
    with region("delayed"):
        outputs = [module(size * PATTERN) for size in (1, 4, 2)]
        assert scale(module, "fwd") == 1
    torch.autograd.backward(outputs, [size * PATTERN for size in (2, 8, 4)])
    assert (history(module, "fwd"), history(module, "bwd")) == ([0, 0, 0, 4], [0, 0, 0, 8])
    assert_equal(scaling_state(idle), before)


def test_each_backward_pass_updates_the_modules_that_took_part():
    first, second = identity(), identity()
    with region("delayed"):
        a, b = first(PATTERN), second(PATTERN)
    b.backward(2 * PATTERN, retain_graph=True)
    assert (history(first, "bwd"), history(second, "bwd")) == ([0, 0, 0, 0], [0, 0, 0, 2])
    torch.autograd.backward((a, b), (3 * PATTERN, 4 * PATTERN))
    assert (history(first, "bwd"), history(second, "bwd")) == ([0, 0, 0, 3], [0, 0, 2, 4])


def test_a_failed_forward_is_forgotten():
    feed(module := identity(), 1.0)
    before = scaling_state(module)
    with pytest.raises(ValueError, match="last dimension"), region("delayed"):
        module(module(100 * PATTERN)[:, 1:])
    assert_equal(scaling_state(module), before)


def test_updates_go_on_after_a_failed_backward():
    module, x = identity(), PATTERN.clone().requires_grad_()
    x.register_hook(lambda grad: 1 / 0)
    with region("delayed"):
        y = module(x)
    with pytest.raises(ZeroDivisionError):
        y.backward(PATTERN)
    feed(module, 1.0, 2.0)
    assert history(module, "bwd") == [0, 0, 0, 2]


@pytest.mark.parametrize("tail", [(), (False,), (False, 448.0)], ids=["five fields", "six", "one top"])
def test_scales_in_an_older_pickle_train_on(monkeypatch, tail):
    trained, module = identity(), identity()
    feed(trained, 3.0)
    module.load_state_dict(trained.state_dict())
    kind = type(module.fp8_meta["scaling_fwd"])
    monkeypatch.setattr(kind, "__getstate__", lambda self, state=kind.__getstate__: state(self)[:5] + tail)
    assert_equal(feed(copy.deepcopy(module), 5.0, 2.0), feed(trained, 5.0, 2.0))
