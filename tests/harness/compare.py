"""Comparisons of results."""

import torch

from ottava._ops.twins.quantize import dequantize
from ottava._records import Cast

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CASTS = ("given", "in hand", "strips", "squares")


def make_cast(kind, device, dtype=E4M3, scale=23.7):
    """A new cast of this kind, with an amax slot of its own if it has one scale. "plain" gives None."""
    limit, amax = torch.finfo(dtype).max, torch.zeros((), device=device)
    return {
        "plain": None,
        "given": Cast(dtype, limit, scale=torch.tensor(scale, device=device), amax=amax),
        "in hand": Cast(dtype, limit, amax=amax),
        "strips": Cast(dtype, limit, power_of_two=True, block=1),
        "squares": Cast(dtype, limit, block=2),
    }[kind]


def distance(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(torch.inf).item()


def scales_in_use(matrix):
    return matrix.scales[:, : len(matrix.data)] if matrix.block == 1 else matrix.scales


def assert_identical(actual, expected):
    """Two `Forms` hold the same bits. A NaN matches any NaN, and a zero either zero."""
    for ours, twin in zip(actual[:2], expected[:2], strict=True):
        assert (ours is None) == (twin is None)
        if ours is not None:
            assert ours.data.dtype == twin.data.dtype
            torch.testing.assert_close(ours.data.float(), twin.data.float(), rtol=0, atol=0, equal_nan=True)
            if twin.scales is not None:
                assert torch.equal(scales_in_use(ours), scales_in_use(twin))


def assert_as_accurate(actual, expected, exact):
    """`actual` is as near to the FP32 matrix `exact` as the twin's `expected` is, in every form."""
    padded = torch.nn.functional.pad(exact.t(), (0, -len(exact) % 16))
    for ours, twin, target in zip(actual[:2], expected[:2], (exact, padded), strict=True):
        assert (ours is None) == (twin is None)
        if ours is not None:
            assert ours.data.dtype == twin.data.dtype
            target = target[:, : twin.data.shape[1]]
            assert distance(dequantize(ours), target) <= 1.1 * distance(dequantize(twin), target) + 2e-6
            assert distance(dequantize(twin), target) < 0.1
    assert (actual.sums is None) == (expected.sums is None)
    if expected.sums is not None:
        tolerance = 1e-5 if expected.rows.data.dtype == torch.float32 else 2**-8
        assert distance(actual.sums.sum(0), expected.sums.sum(0)) < tolerance
