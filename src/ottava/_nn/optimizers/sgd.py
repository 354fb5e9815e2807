"""`FusedSGD`, which is PyTorch's SGD with Transformer Engine's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from ottava._core import torch_internals


class FusedSGD(torch.optim.SGD):
    """SGD with momentum. With `wd_after_momentum`, the weight decay stays out of the momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad((self.set_grad_none if set_to_none is None else set_to_none) is not False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._step_group(parameters, group)
        return loss

    @torch.no_grad()
    def _step_group(self, parameters: list[Any], group: dict[str, Any]) -> None:
        options = {name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay", "nesterov")}
        if self.wd_after_momentum:
            torch_internals.multiply_in_place(parameters, 1 - group["lr"] * group["weight_decay"])
            options["weight_decay"] = 0.0
        buffers = [self.state[p].get("momentum_buffer") for p in parameters]
        sgd(parameters, [p.grad for p in parameters], buffers, maximize=False, **options)
        for p, buffer in zip(parameters, buffers, strict=True):
            if buffer is not None:
                self.state[p]["momentum_buffer"] = buffer

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: vars(self)[name] for name in ("wd_after_momentum", "set_grad_none")}
