"""The operations that take one pass over a matrix in memory."""

from functools import partial

import torch
from torch import Tensor

from ottava._core.operands import PREACT_GROUP, Outputs, OutputSpec, SavedPreact
from ottava._core.sizes import ceil_div
from ottava._core.specs import Activation, Dropout
from ottava._kernels.common.epilogue import NO_PREACT, Epilogue, epilogue_kernel, gate_backward_kernel
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.sums import Sum, sum_partials_kernel
from ottava._ops.cuda.outputs import Result, Tile, new_sums, produce, tile_for
from ottava._ops.interface import SumJobs
from ottava._runtime.launch import Const, Count, Options

PRECISIONS = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
_SUM_TILE = Const(128), Const(32)
_SUM_JOBS = 4  # The most that a block has. Fewer are padded, so that one instance serves every block.


def launch_epilogue(tile: Tile, source: SavedPreact, epilogue: Epilogue, out: QuantOutput) -> None:
    """Launches the kernel that applies `epilogue` to a matrix in memory."""
    (tokens, width), device = source.data.shape, source.data.get_device()
    if epilogue.kind == "gate":
        width //= 2
    programs, arguments = tile.programs(tokens, width), (epilogue, out, Count(tokens), width, *tile.arguments)
    if epilogue.kind == "backward" and epilogue.activation.gated and out.scaling == "1x128" and tile.options.gluon:
        gate_backward_kernel(device, programs, tile.options._replace(registers=128), source.data, *arguments)
    else:
        epilogue_kernel(device, programs, tile.options, source, *arguments)


def one_pass(source: SavedPreact, epilogue: Epilogue, result: Result, spec: OutputSpec) -> Outputs:
    """Returns the outputs of `epilogue` applied to a matrix in memory."""
    gated = epilogue.activation is not None and epilogue.activation.gated
    tile = tile_for(spec.cast, halved=gated)
    if epilogue.kind != "backward" and epilogue.preact.scales is not None and tile.columns > PREACT_GROUP:
        tile = tile._replace(options=tile.options._replace(gluon=False))  # Gluon compresses one group at a time.
    return produce(partial(launch_epilogue, tile, source, epilogue), tile.rows, result, spec)


def cast(x: Tensor, dtype: torch.dtype, spec: OutputSpec, dropout: Dropout | None = None) -> Outputs:
    tokens, width = x.shape
    if spec.cast is not None or dropout is not None:
        return one_pass(SavedPreact(x), Epilogue(dropout=dropout), Result(tokens, width, dtype, x.device), spec)
    sums = None
    if spec.sums:
        tile = tile_for(None)
        sums = new_sums(tokens, width, tile.rows, x.device)
        launch_epilogue(tile, SavedPreact(x), Epilogue(), QuantOutput(sums=sums))
    return Outputs.unquantized(x if x.dtype == dtype else x.to(dtype), spec, sums)


def activation_epilogue(
    f: Activation, dtype: torch.dtype, bias: Tensor | None, preact: SavedPreact | None, addend: Tensor | None = None
) -> Epilogue:
    return Epilogue("gate" if f.gated else "activate", bias, None, addend, f, preact or NO_PREACT, PRECISIONS[dtype])


def activate(
    preact: SavedPreact, dtype: torch.dtype, f: Activation, spec: OutputSpec, copy: SavedPreact | None = None
) -> Outputs:
    """Returns the outputs of `f(preact)`. It also writes its input to `copy`, if that is given."""
    tokens, width = preact.data.shape
    result = Result(tokens, width // (1 + f.gated), dtype, preact.data.device)
    return one_pass(preact, activation_epilogue(f, dtype, None, copy), result, spec)


def activate_backward(grad: Tensor, f: Activation, preact: SavedPreact) -> Tensor:
    result = torch.empty(preact.data.shape, dtype=grad.dtype, device=grad.device)
    epilogue = Epilogue("backward", None, None, None, f, preact, PRECISIONS[grad.dtype])
    launch_epilogue(tile_for(None), SavedPreact(grad), epilogue, QuantOutput(result))
    return result


def sum_partials(jobs: SumJobs) -> list[Tensor]:
    sums, totals, programs = new_totals(jobs, _SUM_TILE[1])
    sum_partials_kernel(jobs[0][0].get_device(), programs, Options(), sums, *_SUM_TILE)
    return totals


def new_totals(jobs: SumJobs, columns: int) -> tuple[tuple[Sum, ...], list[Tensor], int]:
    """Returns a kernel's argument for these jobs, the totals that it will write, and its number of programs."""
    totals = [torch.empty(part.shape[1], dtype=dtype, device=part.device) for part, dtype in jobs]
    sums = [Sum(part, total, Count(len(part)), len(total)) for (part, _), total in zip(jobs, totals, strict=True)]
    idle = [sums[0]._replace(width=0)] * (_SUM_JOBS - len(sums)) if sums else []
    return (*sums, *idle), totals, sum([ceil_div(len(total), columns) for total in totals])
