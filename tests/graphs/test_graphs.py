"""CUDA graphs give the results of eager execution, bit for bit."""

import copy
import gc
import warnings

import pytest
import torch

import ottava
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

DELAYED = DelayedScaling(amax_history_len=4)
gpu = pytest.mark.gpu


def new_layer(dropout=0.0):
    return ottava.TransformerLayer(128, 256, 2, None, 1e-5, dropout, 0.0, params_dtype=torch.bfloat16, device="cuda")


def new_input(sequence=32):
    return torch.randn(sequence, 4, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def run(module, x, recipe=DELAYED, **kwargs):
    with ottava.autocast(recipe is not None, recipe=recipe):
        return module(x, **kwargs)


def train(model, recipe, steps=4, microbatches=2):
    """Everything that some steps of accumulation and SGD compute. The gradients are far too small for a scale of 1."""
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=1e5), []
    for _ in range(steps):
        for _ in range(microbatches):
            x = new_input()
            y = run(model, x, recipe)
            y.backward(1e-7 * torch.randn_like(y))
            seen += [y.detach().clone(), x.grad]
        seen += [parameter.grad for parameter in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
    return seen, model.state_dict()


@gpu
@pytest.mark.parametrize("recipe", [None, DELAYED, Float8CurrentScaling(), Float8BlockScaling()])
def test_graphed_training_equals_eager(recipe, replays):
    eager = torch.nn.Sequential(new_layer(), new_layer())
    graphed = copy.deepcopy(eager)
    ottava.make_graphed_callables(tuple(graphed), ((new_input(),),) * 2, enabled=recipe is not None, recipe=recipe)
    torch.testing.assert_close(train(graphed, recipe), train(eager, recipe), rtol=0, atol=0)
    assert len(replays) == 4 * (7 if recipe is DELAYED else 8)


@gpu
def test_capture_leaves_trained_scales_and_the_generator_as_they_were():
    layer, x = new_layer(0.1), new_input()
    before, generator = copy.deepcopy(train(layer, DELAYED, steps=1)[1]), torch.cuda.get_rng_state()
    ottava.make_graphed_callables(layer, (x,), fp8_enabled=True, fp8_recipe=DELAYED)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), generator)


@gpu
def test_dropout_differs_between_replays(replays):
    layer, x = ottava.make_graphed_callables(new_layer(0.5), (new_input(),)), new_input()
    assert not torch.equal(layer(x).clone(), layer(x))
    assert len(replays) == 2


@gpu
def test_calls_unlike_the_sample_run_eagerly_and_say_so(replays):
    eager = new_layer()
    graphed = ottava.make_graphed_callables(copy.deepcopy(eager), (new_input(),))
    for x, recipe, reason in ((new_input(16), None, "arguments"), (new_input(), DELAYED, "recipe")):
        with pytest.warns(ottava.FallbackWarning, match=reason):
            assert torch.equal(run(graphed, x, recipe), run(eager, x, recipe))
    assert not replays


@gpu
def test_parameters_that_were_replaced_are_noticed():
    other, x = new_layer(), new_input()
    graphed = ottava.make_graphed_callables(new_layer(), (x,))
    graphed.load_state_dict(other.state_dict(), assign=True)
    with pytest.warns(ottava.FallbackWarning, match="parameters"):
        assert torch.equal(graphed(x), other(x))


@gpu
def test_backward_of_an_overwritten_forward_raises():
    layer = ottava.make_graphed_callables(new_layer(), (new_input(),))
    first, _ = layer(new_input()), layer(new_input())
    with pytest.raises(RuntimeError, match="overwritten"):
        first.sum().backward()


@gpu
def test_a_whole_step_in_a_plain_graph():
    x, eager = new_input().detach(), new_layer()
    graphed, stream, graph = copy.deepcopy(eager), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step(model):
        grads = torch.autograd.grad(run(model, x).float().square().mean(), list(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.data.sub_(grad)

    gc.collect()  # Freeing the graphs of an earlier test would end the capture.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(graphed)
        step(graphed)
    with (
        warnings.catch_warnings(action="error", category=ottava.FallbackWarning),
        torch.cuda.graph(graph, stream=stream),
    ):
        step(graphed)
    for _ in range(3):
        graph.replay()
    for _ in range(5):
        step(eager)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="need a GPU"):
        ottava.make_graphed_callables(torch.nn.Identity(), (torch.zeros(1),))
