"""The kernels that move rows between their tokens and a sorted matrix. Each sums in a fixed order, with no atomics."""

import triton
import triton.language as tl

from ottava._kernels.common.tile import inside, program_tile, store_tile
from ottava._runtime.launch import Kernel

_SCAN = tl.constexpr(128)


@triton.jit
def _load_row(matrix: tl.tensor, row: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Returns these columns of a row in FP32. Outside the matrix they are zeros."""
    is_inside = (row >= 0) & (row < height) & (columns < width)
    return tl.load(matrix + row.to(tl.int64) * width + columns, is_inside, other=0.0).to(tl.float32)


@triton.jit
def _used(places: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Returns the index after a token's last place that names a row. With a routing mask, most places name none."""
    used = 0
    for start in range(0, choices, _SCAN):
        index = start + tl.arange(0, _SCAN)
        is_named = tl.load(places + index, index < choices, other=-1) >= 0
        used = tl.maximum(used, tl.max(tl.where(is_named, index + 1, 0), 0))
    return used


@Kernel
def take_rows_kernel(
    x: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `x[sources // choices]`, with each row multiplied by its `weights[sources]` if there are weights."""
    coords = program_tile(height, width, ROWS, COLUMNS, None)
    own = tl.load(sources + coords.rows, coords.rows < height, other=-1)
    is_named = (own >= 0) & (own // choices < tokens)
    pointers = x + (own // choices).to(tl.int64)[:, None] * width + coords.columns[None, :]
    tile = tl.load(pointers, is_named[:, None] & inside(coords), other=0)
    if weights is not None:
        tile = tile * tl.load(weights + own, is_named, other=0.0)[:, None]
    store_tile(result, coords, tile)


@Kernel
def sum_rows_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    choices: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the rows that a token's `places` name, each times its weight if there are `weights`."""
    across = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in range(_used(places + token * choices, choices)):
        place = tl.load(places + token * choices + choice)
        row = _load_row(rows, place, height, columns, width)
        if weights is not None:
            row *= tl.load(weights + token * choices + choice, (place >= 0) & (place < height), other=0.0)
        total += row
    tl.store(result + token * width + columns, total.to(result.dtype.element_ty), columns < width)


@Kernel
def row_dots_kernel(
    rows: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    result: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the dot product of `rows[i]` and `x[sources[i] // choices]`, for one row `i`."""
    row, total = tl.program_id(0), tl.zeros((COLUMNS,), tl.float32)
    source = tl.load(sources + row)
    token = tl.where(source >= 0, source // choices, -1)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        total += _load_row(rows, row, row + 1, columns, width) * _load_row(x, token, tokens, columns, width)
    tl.store(result + row, tl.sum(total, 0))
