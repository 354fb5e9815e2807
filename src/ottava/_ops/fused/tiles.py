"""The operations that take one pass over a matrix in memory."""

from functools import partial

import torch
from torch import Tensor

from ottava._kernels.epilogue import NO_STASH, Epilogue, epilogue_kernel, gate_backward_kernel
from ottava._kernels.launch import Const, Count, Options
from ottava._kernels.sink import Sink
from ottava._kernels.sums import Sum, sum_partials_kernel
from ottava._ops.fused.outputs import Result, Tile, new_sums, produce, tile_for
from ottava._ops.twins.quantize import Jobs
from ottava._records import STASH_GROUP, Activation, Dropout, Forms, Stash, Want, ceil_div

PRECISIONS = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
_SUM_TILE = Const(128), Const(32)
_SUM_JOBS = 4  # The most that a block has. Fewer are padded, so that one instance serves every block.


def run_epilogue(tile: Tile, source: Stash, steps: Epilogue, sink: Sink) -> None:
    (tokens, width), device = source.data.shape, source.data.get_device()
    if steps.kind == "gate":
        width //= 2
    programs, arguments = tile.programs(tokens, width), (steps, sink, Count(tokens), width, *tile.arguments)
    if steps.kind == "backward" and steps.activation.gated and sink.scaling == "strips" and tile.options.gluon:
        gate_backward_kernel(device, programs, tile.options._replace(registers=128), source.data, *arguments)
    else:
        epilogue_kernel(device, programs, tile.options, source, *arguments)


def one_pass(source: Stash, steps: Epilogue, result: Result, want: Want, found: Tensor | None = None) -> Forms:
    gated = steps.activation is not None and steps.activation.gated
    tile = tile_for(want.cast, halved=gated)
    if steps.kind != "backward" and steps.stash.scales is not None and tile.columns > STASH_GROUP:
        tile = tile._replace(options=tile.options._replace(gluon=False))  # Gluon compresses one group at a time.
    return produce(partial(run_epilogue, tile, source, steps), tile.rows, result, want, found)


def cast(
    x: Tensor, dtype: torch.dtype, want: Want, dropout: Dropout | None = None, found: Tensor | None = None
) -> Forms:
    tokens, width = x.shape
    if want.cast is not None or dropout is not None:
        return one_pass(Stash(x), Epilogue(dropout=dropout), Result(tokens, width, dtype, x.device), want, found)
    sums = None
    if want.sums:
        tile = tile_for(None)
        sums = new_sums(tokens, width, tile.rows, x.device)
        run_epilogue(tile, Stash(x), Epilogue(), Sink(sums=sums))
    return Forms.plain(x if x.dtype == dtype else x.to(dtype), want, sums)


def activation_steps(f: Activation, dtype: torch.dtype, bias: Tensor | None, stash: Stash | None) -> Epilogue:
    return Epilogue("gate" if f.gated else "activate", bias, None, None, f, stash or NO_STASH, PRECISIONS[dtype])


def activate(
    stash: Stash, dtype: torch.dtype, f: Activation, want: Want, copy: Stash | None = None, found: Tensor | None = None
) -> Forms:
    """Also writes its input to `copy`, if given."""
    tokens, width = stash.data.shape
    result = Result(tokens, width // (1 + f.gated), dtype, stash.data.device)
    return one_pass(stash, activation_steps(f, dtype, None, copy), result, want, found)


def sum_partials(jobs: Jobs) -> list[Tensor]:
    sums, totals, programs = new_totals(jobs, _SUM_TILE[1])
    sum_partials_kernel(jobs[0][0].get_device(), programs, Options(), sums, *_SUM_TILE)
    return totals


def new_totals(jobs: Jobs, columns: int) -> tuple[tuple[Sum, ...], list[Tensor], int]:
    """A kernel's argument, the totals that it will write, and how many programs take so many `columns` each."""
    totals = [torch.empty(part.shape[1], dtype=dtype, device=part.device) for part, dtype in jobs]
    sums = [Sum(part, total, Count(len(part)), len(total)) for (part, _), total in zip(jobs, totals, strict=True)]
    idle = [sums[0]._replace(width=0)] * (_SUM_JOBS - len(sums)) if sums else []
    return (*sums, *idle), totals, sum([ceil_div(len(total), columns) for total in totals])
