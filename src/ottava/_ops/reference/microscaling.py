"""Rounding to MXFP8 and NVFP4, and back. The arithmetic is Transformer Engine's, step by step in FP32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core import microscaling as layout
from ottava._core.formats import E2M1, E4M3, E8M0, Cast, QuantFormat
from ottava._core.groups import taken
from ottava._core.operands import Operand, Outputs, OutputSpec
from ottava._ops.reference.amax import group_amaxes, rounded, scale_for
from ottava._ops.reference.dropout import random_bits

_NAN_SCALES = {E8M0: 0xFF, E4M3: 0x7F}


def outputs_of(result: Tensor, spec: OutputSpec, cast: Cast, owners: Tensor | None = None, count: int = 1) -> Outputs:
    """Returns the two operands of an FP32 matrix. If it is grouped, `owners` has the group of each row."""
    format, seed, rows = cast.format, cast.drawn_seed(result.device), len(result)
    groups = result.new_zeros(rows, dtype=torch.long) if owners is None else owners

    def operand(x: Tensor, own: QuantFormat, transposed: bool) -> Operand:
        by_row = pairs = None
        if own.dtype == E2M1:
            padded = F.pad(groups, (0, len(x) - rows))
            scales = scale_for(group_amaxes(x, padded, count), cast._replace(limit=layout.NVFP4_LIMIT))
            by_row, pairs = taken(scales, padded.clamp(max=count - 1))[:, None], torch.stack((1 / scales, scales), 1)
        tensor_scale = by_row.t() if transposed and by_row is not None else by_row
        data, block_scales = _quantized(x.t() if transposed else x, own, tensor_scale, seed)
        return Operand(
            data, block_scales, own, tensor_scales=pairs if pairs is None or owners is not None else pairs[0]
        )

    rowwise = operand(result, format.rowwise, False) if spec.rowwise else None
    if not spec.columnwise:
        return Outputs(rowwise)
    columns = F.pad(result, (0, 0, 0, layout.padded_depth(rows) - rows))
    return Outputs(rowwise, operand(hadamard(columns.t()).t() if format.hadamard else columns, format, True))


def hadamard(x: Tensor) -> Tensor:
    """Returns the random Hadamard transform of each run of 16 in a row, from BF16 to BF16. It is orthogonal."""
    return _butterflies(x.bfloat16().float() * _signs(x)).bfloat16().float()


def inverse_hadamard(x: Tensor) -> Tensor:
    return _butterflies(x) * _signs(x)


def _signs(x: Tensor) -> Tensor:
    return 1 - 2 * (layout.HADAMARD_SIGNS >> torch.arange(x.shape[1], device=x.device) % layout.HADAMARD_SIZE & 1)


def _butterflies(x: Tensor) -> Tensor:
    runs = x.unflatten(1, (x.shape[1] // layout.HADAMARD_SIZE, layout.HADAMARD_SIZE))
    for _ in range(4):
        even, odd = runs[..., ::2], runs[..., 1::2]
        runs = torch.cat((even + odd, even - odd), -1)
    return runs.flatten(1) / 4


def _quantized(x: Tensor, format: QuantFormat, tensor_scale: Tensor | None, seed: Tensor | None) -> tuple[Tensor, ...]:
    """Returns the bytes and the swizzled scales of a matrix. `tensor_scale` broadcasts to it."""
    x, span = F.pad(x, (0, layout.padded_depth(x.shape[1]) - x.shape[1])), format.scale_span
    amaxes = _block_amaxes(x, format)
    if tensor_scale is None:
        is_nan, codes = amaxes.isnan(), _exponents(amaxes * (1 / format.max))
        factors = (254 - codes).to(torch.uint8).view(E8M0).float()
    else:
        tensor_scale = tensor_scale[:, ::span]
        scales = rounded(amaxes * (tensor_scale * (1 / format.max)), E4M3)
        is_nan, codes = ~amaxes.isfinite(), scales.view(torch.uint8)
        factors = (1 / (scales.float() * (1 / tensor_scale))).clamp(max=torch.finfo(torch.float32).max)
    scaled = (x * factors.repeat_interleave(span, 1)).masked_fill(is_nan.repeat_interleave(span, 1), 0.0)
    data = _packed_e2m1(scaled, seed) if format.dtype == E2M1 else rounded(scaled, format.dtype).view(torch.uint8)
    return data, _swizzled(codes.to(torch.uint8).masked_fill(is_nan, _NAN_SCALES[format.scale_dtype]))


def _block_amaxes(x: Tensor, format: QuantFormat) -> Tensor:
    """Returns the amax of the block that each stored scale belongs to. NaN stays NaN."""
    assert format.block is not None
    (height, width), (rows, depth), span = format.block, x.shape, format.scale_span
    padded = F.pad(x.abs(), (0, -depth % width, 0, -rows % height))
    amaxes = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width).amax((1, 3))
    return amaxes.repeat_interleave(height, 0).repeat_interleave(width // span, 1)[:rows, : depth // span]


def _exponents(x: Tensor) -> Tensor:
    """Returns the E8M0 code of the least power of two that is not below `x`, up to the largest finite one."""
    bits = x.contiguous().view(torch.int32)
    return ((bits + 0x7FFFFF) >> 23).clamp(0, 254).where(x > 2.0**-127, 0)


def _packed_e2m1(x: Tensor, seed: Tensor | None) -> Tensor:
    magnitudes = x.abs().clamp(max=layout.NVFP4.max)
    binades = (magnitudes >= 2).int() + (magnitudes >= 4)
    steps = magnitudes * 2 / (1 << binades)
    steps = steps.round() if seed is None else (steps + (random_bits(seed, *x.shape) >> 24) / 256).floor()
    codes = steps.int() + 2 * binades + 8 * x.signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).contiguous()


def _swizzled(scales: Tensor) -> Tensor:
    padded = F.pad(scales, (0, -scales.shape[1] % layout.SWIZZLE_COLUMNS, 0, -len(scales) % layout.SWIZZLE_ROWS))
    down, across = len(padded) // layout.SWIZZLE_ROWS, padded.shape[1] // layout.SWIZZLE_COLUMNS
    return padded.reshape(down, 4, 32, across, 4).transpose(1, 3).flatten()


def unpack(operand: Operand) -> Operand:
    """Returns a microscaled operand in BF16, which holds it exactly. That of NVFP4 keeps its tensor's scale apart."""
    data, scales, format, *_ = operand
    assert scales is not None and format is not None
    if format.dtype == E2M1:
        codes = torch.stack((data & 15, data >> 4), -1).flatten(1)
        elements = ((codes & 8) << 4 | (codes & 7) << 2).view(E4M3).float() * 2**6  # E4M3's bias is 6 more.
    else:
        elements = data.view(format.dtype).float()
    (rows, depth), (down, across) = elements.shape, layout.scale_tiles(format, *elements.shape)
    by_row = scales.view(down, across, 32, 4, 4).transpose(1, 3).reshape(down * layout.SWIZZLE_ROWS, across * 4)
    factors = by_row.view(format.scale_dtype).float().repeat_interleave(format.scale_span, 1)
    return unpacked(operand, (elements * factors[:rows, :depth]).bfloat16())


def unpacked(operand: Operand, values: Tensor) -> Operand:
    """Returns what `unpack` does, given the elements times their block scales."""
    return Operand(values) if operand.tensor_scales is None else Operand(values, operand.tensor_scales, layout.UNPACKED)
