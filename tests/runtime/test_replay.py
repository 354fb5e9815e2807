"""A replay gives the results of a direct run, bit for bit."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ottava
from harness.modules import never_replay
from ottava._nn import fused_layer
from ottava._runtime.replay import PassResult
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

recording = pytest.importorskip("ottava._runtime.replay.recording")
memory_plan = pytest.importorskip("ottava._runtime.replay.memory")
pytestmark = pytest.mark.filterwarnings("error::ottava.FallbackWarning")

GPT = {"attention_dropout": 0.0}
LLAMA = GPT | {"num_gqa_groups": 1, "activation": "swiglu", "normalization": "RMSNorm", "bias": False}


@pytest.fixture
def plays(monkeypatch):
    calls, play = [], recording.Recording.play
    monkeypatch.setattr(recording, "_recordings", {})
    monkeypatch.setattr(recording.Recording, "play", lambda *arguments: (calls.append(1), play(*arguments))[1])
    return calls


def replayed(run, key, inputs):
    return recording.replay(lambda: PassResult(run()), key, inputs, (), bundle=False).outputs


def train(layer, recipe, memory, device, rotate, steps):
    torch.manual_seed(1)
    seen = []
    for _ in range(steps):
        x = torch.randn(2, 12, 32, device=device).transpose(0, 1).requires_grad_()
        angles = torch.rand(12, 1, 1, 16, device=device) if rotate else None
        with torch.autocast(device.type, torch.bfloat16), ottava.autocast(bool(recipe), recipe=recipe, memory=memory):
            y = layer(x, rotary_pos_emb=angles)
        seen += [y, *torch.autograd.grad(y.add_(1), [x, *layer.parameters()], torch.randn_like(y))]
    return seen, layer.state_dict()


@pytest.mark.parametrize(
    ("style", "recipe", "memory", "blocks"),
    [
        (GPT, None, "default", 4),
        (GPT, DelayedScaling(amax_history_len=2), "default", 1),
        (LLAMA, Float8CurrentScaling(), "lean", 1),
        (LLAMA, Float8BlockScaling(), "default", 4),
    ],
)
def test_training_from_recordings(kernel_device, monkeypatch, plays, style, recipe, memory, blocks):
    """A forward is played from the third step, or the fourth if the first finds scales. Its backward, two later."""
    if blocks == 4:
        monkeypatch.setattr(fused_layer, "prepare", lambda *_: None)
    layer = ottava.TransformerLayer(32, 32, 2, fuse_qkv_params=style is LLAMA, device=kernel_device, **style)
    run = recipe, memory, kernel_device, style is LLAMA, 5 + isinstance(recipe, DelayedScaling)
    replayed_run = train(copy.deepcopy(layer), *run)
    assert len(plays) == blocks * (3 + 1)
    never_replay(monkeypatch)
    torch.testing.assert_close(replayed_run, train(layer, *run), rtol=0, atol=0)
    assert len(plays) == blocks * (3 + 1)


def test_later_microbatches_are_played_with_the_weights_that_were_kept(kernel_device, monkeypatch, plays):
    def run(module):
        found = []
        for number, x in enumerate(batches):
            with ottava.autocast(recipe=Float8CurrentScaling()):
                found.append(y := module(x, is_first_microbatch=number % 4 == 0))
            found += torch.autograd.grad(y.square().sum(), list(module.parameters()))
            module.fc1_weight.data.mul_(2)
        return found

    module, batches = ottava.LayerNormMLP(32, 32, device=kernel_device), torch.randn(6, 8, 32).to(kernel_device)
    played = run(copy.deepcopy(module))
    assert len(plays) >= 2
    never_replay(monkeypatch)
    torch.testing.assert_close(played, run(module), rtol=0, atol=0)


def test_a_large_block_has_a_recording_for_its_forward_alone(kernel_device, monkeypatch, plays):
    monkeypatch.setattr("ottava._blocks.function._SMALL", 0)
    module = ottava.LayerNormMLP(32, 32, device=kernel_device)
    x = torch.randn(8, 32, device=kernel_device, requires_grad=True)
    found = [torch.autograd.grad(module(x).square().sum(), [x, *module.parameters()]) for _ in range(3)]
    assert len(plays) == 1
    torch.testing.assert_close(found[2], found[0], rtol=0, atol=0)


def test_a_weight_whose_data_is_replaced_before_backward(kernel_device, plays):
    module = ottava.Linear(32, 32, params_dtype=torch.bfloat16, device=kernel_device)
    x, weight, found = torch.randn(32, 32).to(module.weight).requires_grad_(), module.weight.data, []
    for _ in range(3):
        y = module(x)
        module.weight.data = 2 * weight.t()
        found += torch.autograd.grad(y.sum(), x)
        module.weight.data = weight
    assert plays
    assert torch.equal(found[2], found[0])


def test_a_weight_that_is_gathered_with_other_strides_before_a_replayed_backward(kernel_device, plays):
    module = ottava.Linear(32, 32, params_dtype=torch.bfloat16, device=kernel_device)
    module.weight.ds_shape = module.weight.shape  # As under ZeRO-3, so that the parameter itself is saved.
    x, weight, found = torch.randn(32, 32).to(module.weight).requires_grad_(), module.weight.data, []
    shifted = weight.new_empty(1 + weight.numel())[1:].view_as(weight).copy_(weight)
    for gathered in [weight] * 5 + [weight.t().contiguous().t(), shifted]:
        y = module(x)
        module.weight.data = gathered
        found += torch.autograd.grad(y, x, x.detach())
        module.weight.data = weight
    assert len(plays) == 5 + 2
    torch.testing.assert_close(found[1:], found[:-1])


def test_a_recording_in_use_outlives_shapes_that_come_once(kernel_device, monkeypatch, plays):
    monkeypatch.setattr(recording, "_MOST_RECORDINGS", 6)
    for length in range(2, 22):
        for x in (torch.ones(1, device=kernel_device), torch.ones(length, device=kernel_device)):
            replayed(lambda x=x: [x + 1], "add", [x])
    assert len(plays) == 18
    assert len(recording._recordings) <= 6


def test_a_recompute_from_a_recording_matches_an_original_that_had_none(kernel_device, plays):
    module = ottava.LayerNormMLP(32, 32, device=kernel_device)
    x = torch.randn(8, 32, device=kernel_device, requires_grad=True)
    losses = [checkpoint(module, x, use_reentrant=False).sum() for _ in range(2)]
    assert not plays
    found = [torch.autograd.grad(loss, x) for loss in losses]
    assert plays
    torch.testing.assert_close(found, [torch.autograd.grad(module(x).sum(), x)] * 2, rtol=0, atol=0)


def test_tensors_share_the_scratch_only_if_their_lives_do_not_meet():
    sizes = [1000, 100, 3000, 600, 10, 10]
    slots = [memory_plan.TensorRef((size,), (1,), torch.uint8, size) for size in sizes]
    uses = {0: range(2), 1: range(1, 4), 2: range(2, 5), 3: range(5, 6), 4: range(1), 5: range(5, 6)}
    moved, allocated = memory_plan.plan_memory(slots, range(6), uses, separate=[4], bundled=[5, None, 4], zeroed=[])
    assert allocated == [4, 6, 7]
    assert [slot.place(n) for n, slot in enumerate(moved[:6])] == [(7, 0), (7, 3072), (7, 0), (7, 0), (4, 0), (6, 0)]
    assert [slot.nbytes for slot in moved[6:]] == [512, 3584]


@pytest.fixture
def _dirty_memory(monkeypatch):
    def allocate(device, shape, strides, dtype):
        x = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        x.untyped_storage().fill_(99)
        return x

    monkeypatch.setattr("ottava._core.torch_internals.allocator", lambda device: partial(allocate, device))


@pytest.mark.usefixtures("_dirty_memory")
def test_zeros_are_cleared_between_the_elements_of_a_result_too(kernel_device, plays):
    def run():
        zeros = torch.zeros(3, device=x.device)
        return [zeros[::2], x + zeros]

    x = torch.ones(3, device=kernel_device)
    assert [replayed(run, "gaps", [x])[1].tolist() for _ in range(3)] == [[1, 1, 1]] * 3
    assert plays


@pytest.mark.usefixtures("_dirty_memory")
@pytest.mark.parametrize("bundle", [False, True])
def test_one_launch_clears_the_zeros_of_a_pass_but_for_those_that_need_their_own_memory(
    kernel_device, monkeypatch, plays, bundle
):
    def run():
        first = torch.zeros(4, device=x.device).add_(x)
        second = torch.zeros(4, device=x.device).add_(first, alpha=2)
        saved = torch.zeros(4, device=x.device).add_(second).add_(first)
        return PassResult([torch.zeros(2, 2, device=x.device).view(4).add_(saved, alpha=2)], [saved])

    x, fills, results = torch.arange(4.0, device=kernel_device), [], []
    monkeypatch.setattr(torch.Tensor, "zero_", lambda tensor: fills.append(tensor.fill_(0)))
    for _ in range(4):
        results.append(recording.replay(run, "zeros", [x], (), bundle))
    assert (len(plays), len(fills)) == (2, 2 * (2 if bundle else 3))
    for outputs, saved, _, views in results:
        torch.testing.assert_close([*outputs, *(saved if views is None else views.of(saved))], [6 * x, 3 * x])


def test_inputs_that_share_memory_get_a_recording_of_their_own(kernel_device, plays):
    def subtract(a, b):
        return replayed(lambda: [a - 2 * b], "subtract", [a, b])[0]

    x, y = torch.randn(2, 16, device=kernel_device)
    for a, b in [(x, x)] * 3 + [(x, y)] * 3 + [(y, x)]:
        assert torch.equal(subtract(a, b), a - 2 * b)
    assert len(plays) == 3


def test_a_function_that_reaches_past_its_inputs_is_never_played(kernel_device, plays):
    x, hidden = torch.randn(16, device=kernel_device), torch.randn(16, device=kernel_device)
    with pytest.warns(ottava.FallbackWarning, match="not in exactly one of its inputs"):
        results = [replayed(lambda: [x + hidden], "add", [x])[0] for _ in range(3)]
    assert torch.equal(results[-1], x + hidden)
    assert not plays


def test_copies_made_in_inference_mode_are_on_the_recording(kernel_device, plays):
    with torch.inference_mode():
        for x in torch.randn(4, 8, 16, device=kernel_device):
            (y,) = replayed(lambda x=x: [x.t().contiguous().to(torch.bfloat16) + 1], "copy", [x])
            assert torch.equal(y, x.t().bfloat16() + 1)
    assert len(plays) == 2


@pytest.mark.gpu
def test_a_backward_inside_torch_autocast_keeps_the_precision_of_its_forward():
    layer, x, grads = ottava.Linear(64, 64), torch.randn(32, 64, device="cuda"), []
    for inside in (False, True, False):
        loss = layer(x).square().sum()
        with torch.autocast("cuda", torch.bfloat16, enabled=inside):
            grads += torch.autograd.grad(loss, layer.weight)
    torch.testing.assert_close(grads[1:], grads[:1] * 2, rtol=0, atol=0)
