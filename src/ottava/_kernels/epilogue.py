"""What happens to a tile between a GEMM and the sink. The same steps run alone on a matrix in memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from ottava._kernels.activations import activate, activate_backward, gate, gate_backward
from ottava._kernels.dropout import drop
from ottava._kernels.launch import Kernel
from ottava._kernels.sink import Sink, close_sink, emit, expand, get_stash, no_peaks, open_sink, put_stash
from ottava._kernels.window import Window, get, get_vector, half, own_window, patch_layout, zero_below
from ottava._records import Stash

# Not None, because Triton 3.6 cannot ask `is None` of a tuple that holds a None.
NO_STASH = Stash(None)  # type: ignore[arg-type]


class Epilogue(NamedTuple):
    """The steps, by `kind`. A step whose field is None is left out.

    linear           bias, dropout, residual. With a bias, the sink takes plain rows only
    activate, gate   bias, write `stash`, activation. `gate` takes a tile from each half of its input
    backward         multiply by the derivative of the activation at `stash`. If that is gated, there are two results
    """

    kind: str = "linear"
    bias: Any = None
    dropout: Any = None
    residual: Any = None
    activation: Any = None
    stash: Any = NO_STASH
    precision: str = "float32"  # The block's compute type. An activation's input is rounded to it.


@triton.jit
def fetch(steps: Epilogue, at: Window) -> tuple[tl.tensor, ...]:
    """Start every load that `finish` needs for this window, so that a caller can do so ahead of time."""
    fetched = ()
    if steps.kind == "backward":
        if steps.activation.gated:
            fetched = get_stash(steps.stash, half(at, 0)) + get_stash(steps.stash, half(at, 1))
        else:
            fetched = get_stash(steps.stash, at)
    elif steps.bias is not None:
        if steps.kind == "gate":
            fetched = get_vector(steps.bias, half(at, 0)), get_vector(steps.bias, half(at, 1))
        else:
            fetched = (get_vector(steps.bias, at),)
    if steps.residual is not None:
        fetched = fetched + (get(steps.residual, at),)
    return fetched


@triton.jit
def _preactivation(steps: Epilogue, at: Window, tile: tl.tensor, fetched: tl.tuple, WHICH: tl.constexpr) -> tl.tensor:
    if steps.bias is not None:
        tile += fetched[WHICH].to(tl.float32)
    if steps.precision == "bfloat16":
        tile = tile.to(tl.bfloat16).to(tl.float32)
    elif steps.precision == "float16":
        tile = tile.to(tl.float16).to(tl.float32)
    if steps.stash.data is not None:
        put_stash(steps.stash, at, tile)
    return tile


@triton.jit
def _gate_gradients(steps: Epilogue, tile: tl.tensor, fetched: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    a, b = expand(fetched[: len(fetched) // 2]), expand(fetched[len(fetched) // 2 :])
    return gate_backward(steps.activation, a, b, tile, steps.precision == "bfloat16")


@triton.jit
def finish(
    steps: Epilogue, sink: Sink, at: Window, tiles: tl.tuple, fetched: tl.tuple, scale: tl.tensor, peaks: tl.tensor
) -> tl.tensor:
    """Take an FP32 tile, or for `gate` one from each half, through the steps and into the sink."""
    COARSE: tl.constexpr = steps.precision == "bfloat16"
    tile = tiles[0]
    if steps.kind == "linear":
        if steps.bias is not None:
            tile += fetched[0].to(tl.float32)
        if steps.dropout is not None:
            tile = drop(steps.dropout, at, tile)
        if steps.residual is not None:
            tile += fetched[len(fetched) - 1].to(tl.float32)
    elif steps.kind == "activate":
        tile = activate(steps.activation, _preactivation(steps, at, tile, fetched, 0), COARSE)
    elif steps.kind == "gate":
        a = _preactivation(steps, half(at, 0), tile, fetched, 0)
        tile = gate(steps.activation, a, _preactivation(steps, half(at, 1), tiles[1], fetched, 1), COARSE)
    elif steps.activation.gated:
        grad_a, tile = _gate_gradients(steps, tile, fetched)
        peaks = emit(sink, half(at, 0), grad_a, scale, peaks)
        at = half(at, 1)
    else:
        tile = activate_backward(steps.activation, expand(fetched), tile, COARSE)
    if steps.bias is not None and steps.kind != "linear":
        tile = zero_below(at, tile)
    return emit(sink, at, tile, scale, peaks)


@Kernel
def epilogue_kernel(
    source: Stash,
    steps: Epilogue,
    sink: Sink,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Casts, transposes, amaxes, activations and their gradients. `width` is that of one half, if there are two."""
    at = own_window(tokens, width, ROWS, COLUMNS, WARPS)
    if steps.kind == "gate":
        tiles = expand(get_stash(source, half(at, 0))), expand(get_stash(source, half(at, 1)))
    else:
        tiles = (expand(get_stash(source, at)),)
    close_sink(sink, finish(steps, sink, at, tiles, fetch(steps, at), open_sink(sink), no_peaks(at)))


@Kernel
def gate_backward_kernel(
    source: tl.tensor,
    steps: Epilogue,
    sink: Sink,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """A gated `backward` in Gluon, whose second result waits in shared memory while the first goes to the sink.

    With both results of a 128 x 128 tile in its registers, a program would have a processor to itself, and so leave
    memory idle while it computes.
    """
    at = own_window(tokens, width, ROWS, COLUMNS, WARPS)
    tile, second = _gate_gradients(steps, get(source, at).to(tl.float32), fetch(steps, at))
    waiting = gl.allocate_shared_memory(tl.float32, [ROWS, COLUMNS], gl.SwizzledSharedLayout(4, 8, 2, [1, 0]), second)
    scale = open_sink(sink)
    peaks = emit(sink, half(at, 0), tile, scale, no_peaks(at))
    close_sink(sink, emit(sink, half(at, 1), waiting.load(patch_layout(ROWS, COLUMNS, WARPS)), scale, peaks))
