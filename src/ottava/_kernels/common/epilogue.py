"""The epilogue: what happens to a tile between a GEMM and its output. It also runs alone, on a matrix in memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from ottava._core.operands import SavedPreact
from ottava._kernels.common.activations import activate, activate_backward, gate, gate_backward
from ottava._kernels.common.dropout import drop
from ottava._kernels.common.output import (
    QuantOutput,
    expand,
    load_preact,
    load_scale,
    store_amax,
    store_preact,
    write_output,
    zero_amax,
)
from ottava._kernels.common.tile import TileCoords, half, load_tile, load_vector, patch_layout, program_tile, zero_below
from ottava._runtime.launch import Kernel

# Not None, because Triton 3.6 cannot ask `is None` of a tuple that holds a None.
NO_PREACT = SavedPreact(None)  # type: ignore[arg-type]


class Epilogue(NamedTuple):
    """The steps of an epilogue, by `kind`. A step whose field is None is left out.

    linear           Bias, dropout, residual. With a bias, the output must be rowwise and in high precision.
    activate, gate   Bias, store `preact`, activation. `gate` takes a tile from each half of its input.
    backward         Multiply by the activation's derivative at `preact`. A gated activation gives two results.

    In the last three, a residual is added first.
    """

    kind: str = "linear"
    bias: Any = None
    dropout: Any = None
    residual: Any = None
    activation: Any = None
    preact: Any = NO_PREACT
    precision: str = "float32"  # The block's compute type. An activation's input is rounded to it.


@triton.jit
def load_inputs(epilogue: Epilogue, coords: TileCoords) -> tuple[tl.tensor, ...]:
    """Starts every load that `apply_epilogue` needs for this tile, so that a caller can do so ahead of time."""
    inputs = ()
    if epilogue.kind == "backward":
        if epilogue.activation.gated:
            inputs = load_preact(epilogue.preact, half(coords, 0)) + load_preact(epilogue.preact, half(coords, 1))
        else:
            inputs = load_preact(epilogue.preact, coords)
    elif epilogue.bias is not None:
        if epilogue.kind == "gate":
            inputs = load_vector(epilogue.bias, half(coords, 0)), load_vector(epilogue.bias, half(coords, 1))
        else:
            inputs = (load_vector(epilogue.bias, coords),)
    if epilogue.residual is not None:
        if epilogue.kind == "gate":
            inputs = inputs + (
                load_tile(epilogue.residual, half(coords, 0)),
                load_tile(epilogue.residual, half(coords, 1)),
            )
        else:
            inputs = inputs + (load_tile(epilogue.residual, coords),)
    return inputs


@triton.jit
def _preactivation(
    epilogue: Epilogue, coords: TileCoords, tile: tl.tensor, inputs: tl.tuple, WHICH: tl.constexpr
) -> tl.tensor:
    """Returns the activation's input, with its bias and rounded to the compute type, and stores it if it is wanted."""
    if epilogue.bias is not None:
        tile += inputs[WHICH].to(tl.float32)
    if epilogue.residual is not None:
        tile += inputs[len(inputs) - (2 if epilogue.kind == "gate" else 1) + WHICH].to(tl.float32)
    if epilogue.precision == "bfloat16":
        tile = tile.to(tl.bfloat16).to(tl.float32)
    elif epilogue.precision == "float16":
        tile = tile.to(tl.float16).to(tl.float32)
    if epilogue.preact.data is not None:
        store_preact(epilogue.preact, coords, tile)
    return tile


@triton.jit
def _gate_gradients(epilogue: Epilogue, tile: tl.tensor, inputs: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    EACH: tl.constexpr = 1 if epilogue.preact.scales is None else 2
    a, b = expand(inputs[:EACH]), expand(inputs[EACH : 2 * EACH])
    return gate_backward(epilogue.activation, a, b, tile, epilogue.precision == "bfloat16")


@triton.jit
def apply_epilogue(
    epilogue: Epilogue,
    out: QuantOutput,
    coords: TileCoords,
    tiles: tl.tuple,
    inputs: tl.tuple,
    scale: tl.tensor,
    row_amax: tl.tensor,
) -> tl.tensor:
    """Takes an FP32 tile, or for `gate` one from each half, through the epilogue and writes it.

    Returns `row_amax` updated.
    """
    COARSE: tl.constexpr = epilogue.precision == "bfloat16"
    tile = tiles[0]
    if epilogue.kind == "backward" and epilogue.residual is not None:
        tile += inputs[len(inputs) - 1].to(tl.float32)
    if epilogue.kind == "linear":
        if epilogue.bias is not None:
            tile += inputs[0].to(tl.float32)
        if epilogue.dropout is not None:
            tile = drop(epilogue.dropout, coords, tile)
        if epilogue.residual is not None:
            tile += inputs[len(inputs) - 1].to(tl.float32)
    elif epilogue.kind == "activate":
        tile = activate(epilogue.activation, _preactivation(epilogue, coords, tile, inputs, 0), COARSE)
    elif epilogue.kind == "gate":
        a = _preactivation(epilogue, half(coords, 0), tile, inputs, 0)
        tile = gate(epilogue.activation, a, _preactivation(epilogue, half(coords, 1), tiles[1], inputs, 1), COARSE)
    elif epilogue.activation.gated:
        grad_a, tile = _gate_gradients(epilogue, tile, inputs)
        row_amax = write_output(out, half(coords, 0), grad_a, scale, row_amax)
        coords = half(coords, 1)
    else:
        tile = activate_backward(
            epilogue.activation, expand(inputs[: 1 if epilogue.preact.scales is None else 2]), tile, COARSE
        )
    if epilogue.bias is not None and epilogue.kind != "linear":
        tile = zero_below(coords, tile)
    return write_output(out, coords, tile, scale, row_amax)


@Kernel
def epilogue_kernel(
    source: SavedPreact,
    epilogue: Epilogue,
    out: QuantOutput,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Applies an epilogue to a matrix in memory.

    With no steps, this is the cast, transpose and amax kernel. `width` is that of one half, if there are two.
    """
    coords = program_tile(tokens, width, ROWS, COLUMNS, WARPS)
    if epilogue.kind == "gate":
        tiles = expand(load_preact(source, half(coords, 0))), expand(load_preact(source, half(coords, 1)))
    else:
        tiles = (expand(load_preact(source, coords)),)
    store_amax(
        out,
        apply_epilogue(epilogue, out, coords, tiles, load_inputs(epilogue, coords), load_scale(out), zero_amax(coords)),
    )


@Kernel
def gate_backward_kernel(
    source: tl.tensor,
    epilogue: Epilogue,
    out: QuantOutput,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Runs a gated `backward` in Gluon, with its second result in shared memory while the first is written.

    With both results of a 128 x 128 tile in its registers, a program would have an SM to itself, and so leave
    memory idle while it computes.
    """
    coords = program_tile(tokens, width, ROWS, COLUMNS, WARPS)
    tile, second = _gate_gradients(epilogue, load_tile(source, coords).to(tl.float32), load_inputs(epilogue, coords))
    waiting = gl.allocate_shared_memory(tl.float32, [ROWS, COLUMNS], gl.SwizzledSharedLayout(4, 8, 2, [1, 0]), second)
    scale = load_scale(out)
    row_amax = write_output(out, half(coords, 0), tile, scale, zero_amax(coords))
    store_amax(
        out, write_output(out, half(coords, 1), waiting.load(patch_layout(ROWS, COLUMNS, WARPS)), scale, row_amax)
    )
