"""Under delayed scaling, a call without gradients scales by the tensors in hand, unless it was calibrated."""

import contextlib
import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import BF16, RECIPES, assert_equal, build, region, scaling_state, step

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")


def loaded(module):
    fresh = build("LayerNormMLP", device=module.fc1_weight.device)
    fresh.load_state_dict(module.state_dict())
    return fresh


COPIES = {
    "itself": lambda m: m,
    "copy": copy.deepcopy,
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "load": loaded,
}
every_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


def infer(module, x, mode="delayed"):
    with torch.no_grad(), region(mode, x.device):
        return module(x)


def in_a_training_region(module, x):
    with region("delayed", x.device), torch.no_grad():
        return module(x)


def in_inference_mode(module, x):
    with torch.inference_mode(), region("delayed", x.device):
        return module(x)


def with_gradients_turned_on_inside(module, x):
    with torch.no_grad(), region("delayed", x.device), torch.enable_grad():
        return module(x).detach()


def around_a_checkpoint(module, x):
    return infer(partial(checkpoint, module, use_reentrant=True), x)


def inside_a_checkpoint(module, x):
    with torch.no_grad():
        return checkpoint(region("delayed", x.device)(module.__call__), x.clone().requires_grad_(), use_reentrant=True)


def compiled(module, x):
    return infer(torch.compile(module, backend="aot_eager", fullgraph=True), x)


WAYS = [
    infer,
    in_a_training_region,
    in_inference_mode,
    with_gradients_turned_on_inside,
    around_a_checkpoint,
    inside_a_checkpoint,
    compiled,
]


@pytest.fixture
def x(device):
    return torch.randn(16, 64, device=device)


@pytest.fixture
def trained(x):
    module = build("LayerNormMLP", device=x.device)
    for _ in range(2):
        step(module, x, "delayed")
    return module


def grow(module, factor=30):
    for parameter in module.parameters():
        parameter.data *= factor
    return module


def error(actual, module, x):
    expected = infer(module, x, "plain")
    return (actual - expected).norm() / expected.norm()


def calibrate(module, x, enabled=False):
    emulate = bool(ottava._runtime.hardware.support(x.device).no_fp8)
    with torch.no_grad(), ottava.autocast(enabled, True, RECIPES["delayed"][0], emulate=emulate):
        module(x)
    return module


def ignores_its_batch(module, x, way=infer):
    return torch.equal(way(module, x)[:1], way(module, torch.cat((x[:1], 0 * x[1:])))[:1])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("factor", [30, 1e-5])
def test_an_average_is_right_however_it_has_moved(trained, x, way, factor):
    average = grow(copy.deepcopy(trained), factor)
    assert error(way(average, x), average, x) < 0.1


@every_copy
def test_it_is_current_scaling(trained, x, duplicate):
    module = grow(duplicate(trained))
    before = scaling_state(module)
    assert_equal(infer(module, x), infer(module, x, "current"))
    assert_equal(scaling_state(module), before)


@every_copy
@pytest.mark.parametrize("enabled", [False, True], ids=["in high precision", "in FP8"])
@pytest.mark.parametrize("used", [False, True], ids=["unused", "used"])
@pytest.mark.parametrize("fresh", [False, True], ids=["trained", "fresh"])
def test_calibrated_scales_hold(trained, x, duplicate, enabled, used, fresh):
    module = build("LayerNormMLP", device=x.device) if fresh else trained
    size = len(trained.state_dict()["_extra_state"])
    calibrate(grow(module, 3), x, enabled)
    expected = infer(module if used else copy.deepcopy(module), x)
    assert len(module.state_dict()["_extra_state"]) == size
    other = duplicate(module)
    assert_equal(infer(other, x), expected)
    assert_equal(infer(module, x), expected)
    assert_equal(scaling_state(other), scaling_state(module))
    assert ignores_its_batch(other, x)
    assert error(expected, module, x) < 0.1


@pytest.mark.parametrize("way", WAYS)
def test_calibrated_scales_hold_wherever_the_call_is(x, way):
    module = calibrate(build("LayerNormMLP", device=x.device), x)
    infer(module, x)
    before = scaling_state(module)
    assert ignores_its_batch(module, x, way)
    assert_equal(scaling_state(module), before)


def test_calibration_does_not_freeze_the_scale_of_a_weight(x):
    module = calibrate(build("Linear", device=x.device), x)
    assert error(infer(grow(module), x), module, x) < 0.1


@every_copy
def test_a_training_step_ends_a_calibration_unless_it_fails(trained, x, duplicate):
    calibrate(trained, x)
    with contextlib.suppress(MemoryError), region("delayed", x.device):
        trained(x)
        raise MemoryError
    assert ignores_its_batch(duplicate(trained), x)
    step(trained, x, "delayed")
    module = grow(duplicate(trained))
    assert_equal(infer(module, x), infer(module, x, "current"))


def test_a_capture_keeps_a_calibration_and_a_replay_ends_it(device, replays):
    x, recipe = torch.randn(32, 128).to(device, BF16), RECIPES["delayed"][0]
    module = calibrate(build("Linear", 128, 128, device, BF16), x)
    infer(module, x)
    with pytest.warns(ottava.FallbackWarning) if device.type == "cpu" else contextlib.nullcontext():
        ottava.make_graphed_callables(module, (x,), enabled=True, recipe=recipe)
    for _ in range(2):
        assert module.fp8_meta["scaling_fwd"].is_calibrated
        with ottava.autocast(recipe=recipe):
            module(x).sum().backward()
        if not replays:  # That step gave the gradient's scale a history.
            infer(calibrate(module, x), x)
    assert replays
    assert_equal(infer(module, 50 * x), infer(module, 50 * x, "current"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_repeats_a_part_that_has_no_gradients(trained, x, reentrant):
    seen = []

    def function(x):
        with torch.no_grad():
            seen.append(trained(x))
        return x * seen[-1]

    with region("delayed", x.device):
        y = checkpoint(function, x.roll(1, 1).requires_grad_(), use_reentrant=reentrant)
    y.sum().backward()
    assert_equal(*seen)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_call_without_gradients_does_not_change_the_recompute_of_the_next(trained, x, reentrant):
    def gradient(wrap):
        module, source = copy.deepcopy(trained), x.roll(1, 1).requires_grad_()
        with region("delayed", x.device):
            with torch.no_grad():
                module(x)
            y = wrap(module, source)
        y.square().sum().backward()
        return source.grad

    assert_equal(gradient(partial(checkpoint, use_reentrant=reentrant)), gradient(lambda module, x: module(x)))


def test_a_frozen_module_with_gradients_on_is_the_same_when_compiled(trained, x):
    eager, other = (copy.deepcopy(trained).requires_grad_(False) for _ in range(2))
    with region("delayed", x.device):
        assert_equal(torch.compile(other, backend="aot_eager", fullgraph=True)(x.roll(1, 1)), eager(x.roll(1, 1)))
