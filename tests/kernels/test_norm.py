"""The norm kernels against their references."""

import pytest
import torch

from harness.compare import assert_as_accurate, distance, make_cast
from ottava import FallbackWarning
from ottava._core.operands import OutputSpec
from ottava._core.specs import Norm
from ottava._ops import reference

cuda = pytest.importorskip("ottava._ops.cuda")


def problem(device, tokens, width, centered, dtype=torch.bfloat16):
    x, weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((tokens, width), width, width))
    return x + 2, Norm(weight, bias if centered else None, 1e-5, centered, zero_centered_gamma=centered)


@pytest.mark.parametrize("kind", ["plain", "given", "current", "1x128"])
@pytest.mark.parametrize(("tokens", "width", "centered"), [(133, 208, True), (9, 4112, False)])
def test_normalize_and_again(kernel_device, language, kind, tokens, width, centered):
    x, norm = problem(kernel_device, tokens, width, centered)
    exact = reference.normalize(x.float(), norm, OutputSpec())[0].rowwise.data
    casts = make_cast(kind, x.device), make_cast(kind, x.device)
    (ours, stats), (twin, twin_stats) = (
        cuda.normalize(x, norm, OutputSpec(casts[0])),
        reference.normalize(x, norm, OutputSpec(casts[1])),
    )
    assert_as_accurate(ours, twin, exact)
    assert distance(stats[: 1 + centered, :tokens], twin_stats[: 1 + centered, :tokens]) < 1e-6
    if kind in ("given", "current"):
        assert distance(casts[0].amax, casts[1].amax) < 1e-5
    want = OutputSpec(casts[0], columnwise=True)
    assert_as_accurate(cuda.renormalize(x, norm, stats, want), reference.renormalize(x, norm, stats, want), exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "width", "centered"), [(301, 203, True), (9, 4112, False), (3, 16400, True)])
def test_backward(kernel_device, dtype, tokens, width, centered):
    x, norm = problem(kernel_device, tokens, width, centered, dtype)
    grad, bypass = torch.randn_like(x), torch.randn_like(x) if centered else None
    stats = cuda.normalize(x, norm, OutputSpec())[1]
    exact = reference.normalize_backward(grad.float(), x.float(), norm, stats, bypass)
    dx, *sums = cuda.normalize_backward(grad, x, norm, stats, bypass)
    assert distance(dx, exact[0]) < 1.1 * distance(exact[0].to(dtype), exact[0]) + 1e-6
    for ours, twin in zip(sums, exact[1:], strict=True):
        assert ours is twin is None or distance(ours.sum(0), twin.sum(0)) < 1e-6


def test_a_row_too_wide_for_registers_falls_back_visibly(kernel_device):
    x, norm = problem(kernel_device, 2, 32784, centered=False)
    with pytest.warns(FallbackWarning, match="plain PyTorch"):
        ours = cuda.normalize(x, norm, OutputSpec())[0]
    assert_as_accurate(
        ours,
        reference.normalize(x, norm, OutputSpec())[0],
        reference.normalize(x.float(), norm, OutputSpec())[0].rowwise.data,
    )


@pytest.mark.usefixtures("language")
@pytest.mark.parametrize("kind", ["plain", "given", "1x128"])
def test_sums_ride_on_a_renormalization_that_has_fewer_tiles(kernel_device, kind):
    x = torch.randn(20, 80, device=kernel_device)
    norm = Norm(torch.randn(80, device=kernel_device), None, 1e-5, True, False)
    stats, want = (
        reference.normalize(x, norm, OutputSpec())[1],
        OutputSpec(make_cast(kind, kernel_device), rowwise=False, columnwise=True),
    )
    shapes = (1, 80), (150, 300), (64, 7)
    jobs = [(torch.randint(-9, 9, shape, device=kernel_device).float(), torch.float32) for shape in shapes]
    forms, totals = cuda.renormalize_and_sum(x, norm, stats, want, jobs)
    assert torch.equal(forms.columnwise.data.float(), cuda.renormalize(x, norm, stats, want).columnwise.data.float())
    torch.testing.assert_close(totals, reference.sum_partials(jobs), rtol=0, atol=0)
