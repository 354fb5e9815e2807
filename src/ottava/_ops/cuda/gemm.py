"""Each GEMM with its epilogue: in one kernel of ours where that applies, or else cuBLAS and then one pass."""

from functools import partial

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.formats import BLOCK
from ottava._core.operands import Accumulate, MainGrad, Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.specs import Activation, Dropout
from ottava._kernels.common.epilogue import Epilogue
from ottava._kernels.common.output import QuantOutput
from ottava._ops.cuda import blackwell, cublas, gemm_sm90, gemm_small_m, microscaling, weights
from ottava._ops.cuda.elementwise import (
    PRECISIONS,
    activate,
    activate_backward,
    activation_epilogue,
    cast,
    launch_epilogue,
    one_pass,
)
from ottava._ops.cuda.grouped import sm90 as grouped_sm90
from ottava._ops.cuda.outputs import Result, amax_pass, needs_amax_first, new_compressed_preact, produce, tile_for
from ottava._ops.interface import SavePreact
from ottava._runtime import hardware
from ottava._runtime.replay.recording import one_step


def gemm(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    epilogue = Epilogue("linear", bias, dropout, residual, precision=PRECISIONS[dtype])
    if a.is_microscaled:
        return _microscaled_gemm(a, b, dtype, epilogue)
    has_epilogue = dropout is not None or residual is not None
    if gemm_small_m.serves(a, b, dtype, has_epilogue):
        y = torch.empty(a.data.shape[0], b.data.shape[0], dtype=dtype, device=a.data.device)
        gemm_small_m.run_gemm(a, b, epilogue, QuantOutput(y))
        return y
    b = _matching(a, b)
    # With nothing to fuse, cuBLAS is as fast in 16 bits. In FP8 ours is a little faster, and cheaper to launch.
    worthwhile = has_epilogue or a.per_row or (a.scales is not None and gemm_sm90.fills_the_chip(a, b))
    if worthwhile and gemm_sm90.serves(a, b, dtype, accumulate):
        y = torch.empty(a.data.shape[0], b.data.shape[0], dtype=dtype, device=a.data.device)
        gemm_sm90.run_gemm(a, b, epilogue, QuantOutput(y))
    elif has_epilogue or (bias is not None and not cublas.takes_bias(a, dtype)):
        product = cublas.product(a, b, dtype, gemm_sm90.promotes(a, accumulate))
        y = torch.empty_like(product)
        launch_epilogue(tile_for(None), SavedPreact(product), epilogue, QuantOutput(y))
    else:
        y = cublas.product(a, b, dtype, gemm_sm90.promotes(a, accumulate), bias)
    return y


def gemm_into(a: Operand, b: Operand, accumulate: Accumulate, into: MainGrad) -> None:
    is_whole = len(into.parts) == 1
    if is_whole and cublas.can_add_product(a, b, into.parts[0]):
        cublas.add_product(a, b, into.parts[0], into.overwrite, gemm_sm90.promotes(a, accumulate))
    elif is_whole and into.dtype == torch.float32 and gemm_sm90.fills_the_chip(a, b) and grouped_sm90.serves(a, b):
        grouped_sm90.wgrad_into(a, b, into)
    else:
        if is_whole and a.format is not None and not a.is_microscaled and not hardware.has_scaled_addmm():
            warn_once(
                "Some FP8 weight gradients are added to main_grad after their GEMM, which is slower, because this "
                "PyTorch has no scaled_addmm_."
            )
        one_step(partial(_add, into.overwrite), gemm(a, b, into.dtype, accumulate), *into.parts)


def _add(overwrite: bool, product: Tensor, *parts: Tensor) -> None:
    MainGrad(parts, overwrite).add(product)


def _microscaled_gemm(a: Operand, b: Operand, dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
    """Runs on Blackwell's tensor cores, or else multiplies the same values in BF16."""
    steps = epilogue.bias, epilogue.dropout, epilogue.residual
    if blackwell.serves(a, b):
        product = blackwell.product(a, b, dtype)
    else:
        a, b = microscaling.unpack(a), microscaling.unpack(b)
        elements = Operand(a.data), Operand(b.data)
        if dtype == torch.bfloat16 and a.scales is None:
            return gemm(a, b, dtype, "fast", *steps)
        if dtype == torch.bfloat16 and gemm_sm90.serves(*elements, dtype, "fast"):
            y = torch.empty(len(a.data), len(b.data), dtype=dtype, device=a.data.device)
            gemm_sm90.run_gemm(a, b, epilogue, QuantOutput(y))
            return y
        product = cublas.product(*elements, torch.float32, promote=True)
        if a.scales is not None and b.scales is not None:
            product = product * (a.scales[0] * b.scales[0])
    if all(step is None for step in steps):
        return product.to(dtype)
    y = torch.empty_like(product, dtype=dtype)
    launch_epilogue(tile_for(None), SavedPreact(product), epilogue, QuantOutput(y))
    return y


def gemm_activate(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None,
    f: Activation,
    spec: OutputSpec,
    save: SavePreact,
    addend: Tensor | None = None,
) -> tuple[Outputs, SavedPreact | None]:
    halves, device = 1 + f.gated, a.data.device
    tokens, width = a.data.shape[0], b.data.shape[0] // halves
    compressed = new_compressed_preact(tokens, width, halves, device) if save == "compressed" else None
    is_small_m = gemm_small_m.serves(a, b, dtype, has_epilogue=True)
    b = b if is_small_m else _matching(a, b)
    fits_one_box = not f.gated or b.data.stride(1) == 1  # TMA loads a gate's two halves together, by rows.
    is_fused = addend is None if is_small_m else fits_one_box and gemm_sm90.serves_activation(a, b, dtype, accumulate)
    if not is_fused:
        plain = SavedPreact(gemm(a, b, dtype, accumulate, bias, residual=addend))
    elif needs_amax_first(spec.cast):
        plain = SavedPreact(a.data.new_empty((tokens, halves * width), dtype=dtype))
        out, amax = amax_pass(spec.cast, tokens, device)
        gemm_sm90.run_gemm(a, b, activation_epilogue(f, dtype, bias, plain, addend), out)
        spec = spec.knowing(amax)
    else:
        preact = SavedPreact(a.data.new_empty((tokens, halves * width), dtype=dtype)) if save == "plain" else compressed
        launch = partial(
            (gemm_small_m if is_small_m else gemm_sm90).run_gemm,
            a,
            b,
            activation_epilogue(f, dtype, bias, preact, addend),
        )
        return produce(launch, gemm_sm90.SUM_ROWS, Result(tokens, width, dtype, device), spec), preact
    return activate(plain, dtype, f, spec, compressed), plain if save == "plain" else compressed


def gemm_activate_backward(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    accumulate: Accumulate,
    f: Activation,
    preact: SavedPreact,
    spec: OutputSpec,
    addend: Tensor | None = None,
) -> Outputs:
    tokens, width = preact.data.shape
    result = Result(tokens, width, dtype, preact.data.device)
    epilogue = Epilogue("backward", None, None, None, f, preact, PRECISIONS[dtype])
    if gemm_sm90.serves_activation(a, b, dtype, accumulate):
        epilogue = epilogue._replace(residual=addend)
        if not needs_amax_first(spec.cast):
            return produce(partial(gemm_sm90.run_gemm, a, b, epilogue), gemm_sm90.SUM_ROWS, result, spec)
        grad = torch.empty(tokens, width, dtype=dtype, device=result.device)
        out, amax = amax_pass(spec.cast, tokens, result.device)
        gemm_sm90.run_gemm(a, b, epilogue, out._replace(rowwise=grad))
        return cast(grad, dtype, spec.knowing(amax))
    product = gemm(a, b, dtype, accumulate, residual=addend)
    if spec.block and f.gated and width // 2 % BLOCK:  # A block would straddle the halves.
        return cast(activate_backward(product, f, preact), dtype, spec)
    return one_pass(SavedPreact(product), epilogue, result, spec)


def _matching(a: Operand, b: Operand) -> Operand:
    """Returns `b`, widened if `a` is in high precision. Tensor cores cannot multiply that by FP8."""
    return Operand(weights.widen(b, a.data.dtype)) if a.scales is None and b.scales is not None else b
