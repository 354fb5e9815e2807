"""Comparisons of results."""

import torch

from ottava._core.formats import BLOCK_1D, BLOCK_2D, Cast, QuantFormat
from ottava._ops.reference.quantize import dequantize

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CASTS = ("given", "current", "rows", "1x128", "128x128")


def make_cast(kind, device, dtype=E4M3, scale=23.7):
    """A new cast of this kind, with an amax slot of its own if it has one scale. "plain" gives None."""
    limit, amax = torch.finfo(dtype).max, torch.zeros((), device=device)
    return {
        "plain": None,
        "given": Cast(QuantFormat(dtype), limit, scale=torch.tensor(scale, device=device), amax=amax),
        "current": Cast(QuantFormat(dtype), limit, amax=amax),
        "rows": Cast(QuantFormat(dtype, per_row=True), limit),
        "1x128": Cast(QuantFormat(dtype, BLOCK_1D, power_of_two=True), limit),
        "128x128": Cast(QuantFormat(dtype, BLOCK_2D), limit),
    }[kind]


def distance(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(torch.inf).item()


def scales_in_use(matrix):
    return matrix.scales[:, : len(matrix.data)] if matrix.block == BLOCK_1D else matrix.scales


def assert_identical(actual, expected):
    """Two `Outputs` hold the same bits. A NaN matches any NaN, and a zero either zero."""
    for ours, reference in zip(actual[:2], expected[:2], strict=True):
        assert (ours is None) == (reference is None)
        if ours is not None:
            assert ours.data.dtype == reference.data.dtype
            torch.testing.assert_close(ours.data.float(), reference.data.float(), rtol=0, atol=0, equal_nan=True)
            if reference.scales is not None:
                assert torch.equal(scales_in_use(ours), scales_in_use(reference))


def assert_as_accurate(actual, expected, exact):
    """`actual` is as near to the FP32 matrix `exact` as the reference's `expected` is, in every form."""
    padded = torch.nn.functional.pad(exact.t(), (0, -len(exact) % 16))
    for ours, reference, target in zip(actual[:2], expected[:2], (exact, padded), strict=True):
        assert (ours is None) == (reference is None)
        if ours is not None:
            assert ours.data.dtype == reference.data.dtype
            target = target[:, : reference.data.shape[1]]
            assert distance(dequantize(ours), target) <= 1.1 * distance(dequantize(reference), target) + 2e-6
            assert distance(dequantize(reference), target) < 0.1
    assert (actual.sums is None) == (expected.sums is None)
    if expected.sums is not None:
        tolerance = 1e-5 if expected.rowwise.data.dtype == torch.float32 else 2**-8
        assert distance(actual.sums.sum(0), expected.sums.sum(0)) < tolerance
