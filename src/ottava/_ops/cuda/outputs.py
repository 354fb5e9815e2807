"""Allocates the outputs that an `OutputSpec` asks for, and describes them to a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._core.formats import BLOCK, E4M3, Cast, QuantFormat
from ottava._core.operands import PREACT_GROUP, Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.sizes import aligned, ceil_div
from ottava._kernels.common.output import QuantOutput, ScaleRule
from ottava._ops.reference.quantize import scale_for
from ottava._runtime import launch
from ottava._runtime.launch import Const, Options


class Tile(NamedTuple):
    """The work of one program of a kernel that is bound by memory."""

    options: Options
    rows: Const
    columns: Const

    @property
    def arguments(self) -> tuple[Const, Const, Const | None]:
        return self.rows, self.columns, Const(self.options.num_warps) if self.options.gluon else None

    def programs(self, tokens: int, width: int) -> int:
        return ceil_div(tokens, self.rows) * ceil_div(width, self.columns)


def tile_for(cast: Cast | None, halved: bool = False) -> Tile:
    """Returns the tile for a kernel that makes this cast.

    A `halved` one is for a kernel with several values for each element.
    """
    if cast is not None and cast.format.block:
        return Tile(Options(num_warps=8, gluon=launch.GLUON), Const(BLOCK), Const(BLOCK))
    return Tile(Options(gluon=launch.GLUON), Const(64 if halved else 128), Const(PREACT_GROUP))


def needs_amax_first(cast: Cast | None) -> bool:
    """Returns whether a launch that finds only the amax must come before this cast, as under current scaling."""
    return cast is not None and cast.scale is None and cast.amax is None and not cast.format.block


def new_amax(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)


def new_sums(tokens: int, width: int, tile_rows: int, device: torch.device) -> Tensor:
    """Allocates the partial sums of a kernel, which leaves one row of them for each row of its tiles."""
    return _floats((ceil_div(tokens, tile_rows), width), device)


class Result(NamedTuple):
    """The size and the place of a result that is yet to be made. `dtype` is that of high precision."""

    tokens: int
    width: int
    dtype: torch.dtype
    device: torch.device


def produce(
    launch: Callable[[QuantOutput], None], tile_rows: int, result: Result, spec: OutputSpec, amax: Tensor | None = None
) -> Outputs:
    """Allocates the outputs that `spec` asks for, has `launch` fill them, and returns them.

    If the scale depends on the current amax, and the caller has not found that `amax` yet, a first launch finds it.
    """
    (tokens, width, dtype, device), cast = result, spec.cast
    sums = new_sums(tokens, width, tile_rows, device) if spec.sums else None
    if cast is None:
        data = torch.empty(tokens, width, dtype=dtype, device=device)
        launch(QuantOutput(data, sums=sums))
        return Outputs.plain(data, spec, sums)

    format = cast.format
    rowwise = _new_data(format, tokens, width, device) if spec.rowwise else None
    columnwise = _new_data(format, width, aligned(tokens), device) if spec.columnwise else None
    out = QuantOutput(rowwise, columnwise, sums, cast.amax)
    rule = ScaleRule(cast.limit, cast.epsilon, format.power_of_two)
    if format.block is not None:
        rowwise_scales, columnwise_scales = (
            None if data is None else _new_scales(format, *data.shape, device=device) for data in (rowwise, columnwise)
        )
        out = out._replace(rule=rule, columnwise_scales=columnwise_scales, scaling=format.granularity)
    else:
        rowwise_scales = columnwise_scales = _new_scales(format, tokens, width, device=device)
    out = out._replace(rowwise_scales=rowwise_scales)
    if needs_amax_first(cast):
        if amax is None:
            launch(QuantOutput(amax=(amax := new_amax(device))))
        out = out._replace(source=amax, rule=rule, scaling="amax")
    elif format.block is None:
        out = out._replace(source=cast.scale, scaling="scale")
        if cast.scale is None:
            # A delayed scale with no history. Launching the instance of later steps twice spares compiling two more.
            amax = new_amax(device)
            launch(out._replace(amax=amax, source=torch.ones_like(amax)))
            out = out._replace(source=scale_for(amax, cast))
    launch(out)
    return Outputs(
        None if rowwise is None else Operand(rowwise, rowwise_scales, format),
        None if columnwise is None else Operand(columnwise, columnwise_scales, format),
        sums,
    )


def _new_data(format: QuantFormat, rows: int, columns: int, device: torch.device) -> Tensor:
    """Allocates a quantized matrix. Under block scaling cuBLAS may read on to a multiple of 16 rows."""
    if format.block is None or rows == aligned(rows):
        return torch.empty(rows, columns, dtype=format.dtype, device=device)
    return torch.empty(aligned(rows), columns, dtype=format.dtype, device=device)[:rows]


def _new_scales(format: QuantFormat, *shape: int, device: torch.device) -> Tensor:
    return torch.empty(*format.scale_shape(*shape), dtype=format.scale_dtype, device=device)


def new_compressed_preact(tokens: int, width: int, halves: int, device: torch.device) -> SavedPreact:
    data = torch.empty((tokens, halves * width), dtype=E4M3, device=device)
    return SavedPreact(data, _floats((halves * ceil_div(width, PREACT_GROUP), aligned(tokens)), device))


def _floats(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32, device=device)
