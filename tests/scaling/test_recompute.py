"""Under `torch.utils.checkpoint`, gradients and histories are those of the plain run, bit for bit."""

import contextlib
import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness.modules import BF16, assert_equal, build, noise_like, region, scaling_state
from ottava._scaling.region import OuterRegion

both_modes = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
both_places = pytest.mark.parametrize("inside", [False, True], ids=["region outside", "region inside"])


def call(function, x):
    return function(x)


def stack():
    """Two layers with dropout. The second is in eval mode."""
    options = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    return torch.nn.Sequential(build("TransformerLayer", 32, 32, **options), build("LayerNormMLP", 32, 32).eval())


def forward(model, x, wrap, mode, inside, **options):
    if inside:
        return wrap(region(mode, x.device)(lambda x: model(x, **options).sin()), x)
    with region(mode, x.device):
        return wrap(lambda x: model(x, **options).sin(), x)


def train(model, run, pending=1, together=False, steps=3, shape=(5, 2, 32)):
    """A copy's outputs, gradients and scaling state after each step. `run(model, x)` is one forward pass."""
    torch.manual_seed(1)
    model, like, record = copy.deepcopy(model), next(model.parameters()), []
    for _ in range(steps):
        model.zero_grad()
        inputs = [(4 * torch.rand(()) * torch.randn(shape)).to(like).requires_grad_() for _ in range(pending)]
        outputs = [run(model, x) for x in inputs]
        grads = [torch.rand(()).item() * noise_like(y) for y in outputs]
        for pair in [(outputs, grads)] if together else zip(outputs, grads, strict=True):
            torch.autograd.backward(*pair)
        record.append((outputs, [t.grad for t in (*inputs, *model.parameters())], scaling_state(model)))
    return record


def assert_checkpointing_changes_nothing(model, run, reentrant, **options):
    """`run(model, x, wrap)` checkpoints with `wrap(function, x)`."""
    wraps = partial(checkpoint, use_reentrant=reentrant), call
    assert_equal(*(train(model, partial(run, wrap=wrap), **options) for wrap in wraps))


@both_modes
@both_places
@pytest.mark.parametrize("mode", ["plain-lean", "delayed", "delayed-lean", "current", "block"])
def test_one_forward_at_a_time(mode, inside, reentrant):
    assert_checkpointing_changes_nothing(stack(), partial(forward, mode=mode, inside=inside), reentrant)


@both_modes
@both_places
def test_on_the_device(inside, reentrant, device):
    model, run = build("LayerNormMLP", 128, 256, device, BF16), partial(forward, mode="delayed", inside=inside)
    assert_checkpointing_changes_nothing(model, run, reentrant, shape=(48, 2, 128))


@pytest.mark.parametrize("together", [False, True], ids=["a backward each", "one backward"])
@pytest.mark.parametrize(("inside", "reentrant"), [(False, False), (False, True), (True, False)])
def test_three_forwards_pending(inside, reentrant, together):
    run = partial(forward, mode="delayed", inside=inside)
    assert_checkpointing_changes_nothing(stack(), run, reentrant, pending=3, together=together)


def test_pending_forwards_whose_region_is_inside_a_reentrant_checkpoint_share_their_scales():
    """Their amaxes are recorded by their recomputes, so the first step's results are those of one shared region."""
    model, wrap = stack(), partial(checkpoint, use_reentrant=True)
    options = {"pending": 3, "together": True, "steps": 1}
    [(*actual, state)] = train(model, partial(forward, wrap=wrap, mode="delayed", inside=True), **options)
    [(*expected, _)] = train(model, partial(forward, wrap=call, mode="current", inside=True), **options)
    assert_equal(actual, expected)
    assert (state["1", "scaling_fwd", "amax_history"][:, 0] > 0).tolist() == [False, True, True, True]
    assert (state["1", "scaling_bwd", "amax_history"][:, 0] > 0).tolist() == [False, False, False, True]


@both_modes
def test_a_module_in_several_segments(reentrant):
    def run(model, x, wrap):
        with region("delayed"):
            return wrap(model, wrap(model, x))

    assert_checkpointing_changes_nothing(stack(), run, reentrant)


@both_modes
def test_a_segment_with_a_part_in_high_precision(reentrant):
    def run(model, x, wrap):
        with region("delayed"):
            return wrap(lambda x: model[1](region("plain")(model[0])(x)), x)

    assert_checkpointing_changes_nothing(stack(), run, reentrant)


@both_modes
@both_places
def test_a_change_of_precision_between_steps(inside, reentrant):
    def run(model, x, wrap):
        model.steps = getattr(model, "steps", 0) + 1
        mode = ["delayed", "plain", "delayed", None, "delayed", "block", "delayed"][model.steps - 1]
        return wrap(model, x) if mode is None else forward(model, x, wrap, mode, inside)

    assert_checkpointing_changes_nothing(build("Linear", 32, 32), run, reentrant, steps=7)


