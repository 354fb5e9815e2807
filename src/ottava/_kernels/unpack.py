"""Widens a microscaled operand to BF16, for the chips whose tensor cores cannot read it."""

import triton.language as tl

from ottava._kernels.common.microscaling import Minifloat, decode, power_of_two, scale_offsets, word_offsets
from ottava._kernels.common.tile import program_tile, store_tile
from ottava._runtime.launch import Kernel


@Kernel
def unpack_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    element: Minifloat,
    result: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiplies each element by its block's scale."""
    coords = program_tile(height, depth, ROWS, COLUMNS, None)
    BITS: tl.constexpr = 1 + element.exponent_bits + element.mantissa_bits
    places, is_inside = word_offsets(coords, 32 // BITS)
    offsets, mask = scale_offsets(coords, element.span)
    words = tl.load(data.to(tl.pointer_type(tl.int32)) + places, is_inside, other=0)
    codes = words[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)[None, None, :] & (2**BITS - 1)
    scale_codes = tl.load(scales + offsets, mask, other=0).to(tl.int32)
    if BITS == 4:
        factors = tl.where(scale_codes == 0x7F, float("nan"), decode(scale_codes, 4, 3))
    else:
        factors = tl.where(scale_codes == 0xFF, float("nan"), power_of_two(scale_codes))
    values = decode(codes, element.exponent_bits, element.mantissa_bits)
    spans = tl.reshape(values, (ROWS, COLUMNS // element.span, element.span)) * factors[:, :, None]
    store_tile(result, coords, tl.reshape(spans, (ROWS, COLUMNS)))
