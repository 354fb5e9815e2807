"""`GroupedLinear`, the permutations and the router, against results recorded from Transformer Engine on a GPU."""

import functools

import pytest
import safetensors.torch
import torch

import ottava
from harness import te_experts
from harness.modules import gap, scaling_state
from harness.te_experts import SPLITS, Library, grouped_linear


@functools.cache
def recorded(case):
    tensors = safetensors.torch.load_file(te_experts.FILE)
    return {key.partition("/")[2]: x for key, x in tensors.items() if key.partition("/")[0] == case}


def by_group(results):
    """Splits the rows by their group, because each has its own magnitude."""
    for name, x in results.items():
        yield from x.detach().cpu().split([rows // 4 for rows in SPLITS] if name in ("y", "x.grad") else len(x))


@pytest.mark.parametrize("name", te_experts.ROUTING)
def test_routing_agrees(kernel_device, name):
    found = te_experts.ROUTING[name](Library(ottava, ottava.recipe, kernel_device))
    torch.testing.assert_close(found, recorded(name), check_device=False)


@pytest.mark.parametrize("recipe", [None, *te_experts.RECIPES])
def test_grouped_linear_rounds_the_same_values(kernel_device, recipe):
    found, _ = grouped_linear(Library(ottava, ottava.recipe, kernel_device), recipe)
    theirs = {name: recorded(recipe or "plain")[name] for name in found}
    assert theirs.keys() == recorded(recipe or "plain").keys()
    for ours, expected in zip(by_group(found), by_group(theirs), strict=True):
        # FP8's own error is 4 to 8%. Both round the same values, but a scale that is one bit off flips ties.
        assert gap(ours, expected) <= (0.015 if recipe else 0.004) * expected.double().norm()


def test_each_experts_delayed_scales_agree(kernel_device):
    library = Library(ottava, ottava.recipe, kernel_device)
    trained, loaded = grouped_linear(library, "delayed")[1], te_experts.new_grouped_linear(library)
    loaded.load_state_dict(trained.state_dict() | recorded("trained"))
    torch.testing.assert_close(scaling_state(trained), scaling_state(loaded), rtol=1e-5, atol=0)
