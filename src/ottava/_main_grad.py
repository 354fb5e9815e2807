"""`fuse_wgrad_accumulation`: a weight's gradient goes into its `main_grad`, without being rounded to its own dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class MainGrad(NamedTuple):
    """The parameters whose rows make up one weight. A padded weight is padded in each of its `sections`."""

    parameters: Sequence[Any]
    overwrite: bool
    sections: int = 1

    @property
    def dtype(self) -> torch.dtype:
        """Some trainers make `main_grad` only after the forward pass."""
        return getattr(getattr(self.parameters[0], "main_grad", None), "dtype", torch.float32)

    def take(self, grad: Tensor | None) -> Tensor | None:
        """Returns what autograd should get: nothing, or zeros for a trainer whose hook must still fire."""
        if grad is None:
            return None
        heights, first = [len(parameter) for parameter in self.parameters], self.parameters[0]
        unpadded = grad.unflatten(0, (self.sections, -1))[:, : sum(heights) // self.sections, : first.shape[1]]
        for parameter, part in zip(self.parameters, unpadded.flatten(0, 1).split(heights), strict=True):
            if parameter.requires_grad:
                self._accumulate(parameter, part)
        return torch.zeros_like(grad, dtype=first.dtype) if hasattr(first, "grad_added_to_main_grad") else None

    def _accumulate(self, parameter: Any, grad: Tensor) -> None:
        target = getattr(parameter, "main_grad", None)
        if not isinstance(target, Tensor) or target.shape != grad.shape:
            raise RuntimeError(
                f"fuse_wgrad_accumulation needs weight.main_grad, a tensor of shape {list(grad.shape)}. "
                "Set it to torch.zeros_like(weight, dtype=torch.float32)"
            )
        if self.overwrite or getattr(parameter, "overwrite_main_grad", False):
            target.copy_(grad)
        else:
            target.add_(grad)
        mark_added(parameter)


def mark_added(parameter: Any) -> None:
    if hasattr(parameter, "grad_added_to_main_grad"):
        parameter.grad_added_to_main_grad = True
