"""`delay_wgrad_compute`: backward leaves the GEMM for a weight's gradient until the trainer asks for it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._core.operands import Wgrad
from ottava._weights.main_grad import add_to_main_grads, main_grad_of


class DeferredWgrads:
    """The GEMMs that backward passes have left, oldest first, for each of a module's weights."""

    def __init__(self, weights: int) -> None:
        self._waiting: list[deque[Any]] = [deque() for _ in range(weights)]
        self.hooks: list[Callable[[], Any]] = []

    def add(self, index: int, parameters: Sequence[Tensor], overwrite: bool | None, gemm: Wgrad) -> None:
        """Keeps the GEMM for the weight that has these parameters as its rows. `overwrite` is as for `weight_of`."""
        self._waiting[index].append((parameters, overwrite, gemm))

    @torch.no_grad()
    def run_oldest(self) -> None:
        """Runs the GEMMs of one backward pass, adds their results to the gradients, and calls the hooks."""
        for parameters, overwrite, gemm in [waiting.popleft() for waiting in self._waiting if waiting]:
            if overwrite is None:
                grads = gemm(None).split(list(map(len, parameters)))
            else:
                grads = add_to_main_grads(parameters, gemm(main_grad_of(parameters, overwrite)), overwrite)
            for parameter, grad in zip(parameters, grads, strict=True):
                if grad is not None and parameter.requires_grad:
                    parameter.grad = grad.to(parameter.dtype) if parameter.grad is None else parameter.grad.add_(grad)
        for hook in self.hooks:
            hook()

    def __reduce__(self) -> tuple[Any, ...]:
        return DeferredWgrads, (len(self._waiting),)
