"""The GEMMs and their epilogues. These always sum in FP32, whatever `accumulate` allows."""

import torch
from torch import Tensor

from ottava._core.operands import Accumulate, MainGrad, Operand, Outputs, OutputSpec, SavedPreact
from ottava._core.specs import Activation, Dropout
from ottava._core.torch_internals import no_autocast
from ottava._ops.interface import SavePreact
from ottava._ops.reference import activations
from ottava._ops.reference.dropout import drop
from ottava._ops.reference.quantize import compress, dequantize, expand, outputs_of
from ottava._ops.reference.weights import widen


def gemm(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    accumulate: Accumulate,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns `residual + dropout(a @ b.T + bias)`."""
    y = _product(a, b, bias)
    if dropout is not None:
        y = drop(y, dropout)
    return (y if residual is None else y + residual).to(dtype)


def gemm_into(a: Operand, b: Operand, accumulate: Accumulate, into: MainGrad) -> None:
    into.add(gemm(a, b, into.dtype, accumulate))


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
    """Returns the outputs of `f(a @ b.T + bias + addend)`, and the input of `f` as `save` asks."""
    preact = SavedPreact(gemm(a, b, dtype, accumulate, bias, residual=addend))
    result = activate(preact, dtype, f, spec)
    if save == "compressed":
        return result, compress(preact.data.float(), 1 + f.gated)
    return result, preact if save == "plain" else None


def activate(preact: SavedPreact, dtype: torch.dtype, f: Activation, spec: OutputSpec) -> Outputs:
    """Returns the outputs of `gemm_activate` again, from what it saved."""
    return outputs_of(activations.apply(f, expand(preact, 1 + f.gated).to(dtype).float()), dtype, spec)


def activate_backward(grad: Tensor, f: Activation, preact: SavedPreact) -> Tensor:
    """Returns the gradient of the input of `f`, given that of its result."""
    return activations.backward(f, expand(preact, 1 + f.gated), grad.float()).to(grad.dtype)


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
    """Returns the outputs of the gradient of the input of `f`, given `a @ b.T + addend` as that of its result."""
    return outputs_of(activations.backward(f, expand(preact, 1 + f.gated), _product(a, b, addend)), dtype, spec)


def _product(a: Operand, b: Operand, bias: Tensor | None = None) -> Tensor:
    with no_autocast():
        native = a.scales is None and a.data.is_cuda  # A GPU without our kernels still has its 16-bit tensor cores.
        y = (a.data @ _native(b, a.data.dtype).t()).float() if native else dequantize(a) @ dequantize(b).t()
    return y if bias is None else y + bias


def _native(b: Operand, dtype: torch.dtype) -> Tensor:
    return b.data if b.scales is None else widen(b, dtype)
