"""The kernels that read a weight which is stored in FP8, or in several parts, against their references."""

import pytest
import torch

from harness.compare import CASTS, assert_identical, distance, make_cast
from ottava._core.operands import Operand, OutputSpec
from ottava._core.specs import Dropout
from ottava._nn.mlp import ACTIVATIONS
from ottava._ops import reference

cuda = pytest.importorskip("ottava._ops.cuda")
BF16 = torch.bfloat16


def stored(height, width, device, kind="current"):
    weight = torch.randn(height, width, device=device) * torch.logspace(-1, 0, height, device=device)[:, None]
    return reference.cast(weight * width**-0.5, BF16, OutputSpec(make_cast(kind, device))).rowwise


@pytest.mark.usefixtures("language")
@pytest.mark.parametrize("kind", ["current", "128x128"])
def test_widen_and_transpose_are_exact(kernel_device, kind):
    weight = stored(144, 272, kernel_device, kind)
    assert torch.equal(cuda.widen(weight, BF16), reference.widen(weight, BF16))
    assert torch.equal(
        reference.widen(cuda.transpose(weight), torch.float32), reference.widen(weight, torch.float32).t()
    )


@pytest.mark.usefixtures("language")
@pytest.mark.parametrize("height", [128, 48])
@pytest.mark.parametrize("kind", ["plain", *CASTS])
def test_several_parts_are_cast_as_one(kernel_device, kind, height):
    parts = [size * torch.randn(rows, 80, device=kernel_device) for size, rows in ((1, 256), (3, height), (2, 32))]
    ours, twin = (
        ops.cast_stacked(parts, BF16, OutputSpec(make_cast(kind, kernel_device), columnwise=True))
        for ops in (cuda, reference)
    )
    assert_identical(ours, twin)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "width", "depth"),
    [(1, 48, 16), (16, 64, 1024), (5, 144, 272), (11, 144, 272), (9, 208, 272), (37, 80, 1104), (65, 32, 64)],
)
@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.usefixtures("two_sms")
def test_few_rows(kernel_device, fp8, dtype, tokens, width, depth):
    a, b = Operand(torch.randn(tokens, depth, device=kernel_device).to(dtype)), stored(width, depth, kernel_device)
    b = b if fp8 else Operand(reference.widen(b, dtype))
    bias, residual = (torch.randn(shape, device=kernel_device).to(dtype) for shape in ((width,), (tokens, width)))
    steps = bias, Dropout(torch.tensor(7, device=kernel_device), 0.25), residual
    for given in ((), steps):
        exact = reference.gemm(
            Operand(a.data.float()), Operand(reference.widen(b, torch.float32)), torch.float32, "fast", *given
        )
        assert distance(cuda.gemm(a, b, dtype, "fast", *given), exact) < torch.finfo(dtype).eps


@pytest.mark.parametrize(("tokens", "height"), [(3, 96), (3, 416), (11, 96), (11, 416), (37, 96), (70, 96)])
@pytest.mark.parametrize("name", ["gelu", "swiglu"])
@pytest.mark.usefixtures("two_sms")
def test_an_activation_after_an_fp8_weight(kernel_device, name, tokens, height):
    f = ACTIVATIONS[name]
    a, b = Operand(torch.randn(tokens, 528, device=kernel_device).to(BF16)), stored(height, 528, kernel_device)
    bias = torch.randn(height, device=kernel_device).to(BF16)
    (ours, preact), (twin, expected) = (
        ops.gemm_activate(a, b, BF16, "fast", bias, f, OutputSpec(), "plain") for ops in (cuda, reference)
    )
    assert distance(preact.data, expected.data) < 2**-8
    assert distance(ours.rowwise.data, twin.rowwise.data) < 2**-7


def test_nan_in_a_stored_weight_stays_visible(kernel_device):
    b = stored(32, 64, kernel_device)
    b.data.view(torch.uint8)[5, 9] = 0x7F
    y = cuda.gemm(Operand(torch.ones(2, 64, dtype=BF16, device=kernel_device)), b, BF16, "fast")
    assert y.isnan().nonzero().tolist() == [[0, 5], [1, 5]]
