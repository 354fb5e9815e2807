"""Finish all of a block's bias and gain gradients in one launch, in a fixed order and without atomics."""

from typing import Any, NamedTuple

import triton.language as tl

from ottava._kernels.launch import Kernel
from ottava._kernels.window import get, put_vector, window_at


class Sum(NamedTuple):
    partials: Any  # FP32 `[parts, width]`
    total: Any
    parts: int
    width: int


@Kernel
def sum_partials_kernel(jobs: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """The first programs take the first job's columns, the next take the second's, and so on."""
    column = tl.program_id(0) * COLUMNS
    for index in tl.static_range(len(jobs)):
        job = jobs[index]
        if column >= 0 and column < job.width:
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for row in range(0, job.parts, ROWS):
                total += get(job.partials, window_at(row, column, job.parts, job.width, ROWS, COLUMNS))
            put_vector(job.total, window_at(0, column, 1, job.width, 1, COLUMNS), tl.sum(total, 0))
        column -= tl.cdiv(job.width, COLUMNS) * COLUMNS
