"""The operations that take one pass over a matrix in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._kernels.epilogue import NO_STASH, Epilogue, epilogue_kernel
from ottava._kernels.launch import Const, Count, Options
from ottava._kernels.sink import Sink
from ottava._kernels.sums import Sum, sum_partials_kernel
from ottava._ops.fused.outputs import TILE_ROWS, produce, tile_for
from ottava._records import Activation, Dropout, Forms, Stash, Want, ceil_div

PRECISIONS = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
_NO_STEPS = Epilogue()
_SUM_TILE = Const(128), Const(32)


def run_epilogue(source: Stash, steps: Epilogue, sink: Sink) -> None:
    tokens, width = source.data.shape
    if steps.kind == "gate":
        width //= 2
    options, rows, columns = tile_for(sink)
    programs = ceil_div(tokens, rows) * ceil_div(width, columns)
    epilogue_kernel(
        source.data.get_device(),
        programs,
        options,
        source,
        steps,
        sink,
        Count(tokens),
        width,
        rows,
        columns,
        Const(options.num_warps) if options.gluon else None,
    )


def cast(
    x: Tensor, dtype: torch.dtype, want: Want, dropout: Dropout | None = None, found: Tensor | None = None
) -> Forms:
    tokens, width = x.shape
    if want.cast is None and dropout is None:
        sums = None
        if want.sums:
            sums = torch.empty((ceil_div(tokens, TILE_ROWS), width), dtype=torch.float32, device=x.device)
            run_epilogue(Stash(x), _NO_STEPS, Sink(sums=sums))
        return Forms.plain(x if x.dtype == dtype else x.to(dtype), want, sums)
    steps = _NO_STEPS if dropout is None else Epilogue(dropout=dropout)
    return produce(lambda sink: run_epilogue(Stash(x), steps, sink), want, tokens, width, dtype, x.device, found)


def activation_steps(f: Activation, dtype: torch.dtype, bias: Tensor | None, stash: Stash | None) -> Epilogue:
    return Epilogue("gate" if f.gated else "activate", bias, None, None, f, stash or NO_STASH, PRECISIONS[dtype])


def activate(
    stash: Stash, dtype: torch.dtype, f: Activation, want: Want, copy: Stash | None = None, found: Tensor | None = None
) -> Forms:
    """Also writes its input to `copy`, if given."""
    tokens, width = stash.data.shape
    steps = activation_steps(f, dtype, None, copy)
    width //= 1 + f.gated
    return produce(lambda sink: run_epilogue(stash, steps, sink), want, tokens, width, dtype, stash.data.device, found)


def sum_partials(jobs: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    sums, programs = [], 0
    for partials, dtype in jobs:
        parts, width = partials.shape
        sums.append(Sum(partials, torch.empty((width,), dtype=dtype, device=partials.device), Count(parts), width))
        programs += ceil_div(width, _SUM_TILE[1])
    sum_partials_kernel(jobs[0][0].get_device(), programs, Options(), tuple(sums), *_SUM_TILE)
    return [job.total for job in sums]
