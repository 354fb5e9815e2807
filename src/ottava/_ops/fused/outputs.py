"""Allocate the forms that a caller wants, and describe them to a kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from ottava._kernels.launch import Const, Options
from ottava._kernels.sink import Rule, Sink
from ottava._records import BLOCK, STASH_GROUP, Cast, Forms, Matrix, Stash, Want, aligned, ceil_div

TILE_ROWS = 128  # A kernel that sums columns leaves one row of partial sums for each row of tiles.
_NARROW_TILE = Options(num_warps=4), Const(TILE_ROWS), Const(64)
_SQUARE_TILE = Options(num_warps=8), Const(BLOCK), Const(BLOCK)


def tile_for(sink: Sink) -> tuple[Options, Const, Const]:
    """The tile of a kernel that is bound by memory. Under block scaling it must hold whole blocks both ways."""
    return _SQUARE_TILE if sink.scaling in ("strips", "squares") else _NARROW_TILE


def needs_amax_first(cast: Cast | None) -> bool:
    return cast is not None and cast.scale is None and not cast.block


def new_amax(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)


def produce(
    launch: Callable[[Sink], None],
    want: Want,
    tokens: int,
    width: int,
    dtype: torch.dtype,
    device: torch.device,
    found: Tensor | None = None,
    sum_rows: int = TILE_ROWS,
) -> Forms:
    """Run `launch` into new outputs. If the scale depends on an amax not yet `found`, a first run finds it."""
    cast = want.cast
    sums = _floats((ceil_div(tokens, sum_rows), width), device) if want.sums else None
    if cast is None:
        data = torch.empty((tokens, width), dtype=dtype, device=device)
        launch(Sink(data, None, sums))
        return Forms.plain(data, want, sums)

    rows = torch.empty((tokens, width), dtype=cast.dtype, device=device) if want.rows and not cast.block else None
    columns = torch.empty((width, aligned(tokens)), dtype=cast.dtype, device=device) if want.columns else None
    if cast.block:
        if want.rows:  # cuBLAS wants whole groups of rows under block scaling; it may read these spare ones.
            rows = torch.empty((aligned(tokens), width), dtype=cast.dtype, device=device)[:tokens]
        row_scales, column_scales = _block_scales(rows, cast.block), _block_scales(columns, cast.block)
        scaling = "strips" if cast.block == 1 else "squares"
        launch(Sink(rows, columns, sums, cast.amax, scaling, None, _rule(cast), row_scales, column_scales))
    else:
        row_scales = column_scales = _floats((2,), device)
        if cast.scale is not None:
            launch(Sink(rows, columns, sums, cast.amax, "given", cast.scale, None, row_scales))
        else:
            if found is None:
                found = new_amax(device)
                launch(Sink(amax=found))
            launch(Sink(rows, columns, sums, cast.amax, "found", found, _rule(cast), row_scales))
    return Forms(
        None if rows is None else Matrix(rows, row_scales, cast.block),
        None if columns is None else Matrix(columns, column_scales, cast.block),
        sums,
    )


def new_compressed_stash(tokens: int, width: int, halves: int, device: torch.device) -> Stash:
    data = torch.empty((tokens, halves * width), dtype=torch.float8_e4m3fn, device=device)
    return Stash(data, _floats((halves * ceil_div(width, STASH_GROUP), aligned(tokens)), device))


def _floats(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device)


def _rule(cast: Cast) -> Rule:
    return Rule(cast.limit, cast.epsilon, cast.power_of_two)


def _block_scales(data: Tensor | None, block: int) -> Tensor | None:
    if data is None:
        return None
    height, across = data.shape[0], ceil_div(data.shape[1], BLOCK)
    return _floats((across, aligned(height)) if block == 1 else (ceil_div(height, BLOCK), across), data.device)
