"""A differentiable backward for the blocks of a converted model, for `create_graph=True` and for batched gradients.

A forward pass cannot know that one will be asked for, so it keeps nothing more than usual. The block is instead written
out again in plain PyTorch, on the values that it did keep, and autograd differentiates that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import _device, _torch_internals
from ottava._autograd import saving
from ottava._autograd.steps import Kept, kept_columns
from ottava._ops.twins.quantize import dequantize
from ottava._records import Cast


class _Inputs(NamedTuple):
    """A block's tensor arguments. The first has no memory, only its place in the graph."""

    tensors: Sequence[Any]
    versions: list[int | None]


def allow(y: Tensor, x: Tensor, *others: Tensor | None) -> Tensor:
    """Lets the block that made `y` from these tensor arguments be differentiated twice, and returns `y`."""
    if (node := y.grad_fn) is not None:
        alias = _torch_internals.graph_alias(x)
        alias.data = x.new_empty(0)
        node.plain_inputs = _Inputs((alias, *others), _versions(others))  # type: ignore[attr-defined]
    return y


def is_needed(ctx: Any, grad: Tensor) -> bool:
    """Returns whether this backward pass must run in plain PyTorch, and can."""
    if getattr(ctx, "plain_inputs", None) is None:
        return False
    if torch.is_grad_enabled() or _torch_internals.is_traced() or _torch_internals.is_batched(grad):
        return True
    if not _torch_internals.graph_is_retained():
        ctx.plain_inputs = None
    return False


def saved_tensors(ctx: Any) -> Sequence[Any]:
    """Returns what the block's forward pass kept."""
    saved = saving.restore(ctx)
    return saved if getattr(ctx, "views", None) is None else ctx.views.of(saved)


def input_values(cast: Cast | None, kept: Kept, shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns a GEMM's input as far as it was kept. If it was not, no gradient depends on it, and zeros serve."""
    if kept.source is not None:
        return kept.source.view(shape)
    if (columns := kept_columns(cast, kept)) is None:
        return like.new_zeros(shape)
    tokens = torch.Size(shape[:-1]).numel()
    return dequantize(columns)[:, :tokens].t().to(like.dtype).reshape(shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear` in the dtype of `x`."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def gradients(ctx: Any, formula: Callable[..., Tensor], x: Tensor, grad: Tensor) -> list[Tensor | None]:
    """Returns the gradients of the arguments of `formula`, which is the block. `x` has the first one's values."""
    (alias, *others), versions = ctx.plain_inputs
    if _versions(others) != versions:
        raise RuntimeError("A parameter that is needed for a gradient has been modified by an inplace operation")
    if any(gemm.input is not None for gemm in getattr(ctx, "gemms", ())):
        _device.warn_once("A backward pass with create_graph=True or with batched gradients runs in high precision.")
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), _torch_internals.no_autocast():
        alias.data = x.detach()
        # New nodes, so that a weight which also made `x` is not counted on that path too.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in (alias, *others)]
        learned = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        found = iter(torch.autograd.grad(formula(*inputs), learned, grad, create_graph=differentiable))
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in inputs]


def _versions(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [_torch_internals.version(tensor) for tensor in tensors if tensor is not None]
