"""A replay runs no Python of the module's, and must still keep the rules that eager calls keep on the host."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import BF16, RECIPES, assert_equal, build, noise_like, scaling_state
from ottava.recipe import DelayedScaling, Format

pytestmark = [pytest.mark.usefixtures("replays"), pytest.mark.filterwarnings("ignore:FP8 on the CPU")]
in_another_recipe = pytest.mark.filterwarnings("ignore:.*the FP8 recipe in force")


@pytest.fixture
def x(device):
    return torch.randn(32, 128).to(device, BF16).requires_grad_()


@pytest.fixture
def linear(device):
    return build("Linear", 128, 128, device, BF16)


def settings(mode):
    return {"enabled": mode != "plain", "recipe": RECIPES[mode][0]}


def graphed(module, mode, *args, **options):
    return ottava.make_graphed_callables(module, args, **settings(mode), **options)


def step(function, x, mode, **call):
    x = x.detach().requires_grad_()
    with ottava.autocast(**settings(mode)):
        y = function(x, **call)
    y.backward(noise_like(y))
    return y.detach().clone(), x.grad


@pytest.mark.parametrize("mode", RECIPES)
def test_replays_equal_eager_steps(device, x, mode, replays):
    eager = build("LayerNormMLP", 128, 256, device, BF16)
    module = graphed(copy.deepcopy(eager), mode, x)
    for size in (1, 3, 2):
        assert_equal(step(module, size * x, mode), step(eager, size * x, mode))
        assert_equal(scaling_state(module), scaling_state(eager))
    assert len(replays) == 2 * (2 if mode == "delayed" else 3)


@pytest.mark.parametrize("marked", [False, True])
def test_main_grad_is_kept_by_the_capture_and_overwritten_by_a_first_microbatch(device, x, marked, replays):
    eager = build("Linear", 128, 128, device, BF16, fuse_wgrad_accumulation=True)
    module = copy.deepcopy(eager)
    for weight in (eager.weight, module.weight):
        weight.main_grad = torch.ones(128, 128, device=device)
        vars(weight).update({"grad_added_to_main_grad": False} if marked else {})
    graphed(module, "current", x, sample_kwargs={"is_first_microbatch": True})
    assert not getattr(module.weight, "grad_added_to_main_grad", False)
    for first in (False, True, False, True):
        for each in (eager, module):
            step(each, x, "current", is_first_microbatch=first)
        assert_equal(module.weight.main_grad, eager.weight.main_grad)
        assert getattr(module.weight, "grad_added_to_main_grad", False) == marked
    assert len(replays) == 8

    module.weight.main_grad = torch.zeros_like(module.weight.main_grad)
    with pytest.warns(ottava.FallbackWarning, match="main_grad"):
        step(module, x, "current")
    assert_equal(module.weight.main_grad, eager.weight.main_grad)


def test_a_first_microbatch_spares_a_layer_that_the_graph_does_not_run(device, x, replays):
    module, module.head = (build("Linear", 128, 128, device, BF16, fuse_wgrad_accumulation=True) for _ in range(2))
    for weight in (module.weight, module.head.weight):
        weight.main_grad = torch.ones(128, 128, device=device)
    step(graphed(module, "current", x), x, "current", is_first_microbatch=True)
    assert replays
    assert (module.head.weight.main_grad == 1).all()


def test_an_eager_microbatch_after_a_replay_sees_the_new_weights(linear, x):
    module = graphed(copy.deepcopy(linear), "current", x)
    for _ in range(2):
        found = []
        for each in (module, linear):
            each.weight.data *= 2
            step(each, x, "current", is_first_microbatch=True)
            with torch.no_grad(), ottava.autocast(**settings("current")):
                found.append(each(x, is_first_microbatch=False))
        assert_equal(*found)


def test_a_kept_weight_is_not_captured(linear, x, replays):
    module = graphed(copy.deepcopy(linear), "current", x, False)
    for each in (module, linear):
        each.weight.data *= 2
    assert_equal(step(lambda x: module(x, False), x, "current"), step(linear, x, "current"))
    assert replays


@in_another_recipe
def test_replays_in_another_precision_make_the_scales_stale_and_go_on(linear, x, replays):
    module = copy.deepcopy(linear)
    for each in (module, linear):
        step(each, x, "delayed")
    graphed(module, "plain", x)
    for mode in ("delayed", "plain", "plain", "delayed"):
        x = 10 * x
        assert_equal(step(module, x, mode), step(linear, x, mode))
        assert module.fp8 == linear.fp8
    assert len(replays) == 4


@pytest.mark.parametrize("mode", ["plain", "delayed"])
@in_another_recipe
def test_calibration_takes_effect(linear, x, mode):
    module, recipe = graphed(copy.deepcopy(linear), mode, x, calibrating=True), RECIPES["delayed"][0]
    for each in (module, linear):
        step(each, x, "delayed")
    with ottava.autocast(False, calibrating=True, recipe=recipe):
        linear(50 * x)
        with pytest.warns(ottava.FallbackWarning, match="calibrates"):
            module(50 * x)
    assert_equal(step(module, 50 * x, mode), step(linear, 50 * x, mode))
    assert_equal(scaling_state(module), scaling_state(linear))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["plain", "delayed"])
def test_a_checkpoint_runs_without_the_graph_and_says_so(linear, x, mode, reentrant):
    def checkpointed(module):
        function = partial(checkpoint, lambda x: module(x).tanh(), use_reentrant=reentrant)
        return [step(function, x, mode) for _ in range(2)]

    module = graphed(copy.deepcopy(linear), mode, x)
    with pytest.warns(ottava.FallbackWarning, match="checkpoint"):
        assert_equal(checkpointed(module), checkpointed(linear))


@pytest.mark.parametrize("again", [lambda module: module, nn.Sequential], ids=["itself", "its parent"])
def test_a_graphed_module_can_be_captured_again(linear, x, again, replays):
    module = graphed(again(graphed(copy.deepcopy(linear), "current", x)), "current", x)
    replays.clear()
    assert_equal(step(module, 2 * x, "current"), step(linear, 2 * x, "current"))
    assert len(replays) == 2


def test_the_parent_of_a_graphed_module_waits_for_its_scales(linear, x):
    module = graphed(nn.Sequential(graphed(copy.deepcopy(linear), "delayed", x)), "delayed", x)
    for _ in range(3):
        assert_equal(step(module, 1e-4 * x, "delayed"), step(linear, 1e-4 * x, "delayed"))


def test_loaded_scales_of_another_format_are_not_replayed(linear, x, monkeypatch, replays):
    trained = copy.deepcopy(linear)
    step(trained, x, "delayed")
    monkeypatch.setitem(RECIPES, "E4M3", (DelayedScaling(amax_history_len=4, fp8_format=Format.E4M3), None))
    module = graphed(copy.deepcopy(linear), "E4M3", x)
    for each in (module, linear):
        each.load_state_dict(trained.state_dict())
    for _ in range(2):
        assert_equal(step(module, x, "E4M3"), step(linear, x, "E4M3"))
    assert len(replays) == 2


def test_the_mode_of_a_child_is_followed(linear, x):
    model = graphed(nn.Sequential(linear, nn.Dropout(0.5)), "plain", x)
    model[1].eval()
    with pytest.warns(ottava.FallbackWarning, match="eval"):
        assert_equal(model(x), linear(x))


def test_enabled_may_be_a_list(linear, x, replays):
    modules = [linear, copy.deepcopy(linear)]
    ottava.make_graphed_callables(modules, [(x,), (x,)], enabled=[True, False], recipe=RECIPES["current"][0])
    for module, mode in zip(modules, ("current", "plain"), strict=True):
        step(module, x, mode)
    assert [module.fp8 for module in modules] == [True, False]
    assert len(replays) == 4


class Wrapper(nn.Sequential):
    def forward(self, x, **options):
        return super().forward(x, **options)


@pytest.mark.parametrize("container", [nn.Sequential, Wrapper])
@pytest.mark.parametrize("option", ["cache_quantized_params", "fp8_weight_caching"])
def test_under_weight_caching_the_callable_takes_is_first_microbatch_itself(device, x, container, option, replays):
    eager = build("Linear", 128, 128, device, BF16, fuse_wgrad_accumulation=True)
    inner = copy.deepcopy(eager)
    for weight in (eager.weight, inner.weight):
        weight.main_grad = torch.ones(128, 128, device=device)
    module = graphed(container(inner), "delayed", x, **{option: True})
    for first in (True, False, True):  # The first step runs without the graph.
        assert_equal(*(step(each, x, "delayed", is_first_microbatch=first) for each in (module, eager)))
        assert_equal(inner.weight.main_grad, eager.weight.main_grad)
    assert len(replays) == 4
    with torch.no_grad():
        assert_equal(module(x, is_first_microbatch=True), eager(x))
    assert_equal(inner.weight.main_grad, eager.weight.main_grad)


def test_reset_frees_the_graphs_and_later_calls_run_without_them(linear, x, replays):
    module, other = ottava.make_graphed_callables((copy.deepcopy(linear), torch.tanh), ((x,), (x,)))
    pending, static = module(x), weakref.ref(module.forward.capture.outputs[0])
    for _ in range(2):
        module.reset()
    assert static() is None
    with pytest.raises(RuntimeError, match="was reset"):
        pending.sum().backward()
    replays.clear()
    assert_equal(step(module, x, "plain"), step(linear, x, "plain"))
    assert not replays
    assert_equal(step(other, x, "plain"), step(torch.tanh, x, "plain"))
    assert len(replays) == 2
    other.reset()
    step(other, x, "plain")
    assert len(replays) == 2


def test_reset_follows_a_new_capture_and_spares_a_method_of_the_module(linear, x, replays):
    graphed(graphed(linear, "plain", x), "plain", x).reset()
    step(linear, x, "plain")
    assert not replays
    linear.reset = own = lambda: None
    assert graphed(linear, "plain", x).reset is own


def test_a_calibrated_teacher_inside_a_graph_stays_calibrated(linear, x, replays):
    class Distilled(nn.ModuleList):
        def forward(self, x):
            with torch.no_grad():
                target = self[1](x)
            return self[0](x) - target

    teacher = copy.deepcopy(linear).requires_grad_(False)
    with ottava.autocast(False, True, RECIPES["delayed"][0]):
        teacher(x)
    eager = Distilled([linear, teacher])
    module = graphed(copy.deepcopy(eager), "delayed", x)
    for size in (1, 0.3, 0.7):
        assert_equal(step(module, size * x, "delayed"), step(eager, size * x, "delayed"))
    assert replays
    with torch.no_grad(), ottava.autocast(**settings("delayed")):
        assert_equal(module[1](0.3 * x), teacher(0.3 * x))


def test_an_interleaved_pipeline_has_a_graph_for_each_microbatch(device, replays):
    layers, order = [ottava.Linear(16, 16, device=device) for _ in range(3)], [1, 2, 1, -2, 2, -1, -2, -1]
    batches = torch.randn(2, 4, 16, device=device, requires_grad=True)
    samples, sizes = [(batches[0],)] * 6, [2, 1]
    graphs = ottava.make_graphed_callables(tuple(layers), samples, _order=order, _num_layers_per_chunk=sizes)

    def gradients(chunks):
        hidden, results, grads, found = [], [], [], []
        for entry in order:
            if entry == 1:
                hidden.append(chunks[0][len(hidden)](batches[len(hidden)]))
            elif entry == 2:
                results.append((x := hidden[len(results)].detach().requires_grad_(), chunks[1][len(results)](x)))
            elif entry == -2:
                x, y = results[len(grads)]
                grads.append(torch.autograd.grad(y.square().sum(), x)[0].clone())
            else:
                found.append(torch.autograd.grad(hidden[len(found)], layers[0].weight, grads[len(found)]))
        return found

    found = gradients([[lambda x, i=i: graphs[i + 1](graphs[i](x)) for i in (0, 2)], graphs[4:]])
    assert len(replays) == 12
    torch.testing.assert_close(found, gradients([[torch.nn.Sequential(*layers[:2])] * 2, layers[2:] * 2]))
    late = graphs[5](batches[0])
    graphs[0](batches[0])
    with pytest.raises(RuntimeError, match="has been overwritten"):
        late.sum().backward()
    keywords = ({"is_first_microbatch": True}, {})
    twice = ottava.make_graphed_callables(layers[0], samples[:2], sample_kwargs=keywords, _order=[1, 1, -1, -1])
    torch.testing.assert_close(twice[1](batches[1]), layers[0](batches[1]))
    with pytest.raises(ValueError, match="ahead of its forward"):
        ottava.make_graphed_callables(tuple(layers), samples[:3], _order=[-1, 1])
