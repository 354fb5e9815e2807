"""The base class of the modules that have GEMMs of their own, and perhaps a norm ahead of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ottava._blocks.comm import NO_COMM, Comm, gather_outside
from ottava._blocks.gemm import Affine
from ottava._blocks.norm import normalize
from ottava._core.specs import Norm
from ottava._core.tensors import joined
from ottava._nn import checks
from ottava._nn.module import Device, Initializer, Module, gain_initializer
from ottava._nn.scaled import Scaled
from ottava._scaling import extra_state
from ottava._scaling.model_init import current_storage
from ottava._scaling.plan import GemmPlan
from ottava._scaling.state import ModuleScaling
from ottava._weights.fp8_weight import Fp8Weight
from ottava._weights.weight import is_stored


def normal(weight: Tensor) -> None:
    """Fills a weight as Transformer Engine does by default."""
    nn.init.normal_(weight, std=0.023)


class GemmModule(Scaled, Module):
    """A module with GEMMs that can run in FP8, and perhaps a norm ahead of them."""

    fuse_wgrad_accumulation = return_layernorm_output = return_layernorm_output_gathered = False

    def __init__(self, gemms: int, name: str | None, fuse_wgrad_accumulation: bool, groups: int = 0) -> None:
        super().__init__()
        self.name, self.fuse_wgrad_accumulation = name, fuse_wgrad_accumulation
        self._scaling = ModuleScaling(gemms, groups=groups)

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Whether any of its weights is stored in FP8."""
        return any(map(is_stored, self.parameters()))

    def reset_parameters(self, defer_init: bool = False) -> None:
        super().reset_parameters(defer_init)
        if not defer_init:
            self._scaling.forget()

    def get_extra_state(self) -> Tensor:
        return extra_state.encode(self._scaling.save())

    def set_extra_state(self, state: Any) -> None:
        self._scaling.load(extra_state.decode(state), self._parameter_device())

    def _add_weight(
        self,
        name: str,
        shape: tuple[int, ...],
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

    def _add_bias(self, name: str, width: int, wanted: bool, dtype: torch.dtype | None, device: Device) -> None:
        if wanted:
            self._add_parameter(name, (width,), nn.init.zeros_, dtype, device)
        else:  # As in Transformer Engine: an empty tensor, and not a parameter.
            setattr(self, name, torch.empty(0, dtype=dtype, device="cpu"))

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
        """Returns the norm that `_add_norm` made, once its parameters are known to have this width."""
        weight: Any = self.layer_norm_weight
        bias: Any = self.layer_norm_bias
        checks.shaped("layer_norm_weight", weight, width)
        checks.shaped("layer_norm_bias", bias, width)
        return Norm(weight, bias, float(self.eps), self.normalization == "LayerNorm", bool(self.zero_centered_gamma))

    def _affine(
        self, plan: GemmPlan, weight: Sequence[Tensor], bias: Sequence[Tensor], is_first_microbatch: bool | None
    ) -> Affine:
        """Returns a linear map's parameters as a block takes them in this call."""
        overwrite = bool(is_first_microbatch) if self.fuse_wgrad_accumulation else None
        return Affine(self._weight(plan, weight, overwrite), tuple(bias))

    def _returned_norm(self, x: Tensor, norm: Norm | None, comm: Comm) -> tuple[Tensor, Comm]:
        """Returns the norm's output as `return_layernorm_output` asks for it, and the collectives that then remain."""
        normalized = normalize(x, norm)
        if not (self.return_layernorm_output_gathered and comm.column.sequence):
            return normalized, comm
        return gather_outside(normalized, comm.column), Comm(row=comm.row) if comm.row.size > 1 else NO_COMM

    def _shapes_of_results(self, x: Tensor, shape: Sequence[int], bias: int | None) -> list[Sequence[int]]:
        """Returns the shapes of what `results` arranges. `bias` is the length of the bias, if that is returned."""
        shapes = [shape] if bias is None else [shape, (bias,)]
        if self.return_layernorm_output:
            shapes.append(self._parallel.gathered(x.shape) if self.return_layernorm_output_gathered else x.shape)
        return shapes


def results(output: Tensor, return_bias: bool, bias: Sequence[Tensor], normalized: Tensor | None = None) -> Any:
    """Returns `(output, bias, normalized)` without those that are not asked for, or `output` alone."""
    extras = [] if normalized is None else [normalized]
    if return_bias:  # It is a copy, because FSDP frees the parameter.
        extras.insert(0, joined(bias).to(output.dtype, copy=True) if bias else output.new_empty(0))
    return (output, *extras) if extras else output


def plus_bias(y: Tensor, bias: Sequence[Tensor]) -> Tensor:
    """Returns `y` plus a bias that could not be added in its GEMM, because each rank would have added it."""
    return y + joined(bias).to(y.dtype) if bias else y
