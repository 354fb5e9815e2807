"""The norm kernels against their twins."""

import pytest
import torch

from harness.compare import assert_as_accurate, distance, make_cast
from ottava import FallbackWarning
from ottava._ops import twins
from ottava._records import Norm, Want

fused = pytest.importorskip("ottava._ops.fused")


def problem(device, tokens, width, centered, dtype=torch.bfloat16):
    x, weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((tokens, width), width, width))
    return x + 2, Norm(weight, bias if centered else None, 1e-5, centered, zero_centered_gamma=centered)


@pytest.mark.parametrize("kind", ["plain", "given", "in hand", "strips"])
@pytest.mark.parametrize(("tokens", "width", "centered"), [(133, 208, True), (9, 4112, False)])
def test_normalize_and_again(kernel_device, language, kind, tokens, width, centered):
    x, norm = problem(kernel_device, tokens, width, centered)
    exact = twins.normalize(x.float(), norm, Want())[0].rows.data
    casts = make_cast(kind, x.device), make_cast(kind, x.device)
    (ours, stats), (twin, twin_stats) = (
        fused.normalize(x, norm, Want(casts[0])),
        twins.normalize(x, norm, Want(casts[1])),
    )
    assert_as_accurate(ours, twin, exact)
    assert distance(stats[: 1 + centered, :tokens], twin_stats[: 1 + centered, :tokens]) < 1e-6
    if kind in ("given", "in hand"):
        assert distance(casts[0].amax, casts[1].amax) < 1e-5
    want = Want(casts[0], columns=True)
    assert_as_accurate(fused.renormalize(x, norm, stats, want), twins.renormalize(x, norm, stats, want), exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "width", "centered"), [(301, 203, True), (9, 4112, False), (3, 16400, True)])
def test_backward(kernel_device, dtype, tokens, width, centered):
    x, norm = problem(kernel_device, tokens, width, centered, dtype)
    grad, bypass = torch.randn_like(x), torch.randn_like(x) if centered else None
    stats = fused.normalize(x, norm, Want())[1]
    exact = twins.normalize_backward(grad.float(), x.float(), norm, stats, bypass)
    dx, *sums = fused.normalize_backward(grad, x, norm, stats, bypass)
    assert distance(dx, exact[0]) < 1.1 * distance(exact[0].to(dtype), exact[0]) + 1e-6
    for ours, twin in zip(sums, exact[1:], strict=True):
        assert ours is twin is None or distance(ours.sum(0), twin.sum(0)) < 1e-6


def test_a_row_too_wide_for_registers_falls_back_visibly(kernel_device):
    x, norm = problem(kernel_device, 2, 32784, centered=False)
    with pytest.warns(FallbackWarning, match="plain PyTorch"):
        ours = fused.normalize(x, norm, Want())[0]
    assert_as_accurate(ours, twins.normalize(x, norm, Want())[0], twins.normalize(x.float(), norm, Want())[0].rows.data)


@pytest.mark.usefixtures("language")
@pytest.mark.parametrize("kind", ["plain", "given", "strips"])
def test_sums_ride_on_a_renormalization_that_has_fewer_tiles(kernel_device, kind):
    x = torch.randn(20, 80, device=kernel_device)
    norm = Norm(torch.randn(80, device=kernel_device), None, 1e-5, True, False)
    stats, want = twins.normalize(x, norm, Want())[1], Want(make_cast(kind, kernel_device), rows=False, columns=True)
    shapes = (1, 80), (150, 300), (64, 7)
    jobs = [(torch.randint(-9, 9, shape, device=kernel_device).float(), torch.float32) for shape in shapes]
    forms, totals = fused.renormalize_and_sum(x, norm, stats, want, jobs)
    assert torch.equal(forms.columns.data.float(), fused.renormalize(x, norm, stats, want).columns.data.float())
    torch.testing.assert_close(totals, twins.sum_partials(jobs), rtol=0, atol=0)
