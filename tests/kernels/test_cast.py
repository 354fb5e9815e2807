"""The cast kernel against its reference, bit for bit."""

import pytest
import torch

from harness.compare import CASTS, E4M3, E5M2, assert_identical, distance, make_cast
from ottava._core.formats import Cast, QuantFormat
from ottava._core.operands import OutputSpec
from ottava._core.specs import Dropout
from ottava._ops import reference
from ottava._ops.reference.quantize import dequantize

cuda = pytest.importorskip("ottava._ops.cuda")


def both(x, kind, dtype=E4M3, dropout=None, **options):
    casts = [make_cast(kind, x.device, dtype, **options) for _ in range(2)]
    ours, expected = (
        ops.cast(x, x.dtype, OutputSpec(cast, columnwise=True, sums=True), dropout)
        for ops, cast in zip((cuda, reference), casts, strict=True)
    )
    assert_identical(ours, expected)
    if casts[0] is not None and casts[0].amax is not None:
        assert casts[0].amax == casts[1].amax
    return ours, expected, casts[0]


@pytest.mark.parametrize("kind", CASTS)
@pytest.mark.parametrize(("source", "target"), [(torch.bfloat16, E4M3), (torch.float32, E5M2), (torch.float16, E4M3)])
@pytest.mark.parametrize("shape", [(1, 16), (131, 208)])
def test_cast(kernel_device, language, kind, source, target, shape):
    x = (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(kernel_device, source)
    ours, expected, _ = both(x, kind, target)
    assert distance(ours.sums.sum(0), expected.sums.sum(0)) < 1e-6


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_bfloat16_value(kernel_device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=kernel_device).view(torch.bfloat16).view(256, 256)
    both(x, "given", dtype, scale=1.0)


@pytest.mark.parametrize("kind", CASTS)
def test_infinity_and_nan_stay_visible_and_leave_the_scale_alone(kernel_device, kind):
    x = torch.randn(20, 32, device=kernel_device)
    x[3, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    ours, _, cast = both(x, kind)
    restored = dequantize(ours.rowwise)
    assert torch.equal(restored.isnan(), ~x.isfinite())
    assert distance(restored[4:], x[4:]) < 0.04
    assert cast.amax is None or cast.amax == x[x.isfinite()].abs().max()


def test_finite_overflow_saturates(kernel_device):
    x = torch.tensor([[1e38, -1e38] * 8], device=kernel_device)
    assert both(x, "given")[0].rowwise.data.float().tolist() == [[448.0, -448.0] * 8]


@pytest.mark.parametrize("kind", CASTS)
@pytest.mark.parametrize("value", [0.0, 1e-37])
def test_zero_and_tiny_tensors_have_finite_scales(kernel_device, kind, value):
    x = torch.full((16, 16), value, device=kernel_device)
    assert dequantize(both(x, kind)[0].rowwise).isfinite().all()


def test_epsilon_bounds_the_scale(kernel_device):
    x, want = torch.full((16, 16), 0.25, device=kernel_device), OutputSpec(Cast(QuantFormat(E4M3), 448.0, epsilon=2.0))
    assert cuda.cast(x, x.dtype, want).rowwise.scales[1] == reference.cast(x, x.dtype, want).rowwise.scales[1] == 224


@pytest.mark.parametrize("rate", [0.25, 0.5, 1.0])
def test_dropout_mask(kernel_device, rate):
    x = torch.ones(200, 144, device=kernel_device)
    dropout = Dropout(torch.tensor(0x7A3F_9C51_F00D_BEEF, device=kernel_device), rate)
    ours, expected = (ops.cast(x, x.dtype, OutputSpec(), dropout).rowwise.data for ops in (cuda, reference))
    torch.testing.assert_close(ours, expected, rtol=2e-7, atol=0)
    assert (ours == 0).float().mean().item() == pytest.approx(rate, abs=0.01)


def test_sum_partials(kernel_device):
    shapes = {(1, 16): torch.float32, (300, 70): torch.bfloat16, (5, 129): torch.float16}
    jobs = [(torch.randint(-9, 9, shape, device=kernel_device).float(), dtype) for shape, dtype in shapes.items()]
    for ours, expected in zip(cuda.sum_partials(jobs), reference.sum_partials(jobs), strict=True):
        assert ours.dtype == expected.dtype
        assert torch.equal(ours, expected)
