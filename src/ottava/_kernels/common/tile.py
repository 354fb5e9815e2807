"""Reading and writing a tile of a matrix, from Triton and from Gluon alike."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl


class TileCoords(NamedTuple):
    """Where a tile starts in a row-major matrix, and where the part of the matrix that it may touch ends."""

    row: tl.tensor
    column: tl.tensor
    row_end: tl.tensor
    column_end: tl.tensor
    stride: tl.tensor  # The matrix's width.
    pitch: tl.tensor  # The width of its transpose: its height, rounded up to 16.
    rows: tl.tensor  # The index of each row of the tile.
    columns: tl.tensor


@triton.constexpr_function
def patch_layout(rows: int, columns: int, warps: int) -> Any:
    """Returns a Gluon layout in which a thread holds 4 rows of 8 columns, and a warp 32 x 32.

    From 128 rows on, both are twice as tall. FP8 can then be written rowwise and columnwise straight from the
    registers, and every store fills whole 32-byte sectors.
    """
    patches = [[0, 32 << i] for i in range((columns // 32).bit_length() - 1)]
    down, own = [[1 << i, 0] for i in range(rows.bit_length() - 1)], 3 if rows >= 128 else 2
    patches, split = patches + down[own + 3 :], warps.bit_length() - 1
    registers, lanes = [[0, 1], [0, 2], [0, 4], *down[:own]], [[0, 8], [0, 16], *down[own : own + 3]]
    return gl.DistributedLinearLayout(registers + patches[split:], lanes, patches[:split], [], [rows, columns])


@triton.jit
def tile_at(
    row: tl.tensor,
    column: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr = None,
) -> TileCoords:
    """Returns the coordinates of the tile that starts at this row and column.

    In Gluon, give the number of `WARPS`, which then hold the tile in `patch_layout`. Triton chooses a layout itself.
    """
    if WARPS is None:
        rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    else:
        LAYOUT: tl.constexpr = patch_layout(ROWS, COLUMNS, WARPS)
        rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return TileCoords(row, column, tokens, width, width, tl.cdiv(tokens, 16) * 16, row + rows, column + columns)


@triton.jit
def program_tile(
    tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WARPS: tl.constexpr
) -> TileCoords:
    """Returns the coordinates of this program's tile, in a grid that has one program for each tile."""
    across = tl.cdiv(width, COLUMNS)
    return tile_at(
        tl.program_id(0) // across * ROWS,
        tl.program_id(0) % across * COLUMNS,
        tokens,
        width,
        ROWS,
        COLUMNS,
        WARPS,
    )


@triton.jit
def shifted(coords: TileCoords, shift: tl.tensor, width: tl.tensor) -> TileCoords:
    """Returns the same tile in a matrix of this `width`, of which its own is the columns from `shift` onward."""
    return TileCoords(
        coords.row,
        coords.column + shift,
        coords.row_end,
        shift + coords.column_end,
        width,
        coords.pitch,
        coords.rows,
        coords.columns + shift,
    )


@triton.jit
def half(coords: TileCoords, WHICH: tl.constexpr) -> TileCoords:
    """Returns the same tile in the first or the second half of a matrix that is twice as wide."""
    return shifted(coords, WHICH * coords.stride, 2 * coords.stride)


@triton.constexpr_function
def _transposed_layout(indices: Any) -> Any:
    """Returns the Gluon layout of a transposed tile in which each thread keeps its elements, or None in Triton."""
    if not hasattr(indices, "layout"):
        return None
    layout = indices.layout.parent
    registers, lanes, warps = (
        [b[::-1] for b in bases] for bases in (layout.reg_bases, layout.lane_bases, layout.warp_bases)
    )
    return gl.DistributedLinearLayout(sorted(registers), lanes, warps, [], layout.shape[::-1])


@triton.jit
def transposed(coords: TileCoords, tile: tl.tensor) -> tuple[TileCoords, tl.tensor]:
    """Returns the coordinates and the values of a tile's transpose.

    The coordinates reach into the padding of the transposed matrix, so that zeros are written there.
    """
    LAYOUT: tl.constexpr = _transposed_layout(coords.rows.type)
    rows, columns, tile = coords.columns, coords.rows, tl.trans(tile)
    if LAYOUT is not None:
        rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
        columns = gl.convert_layout(columns, gl.SliceLayout(0, LAYOUT), assert_trivial=True)
        tile = gl.convert_layout(tile, LAYOUT, assert_trivial=True)
    return TileCoords(
        coords.column, coords.row, coords.column_end, coords.pitch, coords.pitch, coords.stride, rows, columns
    ), tile


@triton.constexpr_function
def _layout(block: Any) -> Any:
    return getattr(block, "layout", None)


@triton.jit
def laid_out_like(tile: tl.tensor, model: tl.tensor) -> tl.tensor:
    """Returns `tile` with the Gluon layout of `model`, which must move no data."""
    if _layout(model.type) is not None:
        tile = gl.convert_layout(tile, _layout(model.type), assert_trivial=True)
    return tile


