"""Finish all of a block's bias and gain gradients in one launch, in a fixed order and without atomics."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._kernels.common.tile import load_tile, store_vector, tile_at
from ottava._runtime.launch import Kernel


class Sum(NamedTuple):
    partials: Any  # FP32 `[parts, width]`
    total: Any
    parts: int
    width: int


@triton.jit
def add_up(jobs: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WARPS: tl.constexpr) -> None:
    """Adds up the rows of each job's partial sums.

    The first programs take the first job's columns, the next take the second's, and so on.
    """
    column = tl.program_id(0) * COLUMNS
    for index in tl.static_range(len(jobs)):
        job = jobs[index]
        if column >= 0 and column < job.width:
            top = tile_at(0, column, job.parts, job.width, ROWS, COLUMNS, WARPS)
            total = load_tile(job.partials, top)
            for row in range(ROWS, job.parts, ROWS):
                total += load_tile(job.partials, tile_at(row, column, job.parts, job.width, ROWS, COLUMNS, WARPS))
            store_vector(job.total, top, tl.sum(total, 0))
        column -= tl.cdiv(job.width, COLUMNS) * COLUMNS


@Kernel
def sum_partials_kernel(jobs: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    add_up(jobs, ROWS, COLUMNS, None)
