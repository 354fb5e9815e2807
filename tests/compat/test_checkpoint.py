"""`ottava.checkpoint` changes no gradient and no scale, bit for bit."""

import contextlib
import copy
import weakref
from functools import partial

import pytest
import torch
from torch.nn import functional

import ottava
from harness.modules import BF16, assert_equal, build, noise_like, region, scaling_state

both_modes = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


def call(function, *args, **kwargs):
    return function(*args, **kwargs)


def layers():
    return torch.nn.ModuleList(
        build("TransformerLayer", 32, 32, hidden_dropout=0.1, attention_dropout=0.1) for _ in range(2)
    )


def train(model, run, pending=1, input_grad=True, shape=(5, 2, 32)):
    torch.manual_seed(1)
    model, like, record = copy.deepcopy(model), next(model.parameters()), []
    for step in range(3):
        model.zero_grad()
        inputs = [((1 + step + n) * torch.randn(shape)).to(like).requires_grad_(input_grad) for n in range(pending)]
        outputs = [run(model, x) for x in inputs]
        for y in outputs:
            y.backward(noise_like(y))
        record.append((outputs, [t.grad for t in (*inputs, *model.parameters())], scaling_state(model)))
    assert any(parameter.grad is not None for parameter in model.parameters())
    return record


def assert_changes_nothing(model, run, reentrant=True, **options):
    wraps = partial(ottava.checkpoint, use_reentrant=reentrant), call
    assert_equal(*(train(model, partial(run, wrap=wrap), **options) for wrap in wraps))


def each_layer(model, x, wrap, mode="delayed"):
    with region(mode):
        for layer in model:
            x = wrap(layer, x, self_attn_mask_type="no_mask")
    return x


@both_modes
@pytest.mark.parametrize("mode", ["plain", "delayed", "delayed-lean", "current", "block"])
def test_each_recipe_with_dropout_and_a_keyword(mode, reentrant):
    assert_changes_nothing(layers(), partial(each_layer, mode=mode), reentrant)


@both_modes
@pytest.mark.parametrize("frozen", [False, True], ids=["all train", "first frozen"])
def test_inputs_that_need_no_gradient(frozen, reentrant):
    model = layers()
    model[0].requires_grad_(not frozen)
    assert_changes_nothing(model, each_layer, reentrant, input_grad=False)


@both_modes
def test_pending_forwards_whose_region_is_inside(reentrant):
    def run(model, x, wrap):
        return wrap(each_layer, model, x, call)

    assert_changes_nothing(layers(), run, reentrant, pending=3)


def test_nested_checkpoints():
    def run(model, x, wrap):
        with region("delayed"):
            return wrap(lambda x: model[1](wrap(model[0], x)), x)

    assert_changes_nothing(layers(), run)


@both_modes
def test_tensors_as_keywords_and_in_containers_on_the_device(reentrant, device):
    def run(model, x, wrap):
        def function(*, early_stop, extras):  # PyTorch's own checkpoint would take the first for itself.
            return {"y": functional.dropout(model(early_stop), 0.5) * extras["gain"]}

        with torch.autocast(device.type, BF16), region("delayed", device):
            return wrap(function, early_stop=x.sin(), extras={"gain": x.cos()})["y"]

    assert_changes_nothing(build("LayerNormMLP", 128, 256, device), run, reentrant, shape=(48, 2, 128))


def test_dropout_on_the_device_with_no_tensor_among_the_arguments(device):
    def run(model, x, wrap):
        return wrap(lambda: functional.dropout(model(x), 0.5))

    assert_changes_nothing(build("Linear", 32, 32, device), run)


@both_modes
def test_activations_are_freed_and_made_again_for_each_backward(reentrant):
    module, made = build("Linear", 32, 32), []

    def function(x):
        hidden = module(x)
        made.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sin()

    with region("delayed"):
        y = ottava.checkpoint(function, torch.randn(5, 32), use_reentrant=reentrant).sum()
    assert [storage() for storage in made] == [None]
    y.backward(retain_graph=True)
    y.backward()
    assert len(made) == 3


def test_a_function_that_asks_about_fp8_gets_the_same_answers_again():
    manager, answers = ottava.fp8.FP8GlobalStateManager, []

    def function(x):
        answers.append((manager.is_fp8_enabled(), manager.get_fp8_recipe().float8_current_scaling()))
        return x.sin()

    with region("current"):
        y = ottava.checkpoint(function, torch.randn(3, requires_grad=True))
    y.sum().backward()
    function(y)
    assert answers == [(True, True), (True, True), (False, False)]


class Tracker:
    """A generator apart from PyTorch's own, with the interface of Megatron's."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(2)

    def get_states(self):
        return {"dropout": self.generator.get_state()}

    def set_states(self, states):
        self.generator.set_state(states["dropout"])


class LiveTracker(Tracker):
    def get_states(self):
        return {"dropout": self.generator}

    def set_states(self, states):
        self.generator = states["dropout"]


@pytest.mark.parametrize("kind", [Tracker, LiveTracker])
def test_an_rng_tracker_is_replayed_and_put_back(kind):
    def noisy(tracker, x):
        return x * torch.rand(4, generator=tracker.generator)

    ours, plain, x = kind(), Tracker(), torch.ones(4, requires_grad=True)
    wrap = partial(ottava.checkpoint, noisy, ours, get_rng_state_tracker=lambda: ours)
    y = wrap(wrap(x))
    y.sum().backward()
    assert_equal([y, x.grad], [noisy(plain, noisy(plain, torch.ones(4)))] * 2)
    assert_equal(ours.generator.get_state(), plain.generator.get_state())


@both_modes
@pytest.mark.parametrize("grad", [False, True])
def test_context_fn(grad, reentrant):
    entered, x = [], torch.randn(3, requires_grad=True)

    @contextlib.contextmanager
    def context(name):
        entered.append(name)
        yield

    with torch.set_grad_enabled(grad):
        y = ottava.checkpoint(torch.sin, x, use_reentrant=reentrant, context_fn=lambda: (context(1), context(2)))
    if grad:
        y.sum().backward()
    assert entered == ([1, 2] if grad else [1])


def test_distributing_the_input_warns_that_it_does_not_happen():
    with pytest.warns(ottava.FallbackWarning, match="whole input"):
        ottava.checkpoint(torch.sin, torch.randn(3, requires_grad=True), distribute_saved_activations=True)