@both_modes
@both_places
def test_validation_between_forward_and_backward(inside, reentrant):
    def run(model, x, wrap):
        y = forward(model, x, wrap, "delayed", inside)
        with torch.no_grad():
            forward(model, 100 * x.detach().requires_grad_(), wrap, "delayed", inside)
        return y

    with pytest.warns(UserWarning, match="requires_grad") if reentrant else contextlib.nullcontext():
        assert_checkpointing_changes_nothing(stack(), run, reentrant)


@both_modes
@both_places
def test_kept_weights(inside, reentrant):
    def run(model, x, wrap):
        model.steps = getattr(model, "steps", 0) + 1
        return forward(model, x, wrap, "delayed", inside, is_first_microbatch=model.steps % 2 == 1)

    assert_checkpointing_changes_nothing(build("LayerNormMLP", 32, 32), run, reentrant, steps=4)


@both_modes
def test_backward_inside_the_region(reentrant):
    def run(model, x, wrap):
        with region("delayed"):
            wrap(model, x).sum().backward()
        return x.sin()

    assert_checkpointing_changes_nothing(stack(), run, reentrant)


@both_modes
def test_gradients_turned_on_inside_a_region(reentrant):
    def run(model, x, wrap):
        with torch.no_grad(), region("delayed"), torch.enable_grad():
            return wrap(model, x)

    assert_checkpointing_changes_nothing(stack(), run, reentrant)


@both_modes
def test_each_step_in_a_new_thread(reentrant):
    def run(model, x, wrap):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(forward, model, x, wrap, "delayed", False).result()

    assert_checkpointing_changes_nothing(build("Linear", 32, 32), run, reentrant)


def nested(model, x, wrap, inner):
    with region("delayed"):
        return wrap(lambda x: model[1](inner(model[0], x)), x)


def test_nested_checkpoints():
    def run(model, x, wrap):
        return nested(model, x, wrap, wrap)

    assert_checkpointing_changes_nothing(stack(), run, reentrant=False)


@pytest.mark.parametrize(("outer", "inner"), [(True, True), (True, False), (False, True)])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nesting_with_a_reentrant_checkpoint_raises_and_training_can_go_on(outer, inner):
    model, x = stack(), torch.randn(5, 2, 32, requires_grad=True)
    y = nested(model, x, partial(checkpoint, use_reentrant=outer), partial(checkpoint, use_reentrant=inner))
    with pytest.raises(NotImplementedError, match="use_reentrant=False"):
        y.sum().backward()
    x.grad = None
    nested(model, x, partial(checkpoint, use_reentrant=outer), call).sum().backward()
    assert x.grad.any()


@both_modes
def test_two_precisions_for_one_module_in_a_region_raise(reentrant):
    module, x = build("Linear"), torch.randn(5, 64, requires_grad=True)
    with region("delayed"):
        y = checkpoint(module, x, use_reentrant=reentrant)
        with region("plain"):
            module(x)
    with pytest.raises(RuntimeError, match="different precisions"):
        y.sum().backward()


def test_the_record_of_calls_is_bounded_and_a_forgotten_one_raises():
    def spans():
        return sum(type(thing) is OuterRegion for thing in gc.get_objects())

    module, x = build("Linear", 16, 16), torch.randn(5, 16, requires_grad=True)
    gc.collect()
    before = spans()
    outputs = [forward(module, x, partial(checkpoint, use_reentrant=True), "delayed", False) for _ in range(140)]
    assert spans() - before == 128
    outputs[-128].sum().backward()
    with pytest.raises(RuntimeError, match="more than 128 regions"):
        outputs[0].sum().backward()


def in_a_thread(function, nodes_before):
    """Each thread numbers its autograd nodes from zero."""

    def run():
        for _ in range(nodes_before):
            torch.ones(1, requires_grad=True).sum()
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@pytest.mark.parametrize(("inside", "reentrant"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("mode", ["delayed", "current"])
def test_a_call_from_another_thread_does_not_hide_one_that_is_pending(mode, inside, reentrant):
    def run(wrap, model, x):
        y = in_a_thread(lambda: forward(model, x, wrap, mode, inside), nodes_before=100)
        in_a_thread(lambda: forward(model, x, call, "block" if mode == "current" else mode, False), nodes_before=0)
        return y

    model, wrap = build("LayerNormMLP", 32, 32), partial(checkpoint, use_reentrant=reentrant)
    assert_equal(*(train(model, partial(run, how)) for how in (wrap, call)))


def test_threads_whose_calls_cannot_be_told_apart_get_a_warning():
    model, x = build("Linear", 32, 32), torch.randn(4, 32, requires_grad=True)
    run = partial(forward, model, x, partial(checkpoint, use_reentrant=True), "delayed", False)
    first, _ = in_a_thread(run, 0), in_a_thread(run, 0)
    with pytest.warns(UserWarning, match="in several threads"):
        first.sum().backward()


@both_modes
def test_scales_go_stale_at_the_first_pass_in_another_precision(reentrant):
    def run(wrap, model, x):
        with region("delayed"):
            before = model(x)
        return before + forward(model, x, wrap, "plain", False) + forward(model, 10 * x, wrap, "delayed", False)

    model, wrap = build("Linear", 32, 32), partial(checkpoint, use_reentrant=reentrant)
    assert_equal(train(model, partial(run, wrap)), train(model, partial(run, call)))
