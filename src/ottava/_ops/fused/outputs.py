"""Allocate the forms that a caller wants, and describe them to a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._kernels import launch
from ottava._kernels.launch import Const, Options
from ottava._kernels.sink import Rule, Sink
from ottava._ops.twins.quantize import scale_for
from ottava._records import BLOCK, E4M3, STASH_GROUP, Cast, Forms, Matrix, Stash, Want, aligned, ceil_div


class Tile(NamedTuple):
    """The share of one program of a kernel that is bound by memory."""

    options: Options
    rows: Const
    columns: Const

    @property
    def arguments(self) -> tuple[Const, Const, Const | None]:
        return self.rows, self.columns, Const(self.options.num_warps) if self.options.gluon else None

    def programs(self, tokens: int, width: int) -> int:
        return ceil_div(tokens, self.rows) * ceil_div(width, self.columns)


def tile_for(cast: Cast | None, halved: bool = False) -> Tile:
    """A `halved` tile is for a kernel that holds several values for each element."""
    if cast is not None and cast.block:
        return Tile(Options(num_warps=8, gluon=launch.GLUON), Const(BLOCK), Const(BLOCK))
    return Tile(Options(gluon=launch.GLUON), Const(64 if halved else 128), Const(STASH_GROUP))


def needs_amax_first(cast: Cast | None) -> bool:
    """Whether a pass that finds only the amax comes first. A delayed scale with no history does without: see below."""
    return cast is not None and cast.scale is None and cast.amax is None and not cast.block


def new_amax(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)


def new_sums(tokens: int, width: int, tile_rows: int, device: torch.device) -> Tensor:
    """A kernel leaves one row of partial sums for each row of its tiles."""
    return _floats((ceil_div(tokens, tile_rows), width), device)


class Result(NamedTuple):
    """A result that is yet to be made. `dtype` is that of high precision."""

    tokens: int
    width: int
    dtype: torch.dtype
    device: torch.device


def produce(
    run: Callable[[Sink], None], tile_rows: int, result: Result, want: Want, found: Tensor | None = None
) -> Forms:
    """Run a kernel into new outputs. If the scale depends on an amax not yet `found`, a first run finds it."""
    (tokens, width, dtype, device), cast = result, want.cast
    sums = new_sums(tokens, width, tile_rows, device) if want.sums else None
    if cast is None:
        data = torch.empty(tokens, width, dtype=dtype, device=device)
        run(Sink(data, None, sums))
        return Forms.plain(data, want, sums)

    rows = columns = None
    if want.rows and cast.block:  # cuBLAS wants whole groups of rows under block scaling; it may read the spare ones.
        rows = torch.empty(aligned(tokens), width, dtype=cast.dtype, device=device)[:tokens]
    elif want.rows:
        rows = torch.empty(tokens, width, dtype=cast.dtype, device=device)
    if want.columns:
        columns = torch.empty(width, aligned(tokens), dtype=cast.dtype, device=device)
    outputs, rule = (rows, columns, sums, cast.amax), Rule(cast.limit, cast.epsilon, cast.power_of_two)
    if cast.block:
        row_scales, column_scales = _block_scales(rows, cast.block), _block_scales(columns, cast.block)
        run(Sink(*outputs, None, rule, row_scales, column_scales, "strips" if cast.block == 1 else "squares"))
    elif not needs_amax_first(cast):
        row_scales = column_scales = _floats((2,), device)
        scale = cast.scale
        if scale is None:  # For one step, running the instance of later steps twice costs less than compiling two more.
            found = new_amax(device)
            run(Sink(rows, columns, sums, found, torch.ones_like(found), None, row_scales, None, "given"))
            scale = scale_for(found, cast)
        run(Sink(*outputs, scale, None, row_scales, None, "given"))
    else:
        row_scales = column_scales = _floats((2,), device)
        if found is None:
            found = new_amax(device)
            run(Sink(amax=found))
        run(Sink(*outputs, found, rule, row_scales, None, "found"))
    return Forms(
        None if rows is None else Matrix(rows, row_scales, cast.block),
        None if columns is None else Matrix(columns, column_scales, cast.block),
        sums,
    )


def new_compressed_stash(tokens: int, width: int, halves: int, device: torch.device) -> Stash:
    data = torch.empty((tokens, halves * width), dtype=E4M3, device=device)
    return Stash(data, _floats((halves * ceil_div(width, STASH_GROUP), aligned(tokens)), device))


def _floats(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32, device=device)


def _block_scales(data: Tensor | None, block: int) -> Tensor | None:
    if data is None:
        return None
    height, across = data.shape[0], ceil_div(data.shape[1], BLOCK)
    return _floats((across, aligned(height)) if block == 1 else (ceil_div(height, BLOCK), across), data.device)
