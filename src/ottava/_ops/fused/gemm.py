"""Each GEMM with its epilogue: in one kernel of ours where that applies, or else cuBLAS and then one pass."""

from functools import partial

import torch
from torch import Tensor

from ottava._kernels.epilogue import Epilogue
from ottava._kernels.sink import Sink
from ottava._ops.fused import cublas, few_rows, hopper, weights
from ottava._ops.fused.outputs import Result, needs_amax_first, new_amax, new_compressed_stash, produce, tile_for
from ottava._ops.fused.tiles import PRECISIONS, activate, activation_steps, cast, one_pass, run_epilogue
from ottava._ops.twins.gemm import Keep
from ottava._records import BLOCK, Accumulate, Activation, Dropout, Forms, Matrix, Stash, Want


def gemm(
    a: Matrix,
    b: Matrix,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    steps = Epilogue("linear", bias, dropout, residual, precision=PRECISIONS[dtype])
    more_steps = dropout is not None or residual is not None
    if few_rows.serves(a, b, dtype, more_steps):
        y = torch.empty(a.data.shape[0], b.data.shape[0], dtype=dtype, device=a.data.device)
        few_rows.run_gemm(a, b, steps, Sink(y))
        return y
    b = _matching(a, b)
    # With nothing to fuse, cuBLAS is as fast in 16 bits. In FP8 ours is a little faster, and cheaper to launch.
    worthwhile = more_steps or (a.scales is not None and hopper.fills_the_chip(a, b))
    if worthwhile and hopper.serves(a, b, dtype, accumulate):
        y = torch.empty(a.data.shape[0], b.data.shape[0], dtype=dtype, device=a.data.device)
        hopper.run_gemm(a, b, steps, Sink(y))
    elif more_steps or (bias is not None and not cublas.takes_bias(a, dtype)):
        product = cublas.product(a, b, dtype, hopper.promotes(a, accumulate))
        y = torch.empty_like(product)
        run_epilogue(tile_for(None), Stash(product), steps, Sink(y))
    else:
        y = cublas.product(a, b, dtype, hopper.promotes(a, accumulate), bias)
    return y


def gemm_activate(
    a: Matrix,
    b: Matrix,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None,
    f: Activation,
    want: Want,
    keep: Keep,
) -> tuple[Forms, Stash | None]:
    halves, device = 1 + f.gated, a.data.device
    tokens, width = a.data.shape[0], b.data.shape[0] // halves
    compressed = new_compressed_stash(tokens, width, halves, device) if keep == "compressed" else None
    found, few = None, few_rows.serves(a, b, dtype, has_steps=True)
    b = b if few else _matching(a, b)
    if not (few or hopper.serves_activation(a, b, dtype, accumulate)):
        plain = Stash(gemm(a, b, dtype, accumulate, bias))
    elif needs_amax_first(want.cast):
        plain, found = Stash(a.data.new_empty((tokens, halves * width), dtype=dtype)), new_amax(device)
        hopper.run_gemm(a, b, activation_steps(f, dtype, bias, plain), Sink(amax=found))
    else:
        stash = Stash(a.data.new_empty((tokens, halves * width), dtype=dtype)) if keep == "plain" else compressed
        launch = partial((few_rows if few else hopper).run_gemm, a, b, activation_steps(f, dtype, bias, stash))
        return produce(launch, hopper.SUM_ROWS, Result(tokens, width, dtype, device), want), stash
    return activate(plain, dtype, f, want, compressed, found), plain if keep == "plain" else compressed


def gemm_activate_backward(
    a: Matrix, b: Matrix, dtype: torch.dtype, accumulate: Accumulate, f: Activation, stash: Stash, want: Want
) -> Forms:
    tokens, width = stash.data.shape
    result = Result(tokens, width, dtype, stash.data.device)
    steps = Epilogue("backward", None, None, None, f, stash, PRECISIONS[dtype])
    if hopper.serves_activation(a, b, dtype, accumulate):
        if not needs_amax_first(want.cast):
            return produce(partial(hopper.run_gemm, a, b, steps), hopper.SUM_ROWS, result, want)
        grad, found = torch.empty(tokens, width, dtype=dtype, device=result.device), new_amax(result.device)
        hopper.run_gemm(a, b, steps, Sink(grad, amax=found))
        return cast(grad, dtype, want, found=found)
    product = Stash(gemm(a, b, dtype, accumulate))
    if (
        want.cast is not None and want.cast.block and f.gated and width // 2 % BLOCK
    ):  # A block would straddle the halves.
        grad = torch.empty(tokens, width, dtype=dtype, device=result.device)
        run_epilogue(tile_for(None), product, steps, Sink(grad))
        return cast(grad, dtype, want)
    return one_pass(product, steps, result, want)


def _matching(a: Matrix, b: Matrix) -> Matrix:
    """Tensor cores cannot multiply FP8 by high precision."""
    return Matrix(weights.widen(b, a.data.dtype)) if a.scales is None and b.scales is not None else b
