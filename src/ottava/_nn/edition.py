"""Tell cheaply whether a module's attributes are as they were."""

from typing import Any

from torch import nn


class Editioned(nn.Module):
    """`_edition` is a new object after each change of an attribute, other than from one parameter to another."""

    _edition: object

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        is_swap = isinstance(value, nn.Parameter) and own.get("_parameters", {}).get(name) is not None
        if not is_swap and (name not in own or own[name] is not value):  # Trainers call `train()` at every step.
            own["_edition"] = object()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.__dict__["_edition"] = object()
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._edition = object()
