"""The recipes: how tensors are scaled into FP8. Names and defaults are those of Transformer Engine."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import torch

from ottava._core import absent

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8TokenScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


class _Range(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The types of the two passes. A recipe takes E4M3, or HYBRID: E4M3 forward and E5M2 for gradients."""

    E4M3 = _Range(448, 448)
    E5M2 = _Range(57344, 57344)
    HYBRID = _Range(448, 57344)
    E2M1 = _Range(6, 6)


@dataclass(frozen=True)
class MMParams:
    """Whether one GEMM promotes its partial sums to FP32. A recipe's field left at None lets Ottava choose."""

    use_split_accumulator: bool = True


class Recipe:
    """The base of all recipes."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def custom(self) -> bool:
        return False

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        """Recipes can be changed after they are made, so `autocast` calls this too."""
        if not hasattr(self, "fp8_format"):
            raise TypeError("Recipe is only the base of the recipes. Use one such as DelayedScaling()")
        if self.fp8_format not in (Format.E4M3, Format.HYBRID):
            raise ValueError(f"fp8_format must be Format.E4M3 or Format.HYBRID, not {self.fp8_format!r}")
        if self.backward_override not in (None, "high_precision", "dequantized"):
            given = self.backward_override
            raise ValueError(f"backward_override must be None, 'high_precision' or 'dequantized', not {given!r}")
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            if not isinstance(getattr(self, name, None), MMParams | None):
                raise ValueError(f"{name} must be an MMParams or None, not {getattr(self, name)!r}")


_R = TypeVar("_R", bound=Recipe)


def _taking_retired_keywords(cls: type[_R]) -> type[_R]:
    """Accepts the two keywords that Transformer Engine has retired and its callers still pass, at their defaults.

    Megatron also passes its modules' `params_dtype` and `device`, which mean nothing to a recipe.
    """
    initialize = cls.__init__

    @functools.wraps(initialize)
    def __init__(self: _R, *args: Any, interval: int = 1, override_linear_precision: Any = (), **kwargs: Any) -> None:
        if interval != 1 or any(override_linear_precision or ()):
            raise NotImplementedError(
                "interval and override_linear_precision are retired; leave them out. In Megatron, leave fp8_wgrad on"
            )
        initialize(self, *args, **{name: x for name, x in kwargs.items() if name not in ("params_dtype", "device")})

    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    return cls


@_taking_retired_keywords
@dataclass
class DelayedScaling(Recipe):
    """One scale for each tensor, from the amaxes of earlier steps: `fp8_max / amax / 2**margin`. The fastest recipe.

    `amax_compute_algo` may be a function of the history `[length, slots]`, and `scaling_factor_compute_algo` a
    function `(amax, scale, fp8_max, recipe)`. Each returns a value for every slot.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] | Callable[[torch.Tensor], torch.Tensor] = "max"
    scaling_factor_compute_algo: Callable[..., torch.Tensor] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _check(self) -> None:
        super()._check()
        if self.backward_override is not None:
            raise ValueError("DelayedScaling takes no backward_override. Use Float8CurrentScaling")
        if not isinstance(self.margin, int | float) or not math.isfinite(self.margin) or abs(self.margin) > 100:
            raise ValueError(f"margin must be a number from -100 to 100, not {self.margin!r}")
        if not isinstance(self.amax_history_len, int) or not 0 < self.amax_history_len <= 2**20:
            raise ValueError(f"amax_history_len must be an integer from 1 to 2**20, not {self.amax_history_len!r}")
        if self.amax_compute_algo not in ("max", "most_recent") and not callable(self.amax_compute_algo):
            raise ValueError(
                f"amax_compute_algo must be 'max', 'most_recent' or callable, not {self.amax_compute_algo!r}"
            )
        if self.scaling_factor_compute_algo is not None and not callable(self.scaling_factor_compute_algo):
            raise ValueError(f"scaling_factor_compute_algo must be callable, not {self.scaling_factor_compute_algo!r}")


@dataclass
class Float8CurrentScaling(Recipe):
    """One scale for each tensor, from the tensor itself. It has no state, and reads each tensor twice."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams | None = None
    fp8_gemm_dgrad: MMParams | None = None
    fp8_gemm_wgrad: MMParams | None = None
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclass
class Float8TokenScaling(Recipe):
    """A scale for each token of a forward input, which is thus rounded without regard to its batch or later tokens.

    It has no state. Weights, gradients and the input of a weight's gradient have one scale each, as under
    `Float8CurrentScaling`, whose fields it shares. Transformer Engine has no such recipe.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams | None = None
    fp8_gemm_dgrad: MMParams | None = None
    fp8_gemm_wgrad: MMParams | None = None
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclass
class Float8BlockScaling(Recipe):
    """A scale for each 1x128 block of an activation or gradient, and each 128x128 block of a weight.

    It has no state. Scales are powers of two unless `use_f32_scales` is set.
    """

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams | None = None
    fp8_gemm_dgrad: MMParams | None = None
    fp8_gemm_wgrad: MMParams | None = None
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _check(self) -> None:
        super()._check()
        dims = self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim
        if not set(dims) <= {1, 2}:
            raise ValueError(f"Each block scaling dim must be 1 or 2, not {dims}")
        if 2 in (self.x_block_scaling_dim, self.grad_block_scaling_dim):
            raise NotImplementedError("Ottava scales only weights in 128x128 blocks")
        if MMParams(False) in (self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad):
            raise ValueError("Block scaling always uses the split accumulator")


@dataclass
class MXFP8BlockScaling(Recipe):
    """A power of two as the scale of each 1x32 block, rounded up. Blackwell runs it, and older GPUs emulate it.

    It has no state. With `enable_2d_quantization` a weight has 32x32 blocks. `margin` has no effect.
    """

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False


@dataclass
class NVFP4BlockScaling(Recipe):
    """Four bits an element, with a scale for each 1x16 block and one for the tensor. It runs where MXFP8 does.

    It has no state. Unless they are disabled, a weight has 16x16 blocks, gradients are rounded stochastically, and the
    operands of a weight's gradient get a random Hadamard transform (RHT).
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _check(self) -> None:
        super()._check()
        if (self.fp4_format, self.fp8_format) != (Format.E2M1, Format.E4M3):
            raise ValueError("NVFP4BlockScaling takes only fp4_format=Format.E2M1 and fp8_format=Format.E4M3")
        if self.row_scaled_activation or self.nvfp4_4over6 != "none":
            raise NotImplementedError("Ottava does not support row_scaled_activation or nvfp4_4over6")


if not TYPE_CHECKING:  # A type checker would take every misspelt name for one of these.

    def __getattr__(name: str) -> type:
        if name not in absent.RECIPES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return absent.placeholder(name)
