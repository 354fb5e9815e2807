"""A language model's output head, which a fused loss calls later than the model did: for its logits, or in backward."""

from typing import Any

import torch
from torch import Tensor, nn

from ottava._convert import adapters
from ottava._core import torch_internals
from ottava._core.tensors import is_dtensor, is_partitioned
from ottava._nn import fusion

_SHARDERS = ("torch.distributed.fsdp.", "deepspeed.")  # Their hooks gather a weight for each call of its module.


class Head:
    """An output head as it was during one call of its model."""

    def __init__(self, module: Any, autocast: torch.dtype | None) -> None:
        self.module, self.autocast = module, autocast
        self.is_stale = False  # Whether backward has begun, after which an optimizer may have changed the weights.
        self._parameters = _unsharded_parameters(module)
        self._state = self._current_state()

    def __call__(self, hidden: Tensor) -> Tensor:
        """Returns what the head would have given during that call, or raises if it has changed since."""
        self.require_unchanged()
        if self.has_same_parameters():
            return self.module(hidden)
        return torch.func.functional_call(self.module, self._parameters, hidden)

    def has_same_parameters(self) -> bool:
        """Returns whether the module holds the tensors of that call, which is not so after a `functional_call`."""
        now = dict(self.module.named_parameters())
        return all(now.get(name) is x for name, x in self._parameters.items())

    def require_unchanged(self) -> None:
        """Raises if the weights have been written to, or the adapters switched, since the model's call."""
        if self._current_state() != self._state:
            raise RuntimeError(
                "The weights or the adapters of the output head have changed since the model was called, and a fused "
                "loss needs them again. Run backward, and read any logits, before the change"
            )

    def _current_state(self) -> list[Any]:
        """Returns what a write to the weights, a swap of their `.data` or a switch of adapters would change."""
        parameters = self._parameters.values()
        addresses = [x.data_ptr() for x in parameters if type(x) in (Tensor, nn.Parameter)]
        # PEFT's `ParamWrapper` raises its weight's version in every call, without changing a value.
        versions = [] if adapters.is_param_wrapper(self.module) else map(torch_internals.version, parameters)
        return [*versions, *addresses, *adapters.adapter_settings(self.module)]


def _unsharded_parameters(head: nn.Module) -> dict[str, Tensor]:
    """Returns a head's parameters, or none if it is sharded or offloaded, because they then move in every step."""
    is_moved = torch_internals.is_fully_sharded(head) or sharding_hooks(head) or "forward" in vars(head)
    return {name: x for name, x in head.named_parameters() if not (is_moved or is_partitioned(x))}


def obstacle(head: nn.Module) -> str:
    """Returns why the results of this head cannot be deferred, or an empty string if they can."""
    if not hasattr(head, "out_features"):
        return "its head is wrapped in a module that does not say how wide it is"
    sharding = sharding_hooks(head)
    if is_dtensor(getattr(head, "weight", None)) and not sharding:
        return "its head is split among ranks"
    has_others = sharding and (len(sharding) < len(torch_internals.hooks_of(head)) or "forward" in vars(head))
    if has_others or any(map(sharding_hooks, torch_internals.descendants(head))):
        return "its head is sharded, and has other hooks or sharded parts"
    return ""


def sharding_hooks(module: nn.Module) -> list[Any]:
    """Returns the hooks by which FSDP or ZeRO-3 gathers a module's weights."""
    hooks = torch_internals.hooks_of(module)
    return [hook for hook in hooks if getattr(getattr(hook, "func", hook), "__module__", "").startswith(_SHARDERS)]


def is_linear(head: nn.Module) -> bool:
    """Returns whether the head computes `F.linear` and nothing else, once any sharded weight has been gathered."""
    if sharding_hooks(head):
        return type(head).forward is nn.Linear.forward
    return fusion.can_fuse(fusion.LayerParts([fusion.Child("lm_head", head, nn.Linear)]))
