"""The grouped GEMMs in plain Triton, for every case that `sm90.py` does not serve. One launch serves all groups."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava._core.formats import BLOCK
from ottava._core.groups import GROUP_ROWS, Groups
from ottava._core.operands import Operand
from ottava._kernels.common.tile import load_tile, load_vector, matrix_offset, store_tile, tile_at
from ottava._kernels.gemm.persistent import slices_of, tile_position
from ottava._runtime.launch import Count, Kernel

_BLOCK, _GROUP_ROWS, _SLICE = tl.constexpr(BLOCK), tl.constexpr(GROUP_ROWS), tl.constexpr(64)


class Layout(NamedTuple):
    """How an operand `[height, depth]` and its inverse scales lie in memory."""

    height: int
    stride: int  # Between its rows if it is K-major, and otherwise between its columns.
    scale_stride: int  # Between the rows of `scales`.
    scales: Any
    scaling: str  # "none", or a format's granularity. Under "tensor", each group has a scale.
    k_major: bool
    has_descriptor: bool  # Whether it comes as a TMA descriptor, and not as a pointer.

    @staticmethod
    def of(operand: Operand, stored: Tensor, has_descriptor: bool) -> "Layout":
        """Returns the layout of an operand, given its data or their transpose, whichever is row-major."""
        data, scales, format, *_ = operand
        scaling, scale_stride = (
            "none" if format is None else format.granularity,
            0 if scales is None else scales.stride(0),
        )
        return Layout(len(data), stored.shape[1], Count(scale_stride), scales, scaling, stored is data, has_descriptor)


class Target(NamedTuple):
    """A result that `sm90.py` writes without TMA: any in FP32, and a group's last rows if they do not fill a store."""

    data: Any = None  # None if TMA writes everything.
    height: int = 0
    firsts: Any = None  # The first token of each group, if the result has a row for each token.
    offsets: Any = None  # For wgrad, how far each group's matrix is from the first. None puts one below another.
    adds: bool = False


class Corner(NamedTuple):
    """Where the part of an operand that one tile reads begins."""

    row: tl.tensor
    k: tl.tensor


