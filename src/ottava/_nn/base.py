"""What the modules share: parameters, scaling state, and `_extra_state`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ottava import _autograd, _device, _extra_state
from ottava._fp8_weight import Fp8Weight
from ottava._main_grad import MainGrad
from ottava._nn import checks
from ottava._nn.compiled import Compilable
from ottava._nn.edition import Editioned
from ottava._nn.parallel import Parallel
from ottava._nn.scaled import Scaled
from ottava._records import Norm
from ottava._scaling.plan import Plan
from ottava._scaling.state import ModuleScaling
from ottava._scaling.storage import current_storage

Device = torch.device | str | int | None
Initializer = Callable[[Tensor], Any]


def normal(weight: Tensor) -> None:
    nn.init.normal_(weight, std=0.023)


class Module(Parallel, Editioned, Compilable):
    """A module whose state dict has an `_extra_state`, as each of Transformer Engine's does. Loading can do without."""

    def __init__(self) -> None:
        super().__init__()
        self._initializers: dict[str, Initializer] = {}

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialize the parameters. Those on the meta device move to the default one first."""
        if defer_init:
            return
        for name, initialize in self._initializers.items():
            parameter = getattr(self, name)
            if isinstance(parameter, Fp8Weight):
                self._reset_stored(name, parameter)
                continue
            if parameter.is_meta:
                data = torch.empty_like(parameter, device=_device.default_device())
                parameter = nn.Parameter(data, parameter.requires_grad)
                setattr(self, name, parameter)
                self._put_marks()
            with torch.no_grad(), self._own_randomness():
                initialize(parameter)

    def get_extra_state(self) -> Tensor:
        return _extra_state.encode(None)

    def set_extra_state(self, state: Any) -> None:
        """There is nothing here to restore."""

    def __getstate__(self) -> dict[str, Any]:
        """An initializer is often a lambda. That must not stop a module from being pickled."""
        return super().__getstate__() | {"_initializers": _Initializers(self._initializers)}

    def _reads_only_parameters(self) -> bool:
        return all(name in self._parameters for name in self._initializers)

    def _reset_stored(self, name: str, weight: Fp8Weight) -> None:
        device = _device.default_device() if weight.is_meta else weight.device
        data = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        with self._own_randomness():
            self._initializers[name](data)
        if weight.is_meta:
            weight.move_like(data)
        weight.detach().copy_(data)
        if weight.get_high_precision_init_val() is not None:
            weight._initial = data.cpu()

    def _add_parameter(
        self, name: str, shape: tuple[int, ...], initialize: Initializer, dtype: torch.dtype | None, device: Device
    ) -> None:
        checks.new_parameter(name, shape, dtype, initialize)
        data = torch.empty(shape, dtype=dtype, device=_device.default_device() if device is None else device)
        if not data.is_meta:
            with self._own_randomness():
                initialize(data)
        self.register_parameter(name, nn.Parameter(data))
        self._initializers[name] = initialize

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(prefix + name in state_dict for name in self._parameters) or not self._parameters:
            state_dict.setdefault(prefix + "_extra_state", None)  # PyTorch passes its own copy of the dict.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Initializers(dict[str, Initializer]):
    """Copied whole, but pickled without the functions that have no importable name."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Initializer]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: _lost if _is_local(f) else f for name, f in self.items()},)


def _is_local(function: Initializer) -> bool:
    return "<" in getattr(function.func if isinstance(function, partial) else function, "__qualname__", "")


def _lost(weight: Tensor) -> None:
    raise RuntimeError("This module was pickled without its init_method, which was a local function")


