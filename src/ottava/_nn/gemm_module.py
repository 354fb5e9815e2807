"""The base class of the modules that have GEMMs of their own, and perhaps a norm ahead of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ottava._blocks.comm import NO_COMM, Comm, gather_outside
from ottava._blocks.gemm import Affine
from ottava._blocks.norm import normalize
from ottava._blocks.padding import suits_fp8
from ottava._core.sizes import ALIGNMENT
from ottava._core.specs import Norm
from ottava._core.tensors import joined
from ottava._nn import checks
from ottava._nn.module import Device, Initializer, Module, gain_initializer
from ottava._nn.scaled import Scaled
from ottava._runtime import hardware
from ottava._scaling import extra_state
from ottava._scaling.model_init import current_storage
from ottava._scaling.plan import GemmPlan, Plan
from ottava._scaling.state import ModuleScaling
from ottava._weights.deferred import DeferredWgrads
from ottava._weights.fp8_weight import Fp8Weight
from ottava._weights.weight import is_stored


def normal(weight: Tensor) -> None:
    """Fills a weight as Transformer Engine does by default."""
    nn.init.normal_(weight, std=0.023)


class GemmModule(Scaled, Module):
    """One of Ottava's own modules with GEMMs, and perhaps a norm ahead of them. It adds TE's options to `Scaled`."""

    fuse_wgrad_accumulation = return_layernorm_output = return_layernorm_output_gathered = False
    _deferred: DeferredWgrads | None = None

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
        self._scaling.load(self._decoded(state), self._parameter_device())

    def need_backward_dw(self) -> bool:
        """Returns whether it was built with `delay_wgrad_compute`."""
        return self._deferred is not None

    def backward_dw(self) -> None:
        """Computes the gradients of the weights that the oldest backward pass has left, under `delay_wgrad_compute`."""
        if self._deferred is not None:
            self._deferred.run_oldest()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """Has `backward_dw` call `hook` once it has added to the gradients."""
        if self._deferred is not None:
            self._deferred.hooks.append(hook)

    def _delay_wgrad(self, wanted: bool, *names: Sequence[str]) -> None:
        """Sets `delay_wgrad_compute` up if it is `wanted`. `names` has the parameters of each GEMM's weight."""
        if wanted:
            self._deferred, self._deferred_names = DeferredWgrads(len(names)), names
            self._mark([name for each in names for name in each], skip_backward_post_hook=True)

    def _plan(self, x: Tensor, weight: Tensor, is_first_microbatch: bool | None = None) -> Plan:
        if not getattr(weight, "allreduce", True):  # Megatron sets this to False where ranks hold different experts.
            self._scaling.shares_amaxes = False
        plan = super()._plan(x, weight, is_first_microbatch)
        if self._deferred is None:
            return plan
        if self._is_under_fsdp(weight):
            raise NotImplementedError("delay_wgrad_compute cannot be used under FSDP, which would miss the gradients")
        weights = [[getattr(self, name) for name in names] for names in self._deferred_names]
        if plan.is_quantized and not all(suits_fp8(sum(map(len, parts)), parts[0].shape[1]) for parts in weights):
            raise ValueError(f"In FP8, delay_wgrad_compute needs sizes that are multiples of {ALIGNMENT}")
        overwrite = self._overwrites_main_grad(is_first_microbatch)
        defers = (partial(self._deferred.add, index, parts, overwrite) for index, parts in enumerate(weights))
        return plan._replace(gemms=tuple(x._replace(defer_wgrad=f) for x, f in zip(plan.gemms, defers, strict=True)))

    def _overwrites_main_grad(self, is_first_microbatch: bool | None) -> bool | None:
        """Returns whether a call's gradient replaces `main_grad`, or None if it does not go there."""
        return bool(is_first_microbatch) if self.fuse_wgrad_accumulation else None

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
            _refuse_fp8_param(getattr(self, "config", None))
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
        if self.fuse_wgrad_accumulation and plan.casts.grad is not None and torch.is_grad_enabled():
            hardware.run_main_grad_trial(weight[0].device)
        return Affine(self._weight(plan, weight, self._overwrites_main_grad(is_first_microbatch)), tuple(bias))

    def _returned_norm(self, x: Tensor, norm: Norm | None, comm: Comm) -> tuple[Tensor, Comm]:
        """Returns the norm's output as `return_layernorm_output` asks for it, and the collectives that then remain."""
        normalized = normalize(x, norm)
        if not (self.return_layernorm_output_gathered and comm.column.sequence):
            return normalized, comm
        return gather_outside(normalized, comm.column), Comm(row=comm.row) if comm.row.size > 1 else NO_COMM

    def _shapes_of_results(self, x: Tensor, shape: Sequence[int], bias: int | None) -> list[Sequence[int]]:
        """Returns the shapes of the `forward_results`. `bias` is the length of the bias, if that is returned."""
        shapes = [shape] if bias is None else [shape, (bias,)]
        if self.return_layernorm_output:
            shapes.append(self._parallel.gathered(x.shape) if self.return_layernorm_output_gathered else x.shape)
        return shapes


def _refuse_fp8_param(config: Any) -> None:
    """Raises if this is the configuration of a Megatron layer that asks for quantized weights."""
    for option in ("fp8_param", "fp4_param"):
        if getattr(config, option, False):
            raise NotImplementedError(
                "Megatron's optimizers and checkpoints would lose the scales of Ottava's FP8 weights, so turn "
                f"{option} off"
            )


def forward_results(output: Tensor, return_bias: bool, bias: Sequence[Tensor], normalized: Tensor | None = None) -> Any:
    """Returns `(output, bias, normalized)` without those that are not asked for, or `output` alone."""
    extras = [] if normalized is None else [normalized]
    if return_bias:  # It is a copy, because FSDP frees the parameter.
        extras.insert(0, joined(bias).to(output.dtype, copy=True) if bias else output.new_empty(0))
    return (output, *extras) if extras else output


def plus_bias(y: Tensor, bias: Sequence[Tensor]) -> Tensor:
    """Returns `y` plus a bias that could not be added in its GEMM, because each rank would have added it."""
    return y + joined(bias).to(y.dtype) if bias else y
