"""Splitting and merging heads, with the rotary embedding, against the reference."""

import pytest
import torch

from harness.compare import E5M2, assert_as_accurate, assert_identical, distance, make_cast
from ottava._core.operands import OutputSpec
from ottava._core.specs import Heads, Rotary
from ottava._ops import reference

cuda = pytest.importorskip("ottava._ops.cuda")

LAYOUTS = [
    Heads(4, 2, 16, interleaved=True, batch_first=True),
    Heads(2, 2, 80, interleaved=True, batch_first=False),
    Heads(2, 1, 128, interleaved=False, batch_first=True),
]


def rotary_for(kind, heads, device):
    """Random angles, of many turns, so that no symmetry of the usual ones hides a mistake."""
    channels = heads.dim // 2 if kind == "partial" else heads.dim
    angles = torch.rand(2, 70, channels, device=device) * 1e5
    return None if kind is None else Rotary(*angles, interleaved=kind == "pairs")


def packed_for(heads, device, dtype):
    return torch.randn(*((2, 70) if heads.batch_first else (70, 2)), heads.width, device=device).to(dtype)


@pytest.mark.parametrize("heads", LAYOUTS)
@pytest.mark.parametrize("rotation", [None, "halves", "pairs", "partial"])
def test_split_and_its_adjoint(kernel_device, heads, rotation):
    packed, rotary = packed_for(heads, kernel_device, torch.float32), rotary_for(rotation, heads, kernel_device)
    expected = reference.split_heads(packed.requires_grad_(), heads, rotary)
    for ours, expected_part in zip(cuda.split_heads(packed.detach(), heads, rotary), expected, strict=True):
        assert distance(ours, expected_part) < 2e-6
    grads = [torch.randn(part.shape, device=kernel_device) for part in expected]
    (adjoint,) = torch.autograd.grad(expected, packed, grads)
    for ops in (cuda, reference):
        assert distance(ops.merge_heads(*grads, heads, rotary, OutputSpec()).rowwise.data, adjoint.flatten(0, 1)) < 2e-6


@pytest.mark.parametrize("heads", LAYOUTS)
@pytest.mark.parametrize("kind", ["given", "current", "1x128"])
@pytest.mark.parametrize("rotation", [None, "halves"])
def test_merge_into_fp8(kernel_device, language, heads, kind, rotation):
    grads = reference.split_heads(packed_for(heads, kernel_device, torch.bfloat16), heads, None)
    rotary = rotary_for(rotation, heads, kernel_device)
    ours, expected_part = (
        ops.merge_heads(
            *grads, heads, rotary, OutputSpec(make_cast(kind, kernel_device, E5M2), columnwise=True, sums=True)
        )
        for ops in (cuda, reference)
    )
    assert_as_accurate(
        ours,
        expected_part,
        reference.merge_heads(*(x.float() for x in grads), heads, rotary, OutputSpec()).rowwise.data,
    )
    if rotary is None:
        assert_identical(ours, expected_part)