class GemmModule(Scaled, Module):
    """A module with GEMMs that can run in FP8, and perhaps a norm ahead of them."""

    fuse_wgrad_accumulation = return_layernorm_output = return_layernorm_output_gathered = False

    def __init__(self, gemms: int, name: str | None, fuse_wgrad_accumulation: bool) -> None:
        super().__init__()
        self.name, self.fuse_wgrad_accumulation = name, fuse_wgrad_accumulation
        self._scaling = ModuleScaling(gemms)

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Whether the module was built under `quantized_model_init`."""
        return any(isinstance(parameter, Fp8Weight) for parameter in self.parameters())

    def reset_parameters(self, defer_init: bool = False) -> None:
        super().reset_parameters(defer_init)
        if not defer_init:
            self._scaling.forget()

    def get_extra_state(self) -> Tensor:
        return _extra_state.encode(self._scaling.save())

    def set_extra_state(self, state: Any) -> None:
        self._scaling.load(_extra_state.decode(state), self._home())

    def _add_weight(
        self,
        name: str,
        shape: tuple[int, int],
        initialize: Initializer | None,
        dtype: torch.dtype | None,
        device: Device,
    ) -> None:
        self._add_parameter(name, shape, initialize or normal, dtype, device)
        if (storage := current_storage()) is not None:
            data = getattr(self, name).detach()
            weight: Any = nn.Parameter(Fp8Weight.of(data, storage.cast))
            if storage.keep_initial:
                weight._initial = data if data.is_meta else data.cpu()
            setattr(self, name, weight)

    def _entered(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor | None]:
        """What the GEMM reads when the norm cannot be fused with it, and the norm's output if that is returned."""
        whole = normalized = _autograd.normalize(x, norm)
        if self._parallel.size > 1:
            whole = self._parallel.enter(normalized)
        gathered = self.return_layernorm_output_gathered and self._parallel.sequence
        return whole, (whole if gathered else normalized) if self.return_layernorm_output else None

    def _shapes_of_results(self, x: Tensor, shape: Sequence[int], bias: int | None) -> list[Sequence[int]]:
        """As `results` arranges them. `bias` is the length of the one that is returned."""
        shapes = [shape] if bias is None else [shape, (bias,)]
        if self.return_layernorm_output:
            shapes.append(self._parallel.gathered(x.shape) if self.return_layernorm_output_gathered else x.shape)
        return shapes

    def _into_main_grads(self, plan: Plan, first_microbatch: bool | None, *weights: tuple[list[Tensor], int]) -> Plan:
        """Each GEMM's weight is given as its parameters and its number of sections."""
        targets = (MainGrad(parameters, bool(first_microbatch), sections) for parameters, sections in weights)
        return plan._replace(gemms=tuple(g._replace(main_grad=t) for g, t in zip(plan.gemms, targets, strict=True)))

    def _add_norm(
        self, width: int, eps: float, kind: str, zero_centered_gamma: bool, dtype: torch.dtype | None, device: Device
    ) -> None:
        checks.one_of("normalization", kind, ("LayerNorm", "RMSNorm"))
        self.eps = checks.not_negative("eps", eps)
        self.normalization, self.zero_centered_gamma = kind, zero_centered_gamma
        self._add_parameter("layer_norm_weight", (width,), gain_initializer(zero_centered_gamma), dtype, device)
        if kind == "LayerNorm":
            self._add_parameter("layer_norm_bias", (width,), nn.init.zeros_, dtype, device)
        else:
            self.register_parameter("layer_norm_bias", None)
        self._mark_replicated("layer_norm_weight", "layer_norm_bias")

    def _input_norm(self, width: int) -> Norm:
        weight: Any = self.layer_norm_weight
        bias: Any = self.layer_norm_bias
        checks.shaped("layer_norm_weight", weight, width)
        checks.shaped("layer_norm_bias", bias, width)
        return Norm(weight, bias, float(self.eps), self.normalization == "LayerNorm", bool(self.zero_centered_gamma))

    def _add_bias(self, name: str, width: int, wanted: bool, dtype: torch.dtype | None, device: Device) -> None:
        if wanted:
            self._add_parameter(name, (width,), nn.init.zeros_, dtype, device)
        else:  # As in Transformer Engine: an empty tensor, and not a parameter.
            setattr(self, name, torch.empty(0, dtype=dtype, device="cpu"))


def gain_initializer(zero_centered_gamma: bool) -> Initializer:
    return nn.init.zeros_ if zero_centered_gamma else nn.init.ones_


def results(output: Tensor, return_bias: bool, bias: Tensor | None, normalized: Tensor | None = None) -> Any:
    """`(output, bias, normalized)` without the absent ones, or `output` alone."""
    extras = [] if normalized is None else [normalized]
    if return_bias:
        extras.insert(0, output.new_empty(0) if bias is None else bias.to(output.dtype, copy=True))  # FSDP frees it.
    return (output, *extras) if extras else output
