"""Models in CUDA graphs that an optimizer changes between replays."""

import copy

import pytest
import torch

import ottava
from harness.modules import BF16, RECIPES, assert_equal, noise_like, scaling_state
from harness.subjects import every_recipe, forward, on_device, step

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::ottava.FallbackWarning")]


def sample(device):
    return torch.randn(48, 2, 128).to(device, BF16).requires_grad_()


@every_recipe
def test_two_graphed_models_of_which_one_keeps_its_weights_follow_their_optimizers(mode, device, replays):
    def train(keeping, other, keep):
        torch.manual_seed(1)
        optimizers, seen = [torch.optim.SGD(model.parameters(), 1e-2) for model in (keeping, other)], []
        for index in range(3):
            for first in (True, False):
                y = forward(keeping, sample(device), mode, **{"is_first_microbatch": first} if keep else {})
                z = forward(other, y, mode)
                z.backward(noise_like(z))
                seen.append(z.detach().clone())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=index % 2 == 0)
        return seen, keeping.state_dict(), other.state_dict()

    eager = [on_device("layer", mode, device) for _ in range(2)]
    graphed, start = copy.deepcopy(eager), copy.deepcopy(eager)
    for model, keep in zip(graphed, (True, False), strict=True):
        options = {"cache_quantized_params": keep, "sample_kwargs": {"is_first_microbatch": True} if keep else None}
        ottava.make_graphed_callables(model, (sample(device),), enabled=True, recipe=RECIPES[mode][0], **options)
    if mode == "delayed":  # Otherwise the first microbatch runs eagerly and keeps its weights, as a replay never does.
        for model in (*eager, *graphed):
            step(model, torch.ones_like(sample(device)).cumsum(-1).sin(), mode)
            model.zero_grad()
    assert_equal(train(*graphed, keep=True), train(*eager, keep=False))
    assert len(replays) == 2 * 2 * 6
    for model, before in zip(graphed, start, strict=True):
        assert not any(
            torch.equal(*pair)
            for pair in zip(model.parameters(), before.parameters(), strict=True)
            if pair[0].ndim == 2
        )


@every_recipe
@pytest.mark.parametrize("kind", ["converted", "converted-stored", "stored"])
def test_a_graph_keeps_the_recipe_and_the_scales_of_a_model_and_sees_loaded_weights(kind, mode, device, replays):
    eager, weights, x = on_device(kind, mode, device), on_device(kind, mode, device).state_dict(), sample(device)
    graphed, options = copy.deepcopy(eager), {"enabled": True, "recipe": RECIPES[mode][0]} if kind == "stored" else {}
    ottava.make_graphed_callables(graphed, (x,), **options)
    for index, size in enumerate((1, 3, 2, 1)):
        for model in (eager, graphed) if index == 2 else ():
            model.load_state_dict(weights)
        assert_equal(step(graphed, size * x, mode, 1e-7), step(eager, size * x, mode, 1e-7))
        assert_equal(scaling_state(graphed), scaling_state(eager))
    cold_steps = 2 if mode == "delayed" else 0  # The first step, and the one after the load.
    assert len(replays) == 2 * (4 - cold_steps)


def test_a_region_overrides_the_recipe_that_a_converted_model_was_captured_with(device, replays):
    eager, x = on_device("converted", "current", device), sample(device)
    graphed = ottava.make_graphed_callables(copy.deepcopy(eager), (x,))
    with pytest.warns(ottava.FallbackWarning, match="recipe"):
        assert_equal(step(graphed, x, "plain"), step(eager, x, "plain"))
    assert not replays
