"""Allocates the outputs that an `OutputSpec` asks for, and describes them to a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._core.formats import BLOCK, E4M3, Cast, QuantFormat
from ottava._core.operands import PREACT_GROUP, Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.sizes import aligned, ceil_div
from ottava._kernels.common.output import QuantOutput, ScaleRule
from ottava._ops.cuda import microscaling
from ottava._ops.reference.amax import scale_for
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
        if max(cast.format.block) < BLOCK:  # With a larger tile, NVFP4 takes all of a thread's registers.
            return Tile(Options(), Const(32), Const(64))
        options = Options(num_warps=8, gluon=launch.GLUON and not cast.format.is_microscaled)
        return Tile(options, Const(BLOCK), Const(BLOCK))
    return Tile(Options(gluon=launch.GLUON), Const(64 if halved else 128), Const(PREACT_GROUP))


def needs_amax_first(cast: Cast | None) -> bool:
    """Returns whether a launch that finds only the amax must come before this cast, as under current scaling."""
    return cast is not None and cast.scale is None and cast.amax is None and not cast.format.block


def amax_pass(cast: Cast | None, tokens: int, device: torch.device) -> tuple[QuantOutput, Tensor]:
    """Returns the output of a launch that finds the amaxes for `cast`, and the `known_amax` that it leaves."""
    if cast is None or not cast.format.per_row:
        return QuantOutput(amax=(amax := _zeros((), device))), amax
    amaxes = _zeros((1 + tokens,), device)
    return QuantOutput(amax=amaxes[0], row_amaxes=amaxes[1:]), amaxes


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
    launch: Callable[[QuantOutput], None],
    tile_rows: int,
    result: Result,
    spec: OutputSpec,
    whole_rows: bool = False,
    groups: int = 0,
) -> Outputs:
    """Allocates the outputs that `spec` asks for, has `launch` fill them, and returns them.

    If the scale depends on a current amax that is not known yet, a first launch finds it. A kernel whose tiles hold
    `whole_rows` needs none for a scale per row. A block-scaled grouped matrix gives the number of its `groups`.
    """
    (tokens, width, dtype, device), cast = result, spec.cast
    sums = new_sums(tokens, width, tile_rows, device) if spec.sums else None
    if cast is None:
        data = torch.empty(tokens, width, dtype=dtype, device=device)
        out, amax = (
            amax_pass(spec.next_cast, tokens, device) if needs_amax_first(spec.next_cast) else (QuantOutput(), None)
        )
        launch(out._replace(rowwise=data, sums=sums))
        return Outputs.unquantized(data, spec, sums, amax)

    if cast.format.is_microscaled:
        return microscaling.produce(launch, (tokens, width), device, spec, cast, sums, groups)

    format, amax = cast.format, cast.known_amax
    out = new_quantized(result, spec, cast, sums)
    if format.per_row and whole_rows and out.columnwise is None:
        out = out._replace(amax=(amax := _zeros((), device)))
    elif needs_amax_first(cast):
        if amax is None:
            first, amax = amax_pass(cast, tokens, device)
            launch(first)
        if format.per_row:
            out, amax = out._replace(row_amaxes=amax[1:]), amax[0]
        out = out._replace(source=None if out.tensor_scales is None else amax)
    elif format.per_tensor:
        out = out._replace(source=cast.scale, rule=None, scaling="scale")
        if cast.scale is None:
            # A delayed scale with no history. Launching the instance of later steps twice spares compiling two more.
            amax = _zeros((), device)
            launch(out._replace(amax=amax, source=torch.ones_like(amax)))
            out = out._replace(source=scale_for(amax, cast))
    launch(out)
    return quantized_outputs(out, format, amax)


def new_quantized(result: Result, spec: OutputSpec, cast: Cast, sums: Tensor | None) -> QuantOutput:
    """Allocates the quantized outputs that `spec` asks for, and their scales."""
    tokens, width, _, device = result
    rowwise = _new_data(cast.format, tokens, width, device) if spec.rowwise else None
    columnwise = _new_data(cast.format, width, aligned(tokens), device) if spec.columnwise else None
    return _with_scales(QuantOutput(rowwise, columnwise, sums, cast.amax), cast, device)


def quantized_outputs(out: QuantOutput, format: QuantFormat, amax: Tensor | None) -> Outputs:
    """Returns what a kernel has written to `out`. A scale per row comes with the `amax` for a later columnwise copy."""

    def operand(data: Tensor | None, own_scales: Tensor | None, format: QuantFormat) -> Operand | None:
        scales = out.tensor_scales if format.per_tensor else own_scales
        return None if data is None else Operand(data, scales, format, amax=amax if format.per_row else None)

    return Outputs(
        operand(out.rowwise, out.rowwise_scales, format),
        operand(out.columnwise, out.columnwise_scales, format.columnwise),
        out.sums,
    )


def _with_scales(out: QuantOutput, cast: Cast, device: torch.device) -> QuantOutput:
    """Returns `out` with new scales for its quantized outputs, and the rule by which current amaxes give them."""
    format, scales = cast.format, {}
    for name, data, own in (("rowwise", out.rowwise, format), ("columnwise", out.columnwise, format.columnwise)):
        field = "tensor_scales" if own.per_tensor else f"{name}_scales"
        if data is not None and field not in scales:
            scales[field] = torch.empty(*own.scale_shape(*data.shape), dtype=own.scale_dtype, device=device)
    rule = ScaleRule(cast.limit, cast.epsilon, format.power_of_two)
    return out._replace(rule=rule, scaling="amax" if format.per_tensor else format.granularity, **scales)


def _new_data(format: QuantFormat, rows: int, columns: int, device: torch.device) -> Tensor:
    """Allocates a quantized matrix. Under block scaling cuBLAS may read on to a multiple of 16 rows."""
    if format.block is None or rows == aligned(rows):
        return torch.empty(rows, columns, dtype=format.dtype, device=device)
    return torch.empty(aligned(rows), columns, dtype=format.dtype, device=device)[:rows]


def new_compressed_preact(tokens: int, width: int, halves: int, device: torch.device) -> SavedPreact:
    data = torch.empty((tokens, halves * width), dtype=E4M3, device=device)
    return SavedPreact(data, _floats((halves * ceil_div(width, PREACT_GROUP), aligned(tokens)), device))


def _zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=device)


def _floats(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32, device=device)
