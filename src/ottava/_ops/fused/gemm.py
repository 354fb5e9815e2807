"""Each GEMM with its epilogue: in one Triton kernel where that applies, or else cuBLAS and then one pass."""

from functools import partial

import torch
from torch import Tensor

from ottava._kernels.epilogue import Epilogue
from ottava._kernels.sink import Sink
from ottava._ops.fused import cublas, hopper
from ottava._ops.fused.outputs import needs_amax_first, new_amax, new_compressed_stash, produce
from ottava._ops.fused.tiles import PRECISIONS, activate, activation_steps, cast, run_epilogue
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
    more_steps = dropout is not None or residual is not None
    # With nothing to fuse, cuBLAS is the faster in 16 bits. In FP8 the two are level, and ours is cheaper to launch.
    if hopper.serves(a, b, dtype, accumulate) and (
        more_steps or (a.scales is not None and hopper.fills_the_chip(a, b))
    ):
        y = torch.empty((a.data.shape[0], b.data.shape[0]), dtype=dtype, device=a.data.device)
        hopper.run_gemm(
            a, b, accumulate, Epilogue("linear", bias, dropout, residual, precision=PRECISIONS[dtype]), Sink(y)
        )
    elif more_steps or (bias is not None and not cublas.takes_bias(a, dtype)):
        y = cublas.product(a, b, dtype, hopper.is_deep(a, accumulate))
        run_epilogue(Stash(y), Epilogue("linear", bias, dropout, residual), Sink(y))
    else:
        y = cublas.product(a, b, dtype, hopper.is_deep(a, accumulate), bias)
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
    found = None
    if not hopper.serves(a, b, dtype, accumulate):
        plain = Stash(gemm(a, b, dtype, accumulate, bias))
    elif needs_amax_first(want.cast):
        plain, found = Stash(a.data.new_empty((tokens, halves * width), dtype=dtype)), new_amax(device)
        hopper.run_gemm(a, b, accumulate, activation_steps(f, dtype, bias, plain), Sink(amax=found))
    else:
        stash = Stash(a.data.new_empty((tokens, halves * width), dtype=dtype)) if keep == "plain" else compressed
        launch = partial(hopper.run_gemm, a, b, accumulate, activation_steps(f, dtype, bias, stash))
        return produce(launch, want, tokens, width, dtype, device), stash
    return activate(plain, dtype, f, want, compressed, found), plain if keep == "plain" else compressed


def gemm_activate_backward(
    a: Matrix, b: Matrix, dtype: torch.dtype, accumulate: Accumulate, f: Activation, stash: Stash, want: Want
) -> Forms:
    (tokens, width), device = stash.data.shape, stash.data.device
    half_width = width // 2 if f.gated else 0
    steps = Epilogue("backward", None, None, None, f, stash, PRECISIONS[dtype])
    if not hopper.serves(a, b, dtype, accumulate):
        launch = partial(run_epilogue, Stash(gemm(a, b, dtype, accumulate)), steps)
        if want.cast is not None and want.cast.block and half_width % BLOCK:  # A block would straddle the halves.
            plain = produce(launch, Want(), tokens, width, dtype, device).rows
            assert plain is not None
            return cast(plain.data, dtype, want)
        return produce(launch, want, tokens, width, dtype, device)
    if not needs_amax_first(want.cast):
        return produce(
            partial(hopper.run_gemm, a, b, accumulate, steps),
            want,
            tokens,
            width,
            dtype,
            device,
            sum_rows=hopper.sum_rows(),
        )
    grad, found = torch.empty((tokens, width), dtype=dtype, device=device), new_amax(device)
    hopper.run_gemm(a, b, accumulate, steps, Sink(grad, amax=found))
    return cast(grad, dtype, want, found=found)
