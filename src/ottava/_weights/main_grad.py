"""`fuse_wgrad_accumulation`: a weight's gradient goes into its `main_grad`, without being rounded to its own dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._core import torch_internals


def main_grad_proxy(parameters: Sequence[Tensor], overwrite: bool) -> Tensor:
    """Returns a tensor without memory that stands for the weight which has these parameters as its rows.

    It has the dtype of their `main_grad`. Its gradient is added to that, or with `overwrite` replaces it.
    """
    return _IntoMainGrad.apply(overwrite, *parameters)


class _IntoMainGrad(torch_internals.Function):
    @staticmethod
    def forward(ctx: Any, overwrite: bool, *parameters: Any) -> Tensor:
        ctx.overwrite, ctx.parameters, first = overwrite, parameters, parameters[0]
        # Some trainers make `main_grad` only after the forward pass.
        dtype = getattr(getattr(first, "main_grad", None), "dtype", torch.float32)
        return torch.empty((), dtype=dtype, device=first.device).expand(sum(map(len, parameters)), first.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Gives autograd nothing, or zeros for a trainer whose hook on the parameter must still fire."""
        results: list[Tensor | None] = [None]
        for parameter, part in zip(ctx.parameters, grad.split(list(map(len, ctx.parameters))), strict=True):
            if parameter.requires_grad:
                _accumulate(parameter, part, ctx.overwrite)
            is_hooked = parameter.requires_grad and hasattr(parameter, "grad_added_to_main_grad")
            results.append(torch.zeros_like(part, dtype=parameter.dtype) if is_hooked else None)
        return tuple(results)


def _accumulate(parameter: Any, grad: Tensor, overwrite: bool) -> None:
    target = getattr(parameter, "main_grad", None)
    if not isinstance(target, Tensor) or target.shape != grad.shape:
        raise RuntimeError(
            f"fuse_wgrad_accumulation needs weight.main_grad, a tensor of shape {list(grad.shape)}. "
            "Set it to torch.zeros_like(weight, dtype=torch.float32)"
        )
    if overwrite or getattr(parameter, "overwrite_main_grad", False):
        target.copy_(grad)
    else:
        target.add_(grad)
    mark_added(parameter)


def mark_added(parameter: Any) -> None:
    """Tells a trainer such as Megatron that the parameter's `main_grad` has its gradient."""
    if hasattr(parameter, "grad_added_to_main_grad"):
        parameter.grad_added_to_main_grad = True
