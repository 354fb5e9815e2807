"""What our own modules and converted ones share: scaling state, and weights that may be stored in FP8."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ottava import _extra_state, _torch_internals
from ottava._fp8_weight import Fp8Weight
from ottava._nn import stored
from ottava._nn.compiled import Compilable
from ottava._scaling.plan import Plan
from ottava._scaling.state import ModuleScaling


class Scaled(nn.Module):
    """A module with GEMMs that can run in FP8."""

    _scaling: ModuleScaling

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """Under delayed scaling, `["scaling_fwd"]` and `["scaling_bwd"]` have the live `scale` and `amax_history`."""
        return self._scaling.meta

    @property
    def fp8(self) -> bool:
        """Whether the latest forward rounded its inputs to FP8."""
        latest = self._scaling.latest
        return latest is not None and latest.recipe is not None

    @_torch_internals.hidden_from_checkpoint
    def _plan(self, x: Tensor, weight: Tensor, is_first_microbatch: bool | None = None) -> Plan:
        call = x.device, x.shape[:-1].numel()
        if _torch_internals.is_fully_sharded(self):
            return self._scaling.plan(*call, None)._replace(sharded=True)
        return self._scaling.plan(*call, is_first_microbatch, stored=type(weight) is Fp8Weight)

    def _home(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with stored.moved_apart(self, fn):
            super()._apply(fn, recurse)
        self._scaling.move(self._home())
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        stored.save(self, destination, prefix)

    def _check_saved(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raise ValueError for any scales that would fail to load."""
        for name, parameter in self.named_parameters(recurse=False):
            stored.saved_weight(state_dict, prefix + name, parameter.dtype)
        try:
            self._scaling.check(_extra_state.decode(state_dict.get(prefix + "_extra_state")))
        except ValueError as error:
            raise ValueError(f"{error} Its key is {prefix}_extra_state.") from error

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        _check_all(self, state_dict, prefix)
        stored.prepare_load(self, state_dict, prefix, metadata.get("assign_to_params_buffers", False))
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


class Composite(Compilable):
    """A module that checks the state of all its children before it loads that of any."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _check_all(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_all(root: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    for name, module in root.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(module, Scaled):
            module._check_saved(state_dict, name and f"{name}.")
