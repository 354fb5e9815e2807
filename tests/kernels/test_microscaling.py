"""The casts to MXFP8 and NVFP4, and the GEMMs that read them."""

import pytest
import safetensors.torch
import torch

from harness.compare import distance
from harness.torchao_casts import FILE
from ottava import _ops
from ottava._core.formats import BLOCK_1D, BLOCK_2D, E4M3, E5M2, Cast, QuantFormat
from ottava._core.microscaling import MXFP8, NVFP4
from ottava._core.operands import OutputSpec
from ottava._ops import reference
from ottava._ops.reference import microscaling
from ottava._ops.reference.quantize import dequantize, original_values

pytest.importorskip("triton")
BF16, TRANSFORMED = torch.bfloat16, NVFP4._replace(hadamard=True)


def cast(ops, x, format, **options):
    return ops.cast(x, x.dtype, OutputSpec(Cast.to(format)._replace(**options), columnwise=True))


@pytest.mark.parametrize("format", [MXFP8, MXFP8._replace(dtype=E5M2), NVFP4], ids=["e4m3", "e5m2", "e2m1"])
def test_the_casts_and_the_layout_are_torchaos(request, format):
    """torchao does not scale a block that has MXFP8's least scale, and raises NVFP4's scales to a normal number."""
    theirs, name = safetensors.torch.load_file(FILE), request.node.callspec.id
    ours, scales = (
        cast(reference, theirs["narrow" if format is NVFP4 else "wide"], format).rowwise,
        theirs[f"{name} scales"],
    )
    is_nan, is_least = (scales & 0x7F == 0x7F, scales <= 8) if format is NVFP4 else (scales == 255, scales == 0)
    assert is_nan.sum() == 1 and 0 < is_least.float().mean() < 0.05
    expected = theirs[f"{name} swizzled"].flatten()
    if format is NVFP4:
        assert torch.equal(ours.scales.clamp(min=8), expected.clamp(min=8, max=0x7F))
    else:
        assert torch.equal(ours.scales, expected)
    is_same = (ours.data == theirs[name]).unflatten(1, (scales.shape[1], -1)).all(2)
    assert (is_same | is_nan | is_least).all()
    assert dequantize(ours).isnan().sum() == format.block[1]


@pytest.mark.parametrize(
    "format",
    [MXFP8, MXFP8._replace(dtype=E5M2, block=(32, 32)), NVFP4._replace(block=(16, 16)), TRANSFORMED],
    ids=["MXFP8", "E5M2 in 32x32", "NVFP4 in 16x16", "transformed and stochastic"],
)
@pytest.mark.parametrize("matrix", ["wide", "narrow"])
def test_the_kernels_give_the_references_bytes(kernel_device, format, matrix):
    x, ops = (
        safetensors.torch.load_file(FILE)[matrix][:, :144].contiguous(),
        _ops.select(torch.ones(1).to(kernel_device)),
    )
    from ottava._ops.cuda.microscaling import unpack

    def operands(ops, device):
        return cast(ops, x.to(device), format, stochastic=format.hadamard, seed=torch.tensor(2**40 + 7, device=device))[
            :2
        ]

    for found, expected in zip(operands(ops, kernel_device), operands(reference, "cpu"), strict=True):
        pairs = [(y.data, y.scales, y.tensor_scales) for y in (found, expected)]
        torch.testing.assert_close(*pairs, rtol=0, atol=0, check_device=False)
        values = unpack(found).data.cpu(), microscaling.unpack(expected).data
        torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)


def test_a_scale_is_rounded_up_and_the_least_one_serves_subnormals():
    x = torch.tensor([448.0, 450.0, 2.0**-130, 0.0])[:, None].expand(4, 32)
    operand = cast(reference, x, MXFP8).rowwise
    assert operand.scales[:64:16].tolist() == [127, 128, 0, 0]
    assert dequantize(operand)[:, 0].tolist() == [448, 448, 2.0**-130, 0]


@pytest.mark.parametrize("block", [BLOCK_1D, BLOCK_2D])
def test_block_scaling_in_mxfp8_has_hoppers_values(block):
    x = (torch.randn(144, 272) * torch.logspace(-8, 8, 144)[:, None]).bfloat16()
    ours, hoppers = (
        cast(reference, x, format) for format in (MXFP8._replace(block=block), QuantFormat(E4M3, block, True))
    )
    for found, expected in zip(map(dequantize, ours[:2]), map(dequantize, hoppers[:2]), strict=True):
        assert torch.equal(found[:, : expected.shape[1]], expected)


def test_a_weight_in_16x16_blocks_has_the_same_values_both_ways():
    rowwise, columnwise = map(dequantize, cast(reference, torch.randn(64, 96), NVFP4._replace(block=(16, 16)))[:2])
    assert torch.equal(rowwise, columnwise.t())


def test_the_transform_is_transformer_engines_and_cancels_in_a_product():
    signs = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"])
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    assert torch.equal(microscaling.hadamard(torch.eye(16)), signs[:, None] * matrix / 4)
    x = torch.randn(45, 32)
    columnwise = cast(reference, x, TRANSFORMED).columnwise
    assert distance(reference.gemm(columnwise, columnwise, x.dtype, "fast"), x.t() @ x) < 0.12
    assert distance(original_values(columnwise)[:, :45], x.t()) < 0.12


def test_stochastic_rounding_has_no_bias_and_follows_the_seed():
    row = torch.tensor([6, 0.05, 0.3, 0.7, 1.1, 1.9, 2.2, 3.7, 4.4, 5.9, -0.1, -2.6, 0, 1.5, 3, 5]).repeat(2)
    x = row.expand(20000, -1)
    first, second = (dequantize(cast(reference, x, NVFP4, stochastic=True).rowwise) for _ in range(2))
    steps = torch.tensor([0.5, 1, 2])[(row.abs() >= 2).long() + (row.abs() >= 4)]
    # Eight bits of noise allow a bias of 1/256 of a step, and four standard errors are 0.014 of one.
    assert ((first.mean(0) - row).abs() < 0.018 * steps).all() and ((first - row).abs() < steps).all()
    torch.manual_seed(0)
    assert torch.equal(dequantize(cast(reference, x, NVFP4, stochastic=True).rowwise), first)
    assert not torch.equal(first, second)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="only newer releases check these arguments without a GPU")
@pytest.mark.parametrize("format", [MXFP8, TRANSFORMED], ids=["MXFP8", "NVFP4"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_blackwells_call_passes_pytorchs_checks(format, dtype):
    """The checks that all devices share come first. Only then does the CPU refuse the layout."""
    from ottava._ops.cuda import blackwell

    x, weight = (cast(reference, torch.randn(rows, 144), format) for rows in (133, 48))
    for a, b in ((x.rowwise, weight.rowwise), (x.columnwise, x.columnwise)):
        with pytest.raises(ValueError, match="CPU does not support swizzle"):
            blackwell.product(a, b, dtype)
        with pytest.raises(ValueError, match="scale_a"):
            blackwell.product(a._replace(scales=a.scales[512:]), b, dtype)
