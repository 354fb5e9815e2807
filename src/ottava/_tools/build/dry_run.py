"""Runs a model on the CPU with no arithmetic, to see what it would launch.

Its tensors have real shapes, strides and addresses, but are never written, so the system gives them no memory. Meta
tensors would not do: `torch.autocast` does not apply to them, and they have no alignment.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ottava._core import torch_internals


@contextmanager
def dry_run() -> Iterator[None]:
    with _NoArithmetic(), _FusedAttention():
        yield


class _NoArithmetic(torch_internals.WatchOperators):
    """While an operator mode is on, blocks also run without replay."""

    def __init__(self) -> None:
        super().__init__(lambda *_: None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch_internals.only_allocates(func) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.overloadpacket.__name__.endswith("_"):
            return args[0]
        if torch.Tag.data_dependent_output in func.tags:  # As `item` is.
            return 0
        leaves, structure = torch_internals.flatten((args, kwargs))
        args, kwargs = torch_internals.unflatten([_on("meta", leaf) for leaf in leaves], structure)
        leaves, structure = torch_internals.flatten(func(*args, **kwargs))
        return torch_internals.unflatten([_on("cpu", leaf) for leaf in leaves], structure)


def _on(device: str, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=device)
    return torch.device(device) if isinstance(leaf, torch.device) else leaf


class _FusedAttention(TorchFunctionMode):
    """On the CPU, attention may allocate every score, and lays its gradients out in ways that a GPU does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return _Attention.apply(*args[:3])
        return func(*args, **(kwargs or {}))


class _Attention(torch.autograd.Function):
    """As in cuDNN and flash attention, each result is dense, with its dimensions in the order of the input's."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))
