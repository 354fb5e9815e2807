"""What our own modules and converted ones share: scaling state, and weights that may be stored in FP8."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ottava._core import torch_internals
from ottava._core.tensors import is_under_megatron_fsdp
from ottava._scaling import extra_state
from ottava._scaling.extra_state import SavedScales
from ottava._scaling.plan import GemmPlan, Plan
from ottava._scaling.state import ModuleScaling
from ottava._weights import stored
from ottava._weights.weight import Weight, is_stored, weight_of


class Scaled(nn.Module):
    """A module with scaling state, whether it is one of Ottava's own or a converted one."""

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

    @torch_internals.hidden_from_checkpoint
    def _plan(self, x: Tensor, weight: Tensor, is_first_microbatch: bool | None = None) -> Plan:
        """Returns the plan of a call on `x`. `weight` is any one of the module's weights."""
        if is_first_microbatch is not None and self._is_under_fsdp(weight):
            is_first_microbatch = None  # FSDP frees the weights, so no FP8 copy of them may be cached.
        return self._scaling.plan(
            x.device, x.shape[:-1].numel(), is_first_microbatch, is_stored(weight), self._length(x)
        )

    def _length(self, x: Tensor) -> int | None:
        """Returns the length of the sequences in an input, or None if the module cannot know its layout."""
        return None

    def _weight(self, plan: GemmPlan, parameters: Sequence[Tensor], overwrite_main_grad: bool | None = None) -> Weight:
        """Returns the weight that has these parameters as its rows, as a block takes it in this call."""
        return weight_of(parameters, plan.casts.weight, self._is_under_fsdp(parameters[0]), overwrite_main_grad)

    def _is_under_fsdp(self, weight: Tensor) -> bool:
        """Returns whether PyTorch's or Megatron's FSDP manages the module. `weight` is any one of its weights."""
        return torch_internals.is_fully_sharded(self) or is_under_megatron_fsdp(weight)

    def _parameter_device(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with stored.moved_apart(self, fn):
            super()._apply(fn, recurse)
        self._scaling.move(self._parameter_device())
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        stored.save(self, destination, prefix)

    def _decoded(self, state: Any) -> SavedScales | None:
        """Returns the scales in an `_extra_state`."""
        return extra_state.decode(state)

    def _check_saved(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raises ValueError for any scales that would fail to load."""
        for name, parameter in self.named_parameters(recurse=False):
            stored.saved_weight(state_dict, prefix + name, parameter.dtype)
        try:
            self._scaling.check(self._decoded(state_dict.get(prefix + "_extra_state")))
        except ValueError as error:
            raise ValueError(f"{error} Its key is {prefix}_extra_state.") from error

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        check_saved_scales(self, state_dict, prefix)
        stored.prepare_load(self, state_dict, prefix, metadata.get("assign_to_params_buffers", False))
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


def check_saved_scales(root: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Raises ValueError if any module under `root` would fail to load its scales."""
    for name, module in root.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(module, Scaled):
            module._check_saved(state_dict, name and f"{name}.")