@triton.jit
def row_amaxes(coords: TileCoords, tile: tl.tensor) -> tuple[TileCoords, tl.tensor]:
    """Returns the coordinates of the rows as the threads hold their amaxes, and each row's amax.

    In Gluon a thread takes the amax of 8 neighbours, and then of one whole row, by way of shared memory. So what
    follows is done once for each row, and not by every thread that holds a part of it.
    """
    if _layout(tile.type) is None:
        return coords, tl.max(tl.abs(tile), 1)
    else:
        ROWS: tl.constexpr = tile.shape[0]
        PARTS: tl.constexpr = tile.shape[1] // 8
        LAYOUT: tl.constexpr = gl.BlockedLayout([1, PARTS], [32, 1], [gl.num_warps(), 1], [0, 1])
        parts = gl.convert_layout(tl.max(tl.abs(tl.reshape(tile, (ROWS, PARTS, 8))), 2), LAYOUT)
        rows = coords.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        coords = TileCoords(
            coords.row,
            coords.column,
            coords.row_end,
            coords.column_end,
            coords.stride,
            coords.pitch,
            rows,
            coords.columns,
        )
        return coords, tl.max(parts, 1)


@triton.jit
def by_row(coords: TileCoords, values: tl.tensor) -> tl.tensor:
    """Returns a value for each row as `[ROWS, 1]`, in the threads that hold that row."""
    if _layout(values.type) is not None:
        values = gl.convert_layout(values, _layout(coords.rows.type))
    return values[:, None]


@triton.jit
def inside(coords: TileCoords) -> tl.tensor:
    """Returns the mask of the elements that lie inside the matrix."""
    return (coords.rows < coords.row_end)[:, None] & (coords.columns < coords.column_end)[None, :]


@triton.jit
def zero_below(coords: TileCoords, tile: tl.tensor) -> tl.tensor:
    """Returns the tile with zeros in the rows past the end, which a bias has filled. `write_output` needs those."""
    return tl.where((coords.rows < coords.row_end)[:, None], tile, 0.0)


@triton.jit
def _pointers(base: tl.tensor, coords: TileCoords) -> tl.tensor:
    return base + coords.rows.to(tl.int64)[:, None] * coords.stride + coords.columns[None, :]


@triton.jit
def load_tile(source: tl.tensor, coords: TileCoords) -> tl.tensor:
    """Returns a tile in the type in which it is stored, with zeros outside the matrix."""
    return tl.load(_pointers(source, coords), inside(coords), other=0.0)


@triton.jit
def widened(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns a tile in a wider type.

    FP8 fits in the top half of a float, and taking that half without rounding saves a sixth of a small GEMM.
    """
    if tile.dtype.is_fp8() and DTYPE.is_bf16():
        bits = tile.to(tl.float16).to(tl.float32).to(tl.uint32, bitcast=True)
        tile = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return tile.to(DTYPE)


@triton.constexpr_function
def _four_to_fp8(dtype: tl.dtype) -> str:
    """Returns the PTX that rounds four floats into one word of FP8.

    ptxas before 13.3 drops a conversion whose result is both merged into a word and split into bytes, as happens
    when a tile is stored both ways. Multiplying by the grid's depth, which is 1, hides where the bytes came from.
    """
    convert = f"cvt.rn.satfinite.{'e4m3' if dtype.is_fp8e4nv() else 'e5m2'}x2.f32"
    return (
        f"{{ .reg .b16 low, high; .reg .b32 word, one; {convert} low, $2, $1; {convert} high, $4, $3; "
        "mov.b32 word, {low, high}; mov.u32 one, %nctaid.z; mul.lo.u32 $0, word, one; }"
    )


@triton.jit
def store_tile(target: tl.tensor, coords: TileCoords, tile: tl.tensor) -> None:
    """Rounds an FP32 tile to the target's type and stores it. FP8 saturates."""
    DTYPE: tl.constexpr = target.dtype.element_ty
    if DTYPE.is_fp8():
        bits = tl.inline_asm_elementwise(_four_to_fp8(DTYPE), "=r,f,f,f,f", [tile], tl.uint8, is_pure=True, pack=4)
        tile = bits.to(DTYPE, bitcast=True)
    tl.store(_pointers(target, coords), tile.to(DTYPE), inside(coords))


@triton.jit
def add_tile(target: tl.tensor, coords: TileCoords, tile: tl.tensor) -> None:
    """Adds a tile to an FP32 matrix. The atomic adds run in L2, so no thread waits to load the old values."""
    tl.atomic_add(_pointers(target, coords), tile, inside(coords), sem="relaxed")


@triton.jit
def load_vector(source: tl.tensor, coords: TileCoords) -> tl.tensor:
    """Returns the tile's part of a vector that has a value for each column, as `[1, COLUMNS]`."""
    return tl.load(source + coords.columns, coords.columns < coords.column_end, other=0.0)[None, :]


@triton.jit
def store_vector(target: tl.tensor, coords: TileCoords, values: tl.tensor) -> None:
    """Stores the tile's part of a vector that has a value for each column."""
    tl.store(target + coords.columns, values, coords.columns < coords.column_end)


@triton.jit
def matrix_offset(offsets: tl.tensor, index: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Returns how far one of several equal matrices is from the first. Without `offsets`, one is below another."""
    if offsets is None:
        return tl.cast(index, tl.int64) * height * width
    else:
        return tl.multiple_of(tl.load(offsets + index), 16)
