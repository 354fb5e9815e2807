"""What happens to a tile between a GEMM and the sink. The same steps run alone on a matrix in memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._kernels.activations import activate, activate_backward, gate, gate_backward
from ottava._kernels.dropout import drop
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, emit, get_stash, open_sink, put_stash
from ottava._kernels.window import Window, get, get_vector, halves, window_at, zero_past_end
from ottava._records import Stash


# Not None, because Triton 3.6 cannot ask `is None` of a tuple that holds a None.
NO_STASH = Stash(None)  # type: ignore[arg-type]


class Epilogue(NamedTuple):
    """The steps, by `kind`. A step whose field is None is left out.

    linear           bias, dropout, residual
    activate, gate   bias, write `stash`, activation. `gate` takes a tile from each half of its input
    backward         multiply by the derivative of the activation at `stash`
    """

    kind: str = "linear"
    bias: Any = None
    dropout: Any = None
    residual: Any = None
    activation: Any = None
    stash: Any = NO_STASH
    precision: str = "float32"  # The block's compute type. An activation's input is rounded to it.


@triton.jit
def _preactivation(steps: Epilogue, at: Window, tile: tl.tensor) -> tl.tensor:
    if steps.bias is not None:
        tile = zero_past_end(tile + get_vector(steps.bias, at, tile.shape[1]), at)
    if steps.precision == "bfloat16":
        tile = tile.to(tl.bfloat16).to(tl.float32)
    elif steps.precision == "float16":
        tile = tile.to(tl.float16).to(tl.float32)
    if steps.stash.data is not None:
        put_stash(steps.stash, at, tile)
    return tile


@triton.jit
def finish(steps: Epilogue, sink: Sink, at: Window, tile: tl.tensor, scale: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    """Take a tile through any kind of epilogue but `gate`, into the sink."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    COARSE: tl.constexpr = steps.precision == "bfloat16"
    if steps.kind == "linear":
        if steps.bias is not None:
            tile = zero_past_end(tile + get_vector(steps.bias, at, COLUMNS), at)
        if steps.dropout is not None:
            tile = drop(steps.dropout, at, tile)
        if steps.residual is not None:
            tile += get(steps.residual, at, ROWS, COLUMNS)
        return emit(sink, at, tile, scale, peaks)
    elif steps.kind == "activate":
        return emit(sink, at, activate(steps.activation, _preactivation(steps, at, tile), COARSE), scale, peaks)
    elif steps.activation.gated:
        first, second = halves(at)
        a, b = get_stash(steps.stash, first, ROWS, COLUMNS), get_stash(steps.stash, second, ROWS, COLUMNS)
        grad_a, grad_b = gate_backward(steps.activation, a, b, tile, COARSE)
        return emit(sink, second, grad_b, scale, emit(sink, first, grad_a, scale, peaks))
    else:
        x = get_stash(steps.stash, at, ROWS, COLUMNS)
        return emit(sink, at, activate_backward(steps.activation, x, tile, COARSE), scale, peaks)


@triton.jit
def finish_gate(
    steps: Epilogue, sink: Sink, at: Window, a: tl.tensor, b: tl.tensor, scale: tl.tensor, peaks: tl.tensor
) -> tl.tensor:
    first, second = halves(at)
    a, b = _preactivation(steps, first, a), _preactivation(steps, second, b)
    return emit(sink, at, gate(steps.activation, a, b, steps.precision == "bfloat16"), scale, peaks)


@Kernel
def epilogue_kernel(
    source: Stash,
    steps: Epilogue,
    sink: Sink,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Casts, transposes, amaxes, activations and their gradients. `width` is that of one half, if there are two."""
    across = tl.cdiv(width, COLUMNS)
    at = window_at(tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS, tokens, width, width)
    scale, peaks = open_sink(sink), tl.zeros((ROWS,), tl.float32)
    if steps.kind == "gate":
        first, second = halves(at)
        a, b = get_stash(source, first, ROWS, COLUMNS), get_stash(source, second, ROWS, COLUMNS)
        peaks = finish_gate(steps, sink, at, a, b, scale, peaks)
    else:
        peaks = finish(steps, sink, at, get_stash(source, at, ROWS, COLUMNS), scale, peaks)
    close_sink(sink, peaks)
