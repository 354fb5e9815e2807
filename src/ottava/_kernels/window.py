"""Reading and writing a tile of a matrix, through a pointer or a TMA descriptor alike."""

from typing import NamedTuple

import triton
import triton.language as tl


class Window(NamedTuple):
    """Where a tile starts in a row-major matrix, and where the part of the matrix that it may touch ends."""

    row: tl.tensor
    column: tl.tensor
    row_end: tl.tensor
    column_end: tl.tensor
    stride: tl.tensor  # The matrix's width.
    pitch: tl.tensor  # The width of its transpose: its height, rounded up to 16.


@triton.jit
def window_at(row: tl.tensor, column: tl.tensor, tokens: tl.tensor, column_end: tl.tensor, stride: tl.tensor) -> Window:
    return Window(row, column, tokens, column_end, stride, tl.cdiv(tokens, 16) * 16)


@triton.jit
def transposed(at: Window) -> Window:
    """The same tile in the transpose. It reaches into the padding, so that zeros are written there."""
    return Window(at.column, at.row, at.column_end, at.pitch, at.pitch, at.stride)


@triton.jit
def halves(at: Window) -> tuple[Window, Window]:
    """The tile's place in each half of a matrix that is twice as wide."""
    width = at.stride
    first = Window(at.row, at.column, at.row_end, width, 2 * width, at.pitch)
    return first, Window(at.row, at.column + width, at.row_end, 2 * width, 2 * width, at.pitch)


@triton.jit
def _pointers(base: tl.tensor, at: Window, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = at.row + tl.arange(0, ROWS)[:, None]
    columns = at.column + tl.arange(0, COLUMNS)[None, :]
    return base + rows.to(tl.int64) * at.stride + columns, (rows < at.row_end) & (columns < at.column_end)


@triton.jit
def _corner(at: Window) -> tuple[tl.tensor, tl.tensor]:
    # TMA clips only at the matrix's edge, so a tile that lies past the window's end is sent there.
    return tl.where(at.row < at.row_end, at.row, at.pitch), tl.where(at.column < at.column_end, at.column, at.stride)


@triton.jit
def get(source: tl.tensor, at: Window, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The tile in FP32, with zeros outside the window."""
    if isinstance(source, tl.tensor_descriptor):
        row, column = _corner(at)
        tile = source.load([row, column])
    else:
        pointers, inside = _pointers(source, at, ROWS, COLUMNS)
        tile = tl.load(pointers, inside, other=0.0)
    return tile.to(tl.float32)


@triton.jit
def put(target: tl.tensor, at: Window, tile: tl.tensor) -> None:
    """Round the tile to the target's type and store it. FP8 saturates."""
    if isinstance(target, tl.tensor_descriptor):
        row, column = _corner(at)
        target.store([row, column], tile.to(target.dtype))
    else:
        pointers, inside = _pointers(target, at, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile.to(target.dtype.element_ty), inside)


@triton.jit
def get_vector(source: tl.tensor, at: Window, COLUMNS: tl.constexpr) -> tl.tensor:
    """The tile's part of a vector that has a value for each column, as FP32 `[1, COLUMNS]`."""
    columns = at.column + tl.arange(0, COLUMNS)
    return tl.load(source + columns, columns < at.column_end, other=0.0).to(tl.float32)[None, :]


@triton.jit
def zero_past_end(tile: tl.tensor, at: Window) -> tl.tensor:
    return tl.where((at.row + tl.arange(0, tile.shape[0]) < at.row_end)[:, None], tile, 0.0)
