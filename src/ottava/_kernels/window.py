"""Reading and writing a tile of a matrix, from Triton and from Gluon alike."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl


class Window(NamedTuple):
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
    """A Gluon layout in which a thread holds 4 rows of 8 columns, and a warp 32 x 32. From 128 rows on, twice as tall.

    FP8 can then be written both ways straight from the registers, and every store fills whole 32-byte sectors.
    """
    patches = [[0, 32 << i] for i in range((columns // 32).bit_length() - 1)]
    down, own = [[1 << i, 0] for i in range(rows.bit_length() - 1)], 3 if rows >= 128 else 2
    patches, split = patches + down[own + 3 :], warps.bit_length() - 1
    registers, lanes = [[0, 1], [0, 2], [0, 4], *down[:own]], [[0, 8], [0, 16], *down[own : own + 3]]
    return gl.DistributedLinearLayout(registers + patches[split:], lanes, patches[:split], [], [rows, columns])


@triton.jit
def window_at(
    row: tl.tensor,
    column: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr = None,
) -> Window:
    """In Gluon, give the number of `WARPS`, and they hold the tile in patches. Triton chooses a layout itself."""
    if WARPS is None:
        rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    else:
        LAYOUT: tl.constexpr = patch_layout(ROWS, COLUMNS, WARPS)
        rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return Window(row, column, tokens, width, width, tl.cdiv(tokens, 16) * 16, row + rows, column + columns)


@triton.jit
def own_window(
    tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WARPS: tl.constexpr
) -> Window:
    """This program's tile, when there is a program for each."""
    across = tl.cdiv(width, COLUMNS)
    return window_at(
        tl.program_id(0) // across * ROWS,
        tl.program_id(0) % across * COLUMNS,
        tokens,
        width,
        ROWS,
        COLUMNS,
        WARPS,
    )


@triton.jit
def shifted(at: Window, shift: tl.tensor, width: tl.tensor) -> Window:
    """The same tile, where its matrix is the columns from `shift` onward of one that has this `width`."""
    return Window(
        at.row, at.column + shift, at.row_end, shift + at.column_end, width, at.pitch, at.rows, at.columns + shift
    )


@triton.jit
def half(at: Window, WHICH: tl.constexpr) -> Window:
    return shifted(at, WHICH * at.stride, 2 * at.stride)


@triton.constexpr_function
def _transposed_layout(indices: Any) -> Any:
    """None in Triton. In Gluon each thread keeps its own elements, and numbers them down what were the columns."""
    if not hasattr(indices, "layout"):
        return None
    layout = indices.layout.parent
    registers, lanes, warps = (
        [b[::-1] for b in bases] for bases in (layout.reg_bases, layout.lane_bases, layout.warp_bases)
    )
    return gl.DistributedLinearLayout(sorted(registers), lanes, warps, [], layout.shape[::-1])


@triton.jit
def transposed(at: Window, tile: tl.tensor) -> tuple[Window, tl.tensor]:
    """The window reaches into the transpose's padding, so that zeros are written there."""
    LAYOUT: tl.constexpr = _transposed_layout(at.rows.type)
    rows, columns, tile = at.columns, at.rows, tl.trans(tile)
    if LAYOUT is not None:
        rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
        columns = gl.convert_layout(columns, gl.SliceLayout(0, LAYOUT), assert_trivial=True)
        tile = gl.convert_layout(tile, LAYOUT, assert_trivial=True)
    return Window(at.column, at.row, at.column_end, at.pitch, at.pitch, at.stride, rows, columns), tile


@triton.constexpr_function
def _layout(block: Any) -> Any:
    return getattr(block, "layout", None)


@triton.jit
def laid_out_like(tile: tl.tensor, model: tl.tensor) -> tl.tensor:
    if _layout(model.type) is not None:
        tile = gl.convert_layout(tile, _layout(model.type), assert_trivial=True)
    return tile


