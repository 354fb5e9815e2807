"""QK norm and the rotary embedding from tables, against a formula in FP64 and its autograd."""

import pytest
import torch

from harness.compare import E5M2, assert_as_accurate, distance, make_cast
from ottava._core.operands import OutputSpec
from ottava._core.specs import Heads, QKNorm, QKSteps, RotaryTables
from ottava._ops import reference

cuda = pytest.importorskip("ottava._ops.cuda")


def formula(packed, heads, steps):
    parts = packed.unflatten(2, (-1, heads.dim)).split([heads.heads, heads.groups, heads.groups], 2)
    query, key, value = (x.transpose(1, 2) for x in parts)
    if norm := steps.norm:
        query, key = (
            x / (x.square().mean(3, keepdim=True) + norm.eps).sqrt() * (weight + norm.zero_centered_gamma)
            for x, weight in ((query, norm.query), (key, norm.key))
        )

    def rotated(x):
        cos, sin = (table[:, None] for table in steps.rotary)
        first, second, rest = x.tensor_split([cos.shape[3] // 2, cos.shape[3]], 3)
        return torch.cat((torch.cat((first, second), 3) * cos + torch.cat((-second, first), 3) * sin, rest), 3)

    return (rotated(query), rotated(key), value) if steps.rotary else (query, key, value)


def case(device, dtype, heads, norm, tables):
    """The tables are random, so that no symmetry of the usual ones hides a mistake."""
    weights = torch.randn(2, heads.dim, device=device).to(dtype)
    rotary = tables and RotaryTables(
        *torch.randn(2, tables[0], 37, int(heads.dim * tables[1]), device=device).to(dtype)
    )
    steps = QKSteps(norm and QKNorm(*weights, 0.01, norm == "zero-centered"), rotary)
    grads = [torch.randn(2, 37, count, heads.dim, device=device).to(dtype).transpose(1, 2) for count in heads[:2]]
    grads.append(torch.randn(2, heads.groups, 37, heads.dim, device=device).to(dtype))
    return torch.randn(2, 37, heads.width, device=device).to(dtype), steps, grads


@pytest.mark.parametrize(
    ("heads", "norm", "tables"),
    [
        (Heads(4, 2, 16, False, True), None, (1, 1)),
        (Heads(2, 1, 128, False, True), "plain", (2, 1)),
        (Heads(3, 3, 96, False, True), "zero-centered", (2, 0.75)),
        (Heads(4, 1, 24, False, True), "plain", None),
        (Heads(2, 2, 32, False, True), None, None),
    ],
)
@pytest.mark.parametrize("ops", [cuda, reference], ids=["kernels", "reference"])
def test_both_passes_follow_the_formula(kernel_device, ops, heads, norm, tables):
    packed, steps, grads = case(kernel_device, torch.float32, heads, norm, tables)
    leaves = [x.double().requires_grad_() for x in (packed, *(steps.norm or ())[:2])]
    expected = formula(leaves[0], heads, steps._replace(norm=norm and QKNorm(*leaves[1:], *steps.norm[2:])))
    assert max(map(distance, ops.prepare_qk(packed, heads, steps), expected)) < 2e-6
    outputs, *sums = ops.prepare_qk_backward(grads, packed if norm else None, heads, steps, OutputSpec())
    found = [outputs.rowwise.data.view(packed.shape), *(x.sum(0) for x in sums if norm)]
    exact = torch.autograd.grad(expected, leaves, [x.double() for x in grads])
    assert max(distance(*pair) for pair in zip(found, exact, strict=True)) < 2e-6


@pytest.mark.parametrize("kind", ["given", "current", "1x128"])
def test_the_gradient_is_cast_both_ways(kernel_device, kind):
    heads = Heads(2, 1, 64, False, True)
    packed, steps, grads = case(kernel_device, torch.bfloat16, heads, "plain", (1, 1))

    def outputs(ops, cast):
        spec = OutputSpec(cast and cast._replace(amax=None), columnwise=True)
        return ops.prepare_qk_backward(grads, packed, heads, steps, spec)[0]

    ours, expected = (outputs(ops, make_cast(kind, kernel_device, E5M2)) for ops in (cuda, reference))
    assert_as_accurate(ours, expected, outputs(reference, None).rowwise.data.float())
