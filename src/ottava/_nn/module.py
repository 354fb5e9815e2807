"""The base class of Ottava's modules: their parameters, their tensor parallelism and their `_extra_state`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from ottava._blocks.comm import ALONE, TensorParallel
from ottava._compile.trace import Compilable
from ottava._core.legacy import upgraded_module_state
from ottava._nn import checks
from ottava._nn.scaled import check_saved_scales
from ottava._runtime import hardware
from ottava._scaling import extra_state
from ottava._weights.fp8_weight import Fp8Weight

Device = torch.device | str | int | None
Initializer = Callable[[Tensor], Any]
_SHARED_RANDOMNESS = nullcontext()


class Module(Compilable):
    """A module whose state dict has an `_extra_state`, as each of Transformer Engine's does. Loading can do without."""

    tp_group: Any = None
    tp_size = 1
    sequence_parallel = False
    get_rng_state_tracker: Callable[[], Any] | None = None
    rng_tracker_name: str | None = None

    _is_sharded = False  # Whether it was built to share its weights among the ranks of `tp_group`.
    _marks: Mapping[str, dict[str, Any]] = MappingProxyType({})  # The attributes of each parameter that trainers read.
    _initializers: Mapping[str, Initializer] = MappingProxyType({})
    _config_version: object  # A new object after each change of an attribute, other than from one parameter to another.

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        is_swap = isinstance(value, nn.Parameter) and own.get("_parameters", {}).get(name) is not None
        if not is_swap and (name not in own or own[name] is not value):  # Trainers call `train()` at every step.
            own["_config_version"] = object()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.__dict__["_config_version"] = object()
        super().__delattr__(name)

    # Parameters

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initializes the module's own parameters. Those on the meta device move to the default one first."""
        if defer_init:
            return
        for name, initialize in self._initializers.items():
            parameter = getattr(self, name)
            if isinstance(parameter, Fp8Weight):
                self._reset_stored(parameter, initialize)
                continue
            if parameter.is_meta:
                data = torch.empty_like(parameter, device=hardware.default_device())
                parameter = nn.Parameter(data, parameter.requires_grad)
                setattr(self, name, parameter)
                self._put_marks()
            with torch.no_grad(), self._rank_rng():
                initialize(parameter)

    def _reset_stored(self, weight: Fp8Weight, initialize: Initializer) -> None:
        device = hardware.default_device() if weight.is_meta else weight.device
        data = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        with self._rank_rng():
            initialize(data)
        if weight.is_meta:
            weight.move_like(data)
        weight.detach().copy_(data)
        if weight.get_high_precision_init_val() is not None:
            weight._initial = data.cpu()

    def _add_parameter(
        self, name: str, shape: tuple[int, ...], initialize: Initializer, dtype: torch.dtype | None, device: Device
    ) -> None:
        checks.new_parameter(name, shape, dtype, initialize)
        data = torch.empty(shape, dtype=dtype, device=hardware.default_device() if device is None else device)
        if not data.is_meta:
            with self._rank_rng():
                initialize(data)
        self.register_parameter(name, nn.Parameter(data))
        self._initializers = {**self._initializers, name: initialize}

    def _reads_only_parameters(self) -> bool:
        return all(name in self._parameters for name in self._initializers)

    # Tensor parallelism

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives the process group to a module that was built with `tp_size` alone, and to those inside it."""
        for module in self.modules():
            if isinstance(module, Module) and module._parallel.size > 1:
                size = TensorParallel.of(tp_group, module.tp_size, False).size
                if size != module.tp_size:
                    raise ValueError(
                        f"The module was built with tp_size={module.tp_size}, but tp_group has {size} ranks"
                    )
                module.tp_group = tp_group

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """Gives the ranks that share each sequence to the attention inside this module. None turns that off."""
        for child in self.children():
            if isinstance(child, Module):
                child.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    @property
    def _parallel(self) -> TensorParallel:
        """The ranks among which its weights are shared."""
        if self.tp_size == 1 or not self._is_sharded:
            return ALONE
        return TensorParallel(self.tp_group, self.tp_size, bool(self.sequence_parallel))

    def _shard(
        self, wanted: bool, group: Any, size: int, sequence: bool | None, tracker: Callable[[], Any] | None
    ) -> TensorParallel:
        """Sets the module up for tensor parallelism if that is `wanted`, and returns its ranks."""
        parallel = TensorParallel.of(group, size, sequence) if wanted else ALONE
        self.tp_group, self.tp_size, self.sequence_parallel = parallel
        self._is_sharded, self.get_rng_state_tracker = bool(wanted), tracker
        return parallel

    def _rank_rng(self) -> AbstractContextManager[Any]:
        """Returns the context for what must differ between ranks: shards of a weight, and the dropout of heads."""
        if self.get_rng_state_tracker is None:
            return _SHARED_RANDOMNESS
        tracker = self.get_rng_state_tracker()
        return tracker.fork() if self.rng_tracker_name is None else tracker.fork(self.rng_tracker_name)

    def _mark_sharded(self, dim: int, *names: str) -> None:
        """Marks parameters as Megatron-LM marks those that are sharded along `dim`."""
        self._mark(names, tensor_model_parallel=True, partition_dim=dim, partition_stride=1)

    def _mark_replicated(self, *names: str) -> None:
        """Marks parameters of whose gradients, under sequence parallelism, each rank has only its own tokens' part."""
        if self._parallel.sequence:
            self._mark(names, sequence_parallel=True)

    def _mark(self, names: Iterable[str], **marks: Any) -> None:
        self._marks = {**self._marks, **{name: self._marks.get(name, {}) | marks for name in names}}
        self._put_marks()

    def _put_marks(self) -> None:
        """Puts the marks on the parameters. Those made by a copy, `to_empty` or an assigning load lack them.

        A trainer may have changed one, as Megatron does the stride of a gated weight, and that stays.
        """
        for name, marks in self._marks.items():
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter).update(marks | vars(parameter))

    # Moving, saving and loading

    def get_extra_state(self) -> Tensor:
        return extra_state.encode(None)

    def set_extra_state(self, state: Any) -> None:
        """Does nothing, because this module has no scales."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._put_marks()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(prefix + name in state_dict for name in self._parameters) or not self._parameters:
            state_dict.setdefault(prefix + "_extra_state", None)  # PyTorch passes its own copy of the dict.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._put_marks()

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state with its process group and its initializers in forms that can be copied and pickled."""
        state = super().__getstate__() | {"_initializers": _Initializers(self._initializers)}
        state.pop("_fusion", None)
        state["_ranks"] = TensorParallel(state.pop("tp_group", None), self.tp_size, self.sequence_parallel)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_module_state(state))
        self.tp_group, self.tp_size, self.sequence_parallel = self.__dict__.pop("_ranks")
        self._put_marks()


class Composite(Module):
    """A module that is made of others. It has no `_extra_state`, and checks all of theirs before it loads any."""

    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        check_saved_scales(self, state_dict, prefix)
        super(Module, self)._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Initializers(dict[str, Initializer]):
    """Initializers that are copied whole, but pickled without those that have no importable name, such as lambdas."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Initializer]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: _lost if _is_local(f) else f for name, f in self.items()},)


def _is_local(function: Initializer) -> bool:
    parts = (function.func, *function.args) if isinstance(function, partial) else (function,)
    return any(
        _is_local(part) if isinstance(part, partial) else "<" in getattr(part, "__qualname__", "") for part in parts
    )


def _lost(weight: Tensor) -> None:
    raise RuntimeError("This module was pickled without its init_method, which was a local function")


def gain_initializer(zero_centered_gamma: bool) -> Initializer:
    """Returns the initializer that gives a norm a gain of one."""
    return nn.init.zeros_ if zero_centered_gamma else nn.init.ones_
