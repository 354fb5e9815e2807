"""`a @ b.T` and what follows it. These always sum in FP32, whatever `accumulate` allows."""

from typing import Literal

import torch
from torch import Tensor

from ottava._ops.twins import activations
from ottava._ops.twins.dropout import drop
from ottava._ops.twins.quantize import compress, deliver, dequantize, expand
from ottava._ops.twins.weights import widen
from ottava._records import Accumulate, Activation, Dropout, Forms, Matrix, Stash, Want
from ottava._torch_internals import no_autocast

Keep = Literal["nothing", "plain", "compressed"]


def gemm(
    a: Matrix,
    b: Matrix,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + dropout(a @ b.T + bias)`. If `a` is in high precision, `b` may still be FP8."""
    y = _product(a, b, bias)
    if dropout is not None:
        y = drop(y, dropout)
    return (y if residual is None else y + residual).to(dtype)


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
    """`f(a @ b.T + bias)`, and the input of `f` as `keep` says."""
    stash = Stash(_product(a, b, bias).to(dtype))
    result = activate(stash, dtype, f, want)
    if keep == "compressed":
        return result, compress(stash.data.float(), 1 + f.gated)
    return result, stash if keep == "plain" else None


def activate(stash: Stash, dtype: torch.dtype, f: Activation, want: Want) -> Forms:
    """The result of `gemm_activate` again, from what it kept."""
    return deliver(activations.apply(f, expand(stash, 1 + f.gated).to(dtype).float()), dtype, want)


def gemm_activate_backward(
    a: Matrix, b: Matrix, dtype: torch.dtype, accumulate: Accumulate, f: Activation, stash: Stash, want: Want
) -> Forms:
    """The gradient of the input of `f`, given `a @ b.T` as that of its output."""
    return deliver(activations.backward(f, expand(stash, 1 + f.gated), _product(a, b)), dtype, want)


def _product(a: Matrix, b: Matrix, bias: Tensor | None = None) -> Tensor:
    with no_autocast():
        native = a.scales is None and a.data.is_cuda  # A GPU without our kernels still has its 16-bit tensor cores.
        y = (a.data @ _native(b, a.data.dtype).t()).float() if native else dequantize(a) @ dequantize(b).t()
    return y if bias is None else y + bias


def _native(b: Matrix, dtype: torch.dtype) -> Tensor:
    return b.data if b.scales is None else widen(b, dtype)
