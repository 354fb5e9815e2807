"""`get_cpu_offload_context`. On a CPU the memory is copied all the same."""

import weakref

import pytest
import torch
from torch import nn

import ottava
from harness.modules import assert_equal, build, region

pytestmark = pytest.mark.filterwarnings("ignore:FP8 on the CPU")


class Noting(nn.Module):
    """Saves one tensor that nothing else holds, and notes its storage."""

    def forward(self, x):
        hidden = x + 1
        self.storage = weakref.ref(hidden.untyped_storage())
        if getattr(self, "stays", False):
            ottava.mark_not_offload(hidden)
        return hidden.t()[1:].sin().sum() * x


@pytest.fixture(autouse=True)
def _move_small_tensors(monkeypatch):
    monkeypatch.setattr("ottava._nn.offload._SMALLEST", 64)


def through(layers, x, context, sync):
    for layer in layers:
        with context:
            x = layer(x)
        x = sync(x)
    return x


@pytest.mark.parametrize("mode", ["plain", "current", "block"])
def test_two_microbatches_have_the_same_gradients(device, mode):
    layers, batches = [build("TransformerLayer", device=device) for _ in range(3)], torch.randn(2, 12, 2, 64).to(device)
    parameters = [p for layer in layers for p in layer.parameters()]

    def gradients(enabled):
        offloading = ottava.get_cpu_offload_context(enabled, 2, 3)
        with region(mode, device):
            with torch.no_grad():
                through(layers, batches[0], offloading[0], lambda x: x)
            results = [through(layers, x, *offloading) for x in batches]
        return [torch.autograd.grad(y.square().sum(), parameters) for y in results]

    assert_equal(gradients(True), gradients(False))


def test_it_frees_the_first_layers_and_keeps_what_is_marked(device):
    layers, x = [Noting() for _ in range(5)], torch.rand(8, 8, device=device, requires_grad=True)
    layers[1].stays = True
    y = through(layers, x, *ottava.get_cpu_offload_context(True, 3, 5))
    assert [layer.storage() is None for layer in layers] == [True, False, True, False, False]
    assert_equal(*(torch.autograd.grad(each.sum(), x) for each in (y, nn.Sequential(*layers)(x))))


def test_the_steps_by_hand(device):
    layers, x = [Noting(), Noting()], torch.rand(8, 8, device=device, requires_grad=True)
    *offloading, steps = ottava.get_cpu_offload_context(True, model_layers=2, manual_synchronization=True)
    y = through(layers, x, *offloading)
    steps.start_offload_layer(1)
    assert layers[1].storage() is not None
    steps.release_activation_forward_gpu_memory(1)
    assert [layer.storage() is None for layer in layers] == [False, True]
    steps.start_reload_layer(1)
    assert_equal(*(torch.autograd.grad(each.sum(), x) for each in (y, nn.Sequential(*layers)(x))))


def test_bad_use():
    with pytest.raises(ValueError, match="num_layers must be from 0 to"):
        ottava.get_cpu_offload_context(True, 2, 2)
    y = through([torch.exp], torch.ones(8, 8, requires_grad=True), *ottava.get_cpu_offload_context(True, 1, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()