@triton.jit
def row_amaxes(at: Window, tile: tl.tensor) -> tuple[Window, tl.tensor]:
    """Each row's amax, and the window as the threads hold those.

    In Gluon a thread takes the amax of 8 neighbours, and then of one whole row, by way of shared memory. So what
    follows is done once for each row, and not by every thread that holds a part of it.
    """
    if _layout(tile.type) is None:
        return at, tl.max(tl.abs(tile), 1)
    else:
        ROWS: tl.constexpr = tile.shape[0]
        PARTS: tl.constexpr = tile.shape[1] // 8
        LAYOUT: tl.constexpr = gl.BlockedLayout([1, PARTS], [32, 1], [gl.num_warps(), 1], [0, 1])
        parts = gl.convert_layout(tl.max(tl.abs(tl.reshape(tile, (ROWS, PARTS, 8))), 2), LAYOUT)
        rows = at.row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        at = Window(at.row, at.column, at.row_end, at.column_end, at.stride, at.pitch, rows, at.columns)
        return at, tl.max(parts, 1)


@triton.jit
def by_row(at: Window, values: tl.tensor) -> tl.tensor:
    """A value for each row, as `[ROWS, 1]`, in the threads that hold that row."""
    if _layout(values.type) is not None:
        values = gl.convert_layout(values, _layout(at.rows.type))
    return values[:, None]


@triton.jit
def inside(at: Window) -> tl.tensor:
    return (at.rows < at.row_end)[:, None] & (at.columns < at.column_end)[None, :]


@triton.jit
def zero_below(at: Window, tile: tl.tensor) -> tl.tensor:
    """A sink needs zeros in the rows past the end, and a bias fills them."""
    return tl.where((at.rows < at.row_end)[:, None], tile, 0.0)


@triton.jit
def _pointers(base: tl.tensor, at: Window) -> tl.tensor:
    return base + at.rows.to(tl.int64)[:, None] * at.stride + at.columns[None, :]


@triton.jit
def get(source: tl.tensor, at: Window) -> tl.tensor:
    """The tile as it is stored, with zeros outside the window."""
    return tl.load(_pointers(source, at), inside(at), other=0.0)


@triton.jit
def widened(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """FP8 fits in the top half of a float. Taking that half, and not rounding to it, saves a sixth of a small GEMM."""
    if tile.dtype.is_fp8() and DTYPE.is_bf16():
        bits = tile.to(tl.float16).to(tl.float32).to(tl.uint32, bitcast=True)
        tile = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return tile.to(DTYPE)


@triton.constexpr_function
def _four_to_fp8(dtype: tl.dtype) -> str:
    """PTX that rounds four floats into one word.

    ptxas before 13.3 drops a conversion whose result is both merged into a word and split into bytes, as happens
    when a tile is stored both ways. Multiplying by the grid's depth, which is 1, hides where the bytes came from.
    """
    convert = f"cvt.rn.satfinite.{'e4m3' if dtype.is_fp8e4nv() else 'e5m2'}x2.f32"
    return (
        f"{{ .reg .b16 low, high; .reg .b32 word, one; {convert} low, $2, $1; {convert} high, $4, $3; "
        "mov.b32 word, {low, high}; mov.u32 one, %nctaid.z; mul.lo.u32 $0, word, one; }"
    )


@triton.jit
def put(target: tl.tensor, at: Window, tile: tl.tensor) -> None:
    """Round an FP32 tile to the target's type and store it. FP8 saturates."""
    DTYPE: tl.constexpr = target.dtype.element_ty
    if DTYPE.is_fp8():
        bits = tl.inline_asm_elementwise(_four_to_fp8(DTYPE), "=r,f,f,f,f", [tile], tl.uint8, is_pure=True, pack=4)
        tile = bits.to(DTYPE, bitcast=True)
    tl.store(_pointers(target, at), tile.to(DTYPE), inside(at))


@triton.jit
def get_vector(source: tl.tensor, at: Window) -> tl.tensor:
    """The tile's part of a vector that has a value for each column, as `[1, COLUMNS]`."""
    return tl.load(source + at.columns, at.columns < at.column_end, other=0.0)[None, :]


@triton.jit
def put_vector(target: tl.tensor, at: Window, values: tl.tensor) -> None:
    tl.store(target + at.columns, values, at.columns < at.column_end)
