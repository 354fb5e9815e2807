"""The autocast region."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ottava
from harness.modules import RECIPES, assert_equal, build, region, scaling_state, step
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling


def test_regions_nest_and_restore():
    module, x = build("Linear"), torch.randn(5, 64)
    expected = {mode: step(module, x, mode)["output"] for mode in ("plain", "current", "block")}
    with region("current"):
        with region("plain"):
            assert_equal((module(x), module.fp8), (expected["plain"], False))
            with region("block"):
                assert_equal((module(x), module.fp8), (expected["block"], True))
        with pytest.raises(ZeroDivisionError), region("block"):
            raise ZeroDivisionError
        assert_equal(module(x), expected["current"])
    assert_equal(module(x), expected["plain"])


@pytest.mark.parametrize("outer", ["plain", "delayed"])
def test_scales_move_when_the_outermost_region_ends(outer):
    module = build("Linear")
    with region(outer):
        with region("delayed"):
            module(torch.full((5, 64), 2.0))
        assert module.fp8_meta["scaling_fwd"].scale[0] == 1
    assert module.fp8_meta["scaling_fwd"].scale[0] == 224


def test_one_object_is_a_decorator_and_can_be_entered_again():
    module, x, fp8 = build("Linear"), torch.randn(5, 64), region("current")
    expected = step(module, x, "current")["output"]
    with fp8:
        assert_equal(fp8(module)(x), expected)
        assert_equal(module(x), expected)
    assert not torch.equal(module(x), expected)


def test_a_region_belongs_to_its_thread():
    module, x = build("Linear"), torch.randn(5, 64)
    expected = module(x)
    with region("current"), ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(module, x).result(), expected)


def test_threads_train_their_own_modules_at_once():
    def train(module, mode):
        return [step(module, size * x, mode) for size in (1, 3, 2)], scaling_state(module)

    def modules():
        torch.manual_seed(1)
        return [build("LayerNormMLP") for _ in modes]

    x, modes = torch.randn(5, 64), [*RECIPES, "delayed"]
    with ThreadPoolExecutor(len(modes)) as pool:
        assert_equal(list(pool.map(train, modules(), modes)), list(map(train, modules(), modes)))


def test_backward_sees_the_recipe_as_it_was():
    module, recipe = build("Linear"), DelayedScaling()
    with region("delayed", recipe=recipe):
        y = module(torch.randn(5, 64))
    recipe.margin = 4
    y.sum().backward()
    assert module.fp8_meta["scaling_bwd"].scale[0] == 57344


@pytest.mark.parametrize("mode", ["plain", "current", "block", "delayed"])
def test_later_training_steps_make_no_new_plan(mode, monkeypatch):
    module, x = build("Linear"), torch.randn(5, 64)
    expected = [step(module, x, mode) for _ in range(3)][-1]
    monkeypatch.delattr("ottava._scaling.state.ModuleScaling._new_plan")
    assert_equal(step(module, x, mode), expected)


def test_a_kept_plan_follows_a_change_of_the_recipe():
    module, recipe, x = build("Linear"), Float8CurrentScaling(), torch.randn(5, 64)
    fresh, found = copy.deepcopy(module), []
    for layer, power_of_two in ((module, False), (module, True), (fresh, True)):
        recipe.use_power_2_scales = power_of_two
        with ottava.autocast(recipe=recipe, emulate=True):
            found.append(layer(x))
    assert torch.equal(found[1], found[2]) and not torch.equal(found[0], found[1])


def test_a_step_in_high_precision_outdates_scales_that_were_made_after_its_plan():
    module, x = build("Linear"), torch.randn(5, 64)
    step(module, x, "plain")
    scales = module._scaling.ensure_scales(4, x.device).forward
    scales.assume_warm(True)
    step(module, x, "plain")
    assert not scales.are_warm([0])


@pytest.mark.filterwarnings("ignore::ottava.FallbackWarning")
def test_the_default_recipe_and_the_older_name():
    module, x = build("Linear"), torch.randn(5, 64)
    with ottava.autocast():
        module(x)
    assert module.fp8_meta["recipe"] == DelayedScaling()
    with pytest.warns(DeprecationWarning, match="fp8_autocast"), ottava.fp8_autocast(fp8_recipe=Float8BlockScaling()):
        module(x)
    assert module.fp8_meta["recipe"] == Float8BlockScaling()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"enabled": DelayedScaling()}, TypeError),
        ({"recipe": DelayedScaling}, TypeError),
        ({"memory": "low"}, ValueError),
    ],
)
def test_a_bad_argument_raises(options, error):
    with pytest.raises(error):
        ottava.autocast(**options)
