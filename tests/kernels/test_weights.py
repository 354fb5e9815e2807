"""The kernels that read a weight which is stored in FP8, or in several parts, against their twins."""

import pytest
import torch

from harness.compare import CASTS, assert_identical, distance, make_cast
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops import twins
from ottava._records import Dropout, Matrix, Want

fused = pytest.importorskip("ottava._ops.fused")
BF16 = torch.bfloat16


def stored(height, width, device, kind="in hand"):
    weight = torch.randn(height, width, device=device) * torch.logspace(-1, 0, height, device=device)[:, None]
    return twins.cast(weight * width**-0.5, BF16, Want(make_cast(kind, device))).rows


@pytest.mark.usefixtures("language")
@pytest.mark.parametrize("kind", ["in hand", "squares"])
def test_widen_and_transpose_are_exact(kernel_device, kind):
    weight = stored(144, 272, kernel_device, kind)
    assert torch.equal(fused.widen(weight, BF16), twins.widen(weight, BF16))
    assert torch.equal(twins.widen(fused.transpose(weight), torch.float32), twins.widen(weight, torch.float32).t())


@pytest.mark.usefixtures("language")
@pytest.mark.parametrize("height", [128, 48])
@pytest.mark.parametrize("kind", ["plain", *CASTS])
def test_several_parts_are_cast_as_one(kernel_device, kind, height):
    parts = [size * torch.randn(rows, 80, device=kernel_device) for size, rows in ((1, 256), (3, height), (2, 32))]
    ours, twin = (
        ops.cast_stacked(parts, BF16, Want(make_cast(kind, kernel_device), columns=True)) for ops in (fused, twins)
    )
    assert_identical(ours, twin)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "width", "depth"),
    [(1, 48, 16), (16, 64, 1024), (5, 144, 272), (11, 144, 272), (9, 208, 272), (37, 80, 1104), (65, 32, 64)],
)
@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.usefixtures("two_processors")
def test_few_rows(kernel_device, fp8, dtype, tokens, width, depth):
    a, b = Matrix(torch.randn(tokens, depth, device=kernel_device).to(dtype)), stored(width, depth, kernel_device)
    b = b if fp8 else Matrix(twins.widen(b, dtype))
    bias, residual = (torch.randn(shape, device=kernel_device).to(dtype) for shape in ((width,), (tokens, width)))
    steps = bias, Dropout(torch.tensor(7, device=kernel_device), 0.25), residual
    for given in ((), steps):
        exact = twins.gemm(Matrix(a.data.float()), Matrix(twins.widen(b, torch.float32)), torch.float32, "fast", *given)
        assert distance(fused.gemm(a, b, dtype, "fast", *given), exact) < torch.finfo(dtype).eps


@pytest.mark.parametrize(("tokens", "height"), [(3, 96), (3, 416), (11, 96), (11, 416), (37, 96), (70, 96)])
@pytest.mark.parametrize("name", ["gelu", "swiglu"])
@pytest.mark.usefixtures("two_processors")
def test_an_activation_after_an_fp8_weight(kernel_device, name, tokens, height):
    f = ACTIVATIONS[name]
    a, b = Matrix(torch.randn(tokens, 528, device=kernel_device).to(BF16)), stored(height, 528, kernel_device)
    bias = torch.randn(height, device=kernel_device).to(BF16)
    (ours, stash), (twin, expected) = (
        ops.gemm_activate(a, b, BF16, "fast", bias, f, Want(), "plain") for ops in (fused, twins)
    )
    assert distance(stash.data, expected.data) < 2**-8
    assert distance(ours.rows.data, twin.rows.data) < 2**-7


def test_nan_in_a_stored_weight_stays_visible(kernel_device):
    b = stored(32, 64, kernel_device)
    b.data.view(torch.uint8)[5, 9] = 0x7F
    y = fused.gemm(Matrix(torch.ones(2, 64, dtype=BF16, device=kernel_device)), b, BF16, "fast")
    assert y.isnan().nonzero().tolist() == [[0, 5], [1, 5]]
