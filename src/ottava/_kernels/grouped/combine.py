"""The kernels that bring rows back to their tokens. Each sums in a fixed order, with no atomics."""

import triton
import triton.language as tl

from ottava._runtime.launch import Kernel

_SCAN = tl.constexpr(128)


@triton.jit
def _load_row(matrix: tl.tensor, row: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Returns these columns of a row in FP32. Outside the matrix they are zeros."""
    inside = (row >= 0) & (row < height) & (columns < width)
    return tl.load(matrix + row.to(tl.int64) * width + columns, inside, other=0.0).to(tl.float32)


@triton.jit
def _used(places: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Returns how many of a token's places there are, up to the last that names a row. A mask leaves most unused."""
    used = 0
    for start in range(0, choices, _SCAN):
        index = start + tl.arange(0, _SCAN)
        is_named = tl.load(places + index, index < choices, other=-1) >= 0
        used = tl.maximum(used, tl.max(tl.where(is_named, index + 1, 0), 0))
    return used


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
    others: tl.tensor,
    partners: tl.tensor,
    result: tl.tensor,
    other_height: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes the dot product of a row with the row of `others` that is its partner."""
    row = tl.program_id(0)
    partner, total = tl.load(partners + row), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        other = _load_row(others, partner, other_height, columns, width)
        total += _load_row(rows, row, row + 1, columns, width) * other
    tl.store(result + row, tl.sum(total, 0))