@triton.jit
def _load(
    source: tl.tensor,
    layout: Layout,
    at: Corner,
    k: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns a tile `[ROWS, DEPTH]` that starts `k` terms into a sum of `depth`."""
    if layout.has_descriptor:
        return source.load([at.row, at.k + k]) if layout.k_major else source.load([at.k + k, at.row]).T
    else:
        rows, terms = (at.row + tl.arange(0, ROWS))[:, None], (k + tl.arange(0, DEPTH))[None, :]
        if layout.k_major:
            offsets = rows.to(tl.int64) * layout.stride + (at.k + terms)
        else:
            offsets = (at.k + terms).to(tl.int64) * layout.stride + rows
        return tl.load(source + offsets, (rows < layout.height) & (terms < depth), other=0.0)


@triton.jit
def inverse_scales(
    layout: Layout, group: tl.tensor, at: Corner, k: tl.tensor, within: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """Returns the inverse scales of a tile: one, or a vector that is to be broadcast along `AXIS`.

    `within` numbers the tile's rows from zero.
    """
    if layout.scaling == "tensor":
        return tl.load(layout.scales + group * layout.scale_stride)
    elif layout.scaling == "128x128":
        return tl.load(layout.scales + at.row // _BLOCK * layout.scale_stride + (at.k + k) // _BLOCK)
    else:
        rows, scales = at.row + within, layout.scales
        if layout.scaling == "1x128":
            scales += tl.cast((at.k + k) // _BLOCK, tl.int64) * layout.scale_stride
        return tl.expand_dims(tl.load(scales + rows, rows < layout.height, other=0.0), AXIS)


@triton.jit
def _product(
    a: tl.tensor,
    b: tl.tensor,
    a_layout: Layout,
    b_layout: Layout,
    group: tl.tensor,
    a_at: Corner,
    b_at: Corner,
    depth: tl.tensor,
    PROMOTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns one tile of `a @ b.T` in FP32. If it `PROMOTES`, the tensor cores sum only `DEPTH` terms at a time."""
    total = tl.zeros((_GROUP_ROWS, COLUMNS), tl.float32)
    rows, columns = tl.arange(0, _GROUP_ROWS), tl.arange(0, COLUMNS)
    for step in range(tl.cdiv(depth, DEPTH)):
        k = step * DEPTH
        left = _load(a, a_layout, a_at, k, depth, _GROUP_ROWS, DEPTH)
        right = _load(b, b_layout, b_at, k, depth, COLUMNS, DEPTH).T
        if PROMOTES:
            a_scales = inverse_scales(a_layout, group, a_at, k, rows, 1)
            total += tl.dot(left, right) * (a_scales * inverse_scales(b_layout, group, b_at, k, columns, 0))
        else:
            total = tl.dot(left, right, total, input_precision="ieee")
    if a_layout.scaling != "none" and not PROMOTES:
        total *= inverse_scales(a_layout, group, a_at, 0, rows, 1) * inverse_scales(
            b_layout, group, b_at, 0, columns, 0
        )
    return total


@triton.jit
def _store(
    result: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ADDS: tl.constexpr = False,
) -> None:
    """Stores a tile plus its bias, one slice after another, which keeps it within the registers.

    If it `ADDS`, the tile is added to what `result` holds.
    """
    slices = slices_of(total, _SLICE)
    for index in tl.static_range(total.shape[1] // _SLICE):
        coords, tile = tile_at(row, column + index * _SLICE, height, width, _GROUP_ROWS, _SLICE), slices[index]
        if bias is not None:
            tile += load_vector(bias, coords).to(tl.float32)
        if ADDS:
            tile += load_tile(result, coords).to(tl.float32)
        store_tile(result, coords, tile)


@Kernel
def grouped_gemm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    a_layout: Layout,
    b_layout: Layout,
    groups: Groups,
    count: tl.tensor,
    b_step: Corner,
    bias: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    PROMOTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiplies each group of `a` by its own part of `b`, transposed. Those parts are `b_step` apart.

    The programs are persistent, and share out the tiles of all groups, so uneven groups leave none idle.
    """
    down, across = tl.load(groups.starts + count) // _GROUP_ROWS, tl.cdiv(width, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = tile_position(tile, down, across)
        group, row, column = tl.load(groups.owners + i), i * _GROUP_ROWS, j * COLUMNS
        a_at, b_at = Corner(row, 0), Corner(group * b_step.row + column, group * b_step.k)
        total = _product(a, b, a_layout, b_layout, group, a_at, b_at, depth, PROMOTES, COLUMNS, DEPTH)
        _store(result, bias if bias is None else bias + group * width, total, row, column, a_layout.height, width)


@Kernel
def grouped_wgrad_kernel(
    a: tl.tensor,
    b: tl.tensor,
    a_layout: Layout,
    b_layout: Layout,
    groups: Groups,
    result: tl.tensor,
    offsets: tl.tensor,
    ADDS: tl.constexpr,
    PROMOTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiplies each group of the columns of `a` by the same columns of `b`, transposed.

    The groups' results lie at these `offsets` from the first, or else one below another.
    A group's tiles take as long as it has rows. So each tile is a program, and the GPU balances them.
    """
    height, width = a_layout.height, b_layout.height
    down, across = tl.cdiv(height, _GROUP_ROWS), tl.cdiv(width, COLUMNS)
    group = tl.program_id(0) // (down * across)
    i, j = tile_position(tl.program_id(0) % (down * across), down, across)
    start = tl.multiple_of(tl.load(groups.starts + group), _GROUP_ROWS)
    end = tl.multiple_of(tl.load(groups.starts + group + 1), _GROUP_ROWS)
    a_at, b_at = Corner(i * _GROUP_ROWS, start), Corner(j * COLUMNS, start)
    total = _product(a, b, a_layout, b_layout, group, a_at, b_at, end - start, PROMOTES, COLUMNS, DEPTH)
    _store(result + matrix_offset(offsets, group, height, width), None, total, a_at.row, b_at.row, height, width, ADDS)
