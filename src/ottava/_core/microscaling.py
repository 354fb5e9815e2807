"""The microscaled formats, MXFP8 and NVFP4, in the layout that Blackwell's GEMMs read.

    data      Bytes `[rows, K]`, with K padded by zeros to a multiple of 32. E2M1 has two elements in a byte, the even
              one in the low half.
    scales    One byte for every `scale_span` elements of a row, flat and swizzled. A larger block repeats its scale.

MXFP8's scales are powers of two, in E8M0. NVFP4's are E4M3, and its `tensor_scales` bring them into that range.
"""

import torch

from ottava._core.formats import E2M1, E4M3, E8M0, QuantFormat
from ottava._core.sizes import ceil_div

MXFP8 = QuantFormat(E4M3, (1, 32), scale_dtype=E8M0)
NVFP4 = QuantFormat(E2M1, (1, 16), scale_dtype=E4M3)
UNPACKED = QuantFormat(torch.bfloat16)  # NVFP4's elements times their block scales, which BF16 holds exactly.
NVFP4_LIMIT = NVFP4.max * torch.finfo(E4M3).max  # The value that a tensor's amax is scaled to.

K_ALIGNMENT = 32
SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4  # Scales lie in tiles of this size, each of which is 32 lines of 4 x 4.
HADAMARD_SIZE, HADAMARD_SIGNS = 16, 0xD7E8  # Bit `i` says that token `i` of each run is negated ahead of the transform.


def padded_depth(depth: int) -> int:
    return ceil_div(depth, K_ALIGNMENT) * K_ALIGNMENT


def scale_tiles(format: QuantFormat, rows: int, depth: int) -> tuple[int, int]:
    """Returns how many tiles of scales a matrix has, down and across."""
    return ceil_div(rows, SWIZZLE_ROWS), ceil_div(padded_depth(depth) // format.scale_span, SWIZZLE_COLUMNS)
