"""The grouped GEMMs against their references, in Gluon and in plain Triton."""

import pytest
import torch

from harness.compare import E4M3, E5M2, distance
from ottava._core.formats import BLOCK_1D, BLOCK_2D, Cast, QuantFormat
from ottava._core.groups import Runs
from ottava._core.operands import MainGrad, OutputSpec
from ottava._ops import reference_grouped

grouped = pytest.importorskip("ottava._ops.cuda.grouped")
BF16 = torch.bfloat16
COUNTS = (3, 0, 290, 0, 128)  # With two programs, each takes tiles of several groups, and the rings wrap.
FORMATS = {
    "tensor": (QuantFormat(E4M3, power_of_two=True),) * 2,
    "row": (QuantFormat(E4M3, power_of_two=True, per_row=True), QuantFormat(E4M3, power_of_two=True)),
    "block": (QuantFormat(E4M3, BLOCK_1D, power_of_two=True), QuantFormat(E4M3, BLOCK_2D, power_of_two=True)),
}


@pytest.fixture
def launched(ragged, language, two_sms, monkeypatch):
    return ragged.note_launches(monkeypatch)


def groups_of(counts, device):
    return reference_grouped.lay_out(Runs.of_counts(torch.tensor(counts, device=device), sum(counts) + 135))


def integers(rows, columns, device):
    """Small integers, in runs of rows and of columns that get different scales. Tensor cores sum them exactly."""
    factors = [2.0 ** (torch.arange(size, device=device) // 100 % 3) for size in (rows, columns)]
    return (torch.randint(-2, 3, (rows, columns), device=device) * factors[0][:, None] * factors[1]).to(BF16)


def tokens(groups, width, format):
    x = integers(len(groups.places), width, groups.places.device)
    return grouped.gather(x, groups, BF16, OutputSpec(Cast.to(format), columnwise=True))


def assert_ran(launched, plain_kernel):
    from ottava._runtime import hardware, launch

    in_gluon = launch.GLUON and hardware.chip(0).capability == 90
    assert launched[-1] == ("grouped_sm90_kernel" if in_gluon else plain_kernel)


@pytest.mark.parametrize(
    ("kind", "accumulate", "width", "along_depth", "dtype"),
    [
        ("tensor", "fast", 400, False, BF16),
        ("tensor", "promoted", 144, True, BF16),
        ("row", "fast", 80, False, torch.float16),
        ("row", "promoted", 240, False, BF16),
        ("block", "promoted", 240, False, BF16),
        ("block", "promoted", 48, True, BF16),
    ],
)
def test_each_group_has_its_own_weight_scales_and_bias(
    kernel_device, launched, kind, accumulate, width, along_depth, dtype
):
    groups, depth, (of_tokens, of_weights) = groups_of(COUNTS, kernel_device), 272, FORMATS[kind]
    shape = (depth, width) if along_depth else (width, depth)
    parts = [integers(*shape, kernel_device) / 2**group for group in range(len(COUNTS))]
    parts[1][:] = parts[3][:] = torch.nan
    weight = grouped.cast_groups(parts, len(parts), BF16, OutputSpec(Cast.to(of_weights), columnwise=True))
    bias = None if along_depth else integers(len(parts), width, kernel_device).flatten().to(dtype)
    operands = tokens(groups, depth, of_tokens).rowwise, weight.columnwise if along_depth else weight.rowwise
    arguments = *operands, groups, width, along_depth, dtype, accumulate, bias
    found, used = grouped.gemm(*arguments), int(groups.starts[-1])
    assert_ran(launched, "grouped_gemm_kernel")
    assert distance(found[:used], reference_grouped.gemm(*arguments)[:used]) < 1e-3
    by_token = grouped.gemm(*arguments, by_token=True)
    assert torch.equal(by_token, reference_grouped.take(found, groups.places.flatten()))


@pytest.mark.parametrize("counts", [COUNTS, (0, 0)], ids=["ragged", "empty"])
@pytest.mark.parametrize(
    ("kind", "height", "width"), [("tensor", 144, 240), ("tensor", 48, 272), ("block", 144, 144), ("block", 48, 272)]
)
def test_wgrad_sums_each_group_alone(kernel_device, launched, counts, kind, height, width):
    groups, format = groups_of(counts, kernel_device), FORMATS[kind][0]
    operands = tokens(groups, height, format._replace(dtype=E5M2)).columnwise, tokens(groups, width, format).columnwise
    found, wanted = (ops.wgrad(*operands, groups, BF16).split(height) for ops in (grouped, reference_grouped))
    assert_ran(launched, "grouped_wgrad_kernel")
    for count, ours, exact in zip(counts, found, wanted, strict=True):
        assert distance(ours, exact) < 1e-3 if count else not ours.any()
    totals = torch.full((len(counts), height + 16, width), torch.nan, device=kernel_device)
    for overwrite in (True, False):
        grouped.wgrad_into(*operands, groups, MainGrad(totals[:, :height].unbind()[::-1], overwrite))
    assert_ran(launched, "grouped_wgrad_kernel")
    exact = reference_grouped.wgrad(*operands, groups, torch.float32).view(-1, height, width)
    assert torch.equal(totals[:, :height].flip(0), 2 * exact) and totals[:, height:].isnan().all()
    assert torch.equal(grouped.wgrad(*operands, groups, torch.float32), exact.flatten(0, 1))


def test_plain_triton_multiplies_if_only_the_gluon_kernel_has_failed_its_trial(kernel_device, launched, monkeypatch):
    monkeypatch.setattr("ottava._runtime.hardware.problem_on_demand", lambda family, _: "failed" * ("Gluon" in family))
    groups = groups_of((3,), kernel_device)
    x = tokens(groups, 16, FORMATS["tensor"][0]).columnwise
    assert torch.equal(grouped.wgrad(x, x, groups, BF16), reference_grouped.wgrad(x, x, groups, BF16))
    assert launched[-1] == "grouped_wgrad_kernel"


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1024, 65536])
def test_wgrad_errs_by_under_four_thousandths(device, language, rows):
    groups, spec = groups_of((rows, 100), device), OutputSpec(Cast.to(QuantFormat(E4M3)), columnwise=True)
    a, b = (
        grouped.gather(torch.randn(rows + 235, 256, device=device) + 3, groups, BF16, spec).columnwise for _ in "ab"
    )
    assert distance(grouped.wgrad(a, b, groups, BF16), reference_grouped.wgrad(a, b, groups, torch.float32)) < 0.004
