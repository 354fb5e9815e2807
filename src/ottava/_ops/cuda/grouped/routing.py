"""The passes that work out which row goes where, and those that move rows."""

import math

import torch
from torch import Tensor

from ottava._core.groups import Groups, Runs
from ottava._core.sizes import ceil_div, next_power_of_2
from ottava._kernels.grouped.moves import row_dots_kernel, sum_rows_kernel, take_rows_kernel
from ottava._kernels.grouped.places import invert_kernel, lay_out_kernel, reorder_kernel
from ottava._runtime.launch import Const, Count, Options

_INDICES = Const(1024)  # How many indices a program writes at a time.
_ROW_COLUMNS = Const(1024)  # Four warps then load 16 bytes a thread.
_VECTOR_TILE, _MATRIX_TILE = (Const(1024), Const(1)), (Const(16), Const(256))


def lay_out(runs: Runs) -> Groups:
    count, device = len(runs.counts), runs.counts.device
    shapes = count, count, count + 1, count + 1, ceil_div(runs.height, runs.alignment), runs.height, runs.shape
    groups = Groups(*[torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes])
    sizes = map(Count, (count, math.prod(runs.shape), runs.height, runs.alignment))
    arguments = runs.counts, runs.order, groups, *sizes, _vector_size(count), _INDICES
    lay_out_kernel(runs.counts.get_device(), count + 1, Options(), *arguments)
    return groups


def reorder(sizes: Tensor, order: Tensor, height: int) -> Tensor:
    sources = _empty_sources(height, sizes.device)
    if count := len(sizes):
        arguments = sizes, order, sources, Count(count), Count(height), _vector_size(count), _INDICES
        reorder_kernel(sizes.get_device(), count, Options(), *arguments)
    return sources


def invert(places: Tensor, height: int) -> Tensor:
    sources = _empty_sources(height, places.device)
    if count := places.numel():
        arguments = places, sources, Count(count), Count(height), _INDICES
        invert_kernel(places.get_device(), ceil_div(count, _INDICES), Options(), *arguments)
    return sources


def take(x: Tensor, sources: Tensor, choices: int = 1, weights: Tensor | None = None) -> Tensor:
    (tokens, *row), height = x.shape, sources.shape[0]
    result, width = x.new_empty(height, *row), math.prod(row)
    rows, columns = _VECTOR_TILE if width == 1 else _MATRIX_TILE
    if programs := ceil_div(height, rows) * ceil_div(width, columns):
        arguments = x, sources, weights, result, Count(choices), Count(tokens), Count(height), width, rows, columns
        take_rows_kernel(x.get_device(), programs, Options(), *arguments)
    return result


def combine(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    (tokens, choices), (height, width) = places.shape, rows.shape
    result = rows.new_empty(tokens, width)
    if programs := tokens * ceil_div(width, _ROW_COLUMNS):
        arguments = rows, places, weights, result, Count(choices), Count(height), width, _ROW_COLUMNS
        sum_rows_kernel(rows.get_device(), programs, Options(), *arguments)
    return result


def row_dots(rows: Tensor, x: Tensor, sources: Tensor, choices: int) -> Tensor:
    result = rows.new_empty(len(rows), dtype=torch.float32)
    if len(rows):
        arguments = rows, x, sources, result, Count(choices), Count(len(x)), rows.shape[1], _ROW_COLUMNS
        row_dots_kernel(rows.get_device(), len(rows), Options(), *arguments)
    return result


def _empty_sources(height: int, device: torch.device) -> Tensor:
    """Returns -1 for each row, which marks a row that has no source."""
    return torch.full((height,), -1, dtype=torch.int32, device=device)


def _vector_size(count: int) -> Const:
    """Returns the size of a vector that holds this many entries. The minimum lets most models share one kernel."""
    return Const(max(256, next_power_of_2(count)))
