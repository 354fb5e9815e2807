"""Linear and LayerNormLinear."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _autograd
from ottava._nn import checks
from ottava._nn.base import Device, GemmModule, Initializer, results
from ottava._records import Norm
from ottava._scaling.eager import not_compiled
from ottava._scaling.plan import Plan
from ottava._scaling.storage import current_storage

Split = Sequence[str] | Mapping[str, int] | None


class Operands(NamedTuple):
    """The leading arguments of `_autograd.project` and `_autograd.project_heads`."""

    plan: Plan
    x: Tensor
    norm: Norm | None
    weight: Tensor
    bias: Tensor | None
    temporary_weight: bool


class Projection(GemmModule):
    """One GEMM, whose weight may be split by rows into several parameters."""

    return_layernorm_output = False

    def _add_projection(
        self,
        in_features: int,
        out_features: int,
        init_method: Initializer | None,
        bias: bool,
        return_bias: bool,
        split: Split,
        dtype: torch.dtype | None,
        device: Device,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.use_bias, self.return_bias = bias, return_bias
        parts = _parts(split, out_features)
        if len(parts) > 1 and current_storage() is not None:
            raise ValueError(
                "A weight that is stored in FP8 cannot be split into several parameters. Leave out parameters_split, "
                "or give the layer fuse_qkv_params=True"
            )
        self.weight_names = [f"{prefix}weight" for prefix in parts]
        self.bias_names = [f"{prefix}bias" for prefix in parts]
        for name, rows in zip(self.weight_names, parts.values(), strict=True):
            self._add_weight(name, (rows, in_features), init_method, dtype, device)
        for name, rows in zip(self.bias_names, parts.values(), strict=True):
            self._add_bias(name, rows, bias, dtype, device)

    @not_compiled
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """`is_first_microbatch=True` keeps the FP8 weight, and False uses the one that was kept."""
        checks.unsupported(fp8_output=fp8_output, fp8_grad=fp8_grad)
        plan, x, norm, weight, bias, temporary = self._operands(inp, is_first_microbatch)
        normalized = None
        if self.return_layernorm_output:
            x = normalized = _autograd.normalize(x, norm)
            norm = None
        y = _autograd.project(plan, x, norm, weight, None if self.return_bias else bias, temporary)
        return results(y, self.return_bias, bias, normalized)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"

    def _norm(self) -> Norm | None:
        return None

    def _operands(self, x: Tensor, is_first_microbatch: bool | None) -> Operands:
        weight, norm = self._joined(self.weight_names), self._norm()
        bias = self._joined(self.bias_names) if self.use_bias else None
        checks.shaped("weight", weight, self.out_features, self.in_features)
        checks.shaped("bias", bias, self.out_features)
        x = checks.block_input(x, self.in_features, weight, bias, *(norm[:2] if norm else ()))
        plan = self._plan(x, weight, is_first_microbatch)
        if self.fuse_wgrad_accumulation:
            plan = self._into_main_grads(plan, is_first_microbatch, ([getattr(self, n) for n in self.weight_names], 1))
        return Operands(plan, x, norm, weight, bias, len(self.weight_names) > 1)

    def _joined(self, names: list[str]) -> Tensor:
        if len(names) == 1:
            return getattr(self, names[0])
        parts = [getattr(self, name) for name in names]
        if not parts[0].is_cpu:
            return torch.cat(parts)
        with torch.autocast("cpu", enabled=False):  # It refuses to join tensors of the other 16-bit type.
            return torch.cat(parts)


def _parts(split: Split, rows: int) -> dict[str, int]:
    """The rows of each part of a weight, by the prefix of its name."""
    if split is None:
        return {"": rows}
    if isinstance(split, str) or not split:
        raise ValueError(f"parameters_split must be a tuple of names or a dict of names to rows, not {split!r}")
    sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, rows // len(split))
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if sum(parts.values()) != rows:
        raise ValueError(f"parameters_split must share out all {rows} output features, but it gives {dict(sizes)}")
    return parts


class Linear(Projection):
    """`x @ weight.T + bias`, in FP8 inside `autocast`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Split = None,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(1, name, fuse_wgrad_accumulation)
        checks.single_device(tp_group, tp_size, get_rng_state_tracker)
        checks.one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        checks.unsupported(delay_wgrad_compute=delay_wgrad_compute)
        self._add_projection(
            in_features, out_features, init_method, bias, return_bias, parameters_split, params_dtype, device
        )


class LayerNormLinear(Projection):
    """A LayerNorm or RMSNorm, then a `Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(1, name, fuse_wgrad_accumulation)
        checks.single_device(tp_group, tp_size, get_rng_state_tracker)
        checks.one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        checks.unsupported(delay_wgrad_compute=delay_wgrad_compute)
        self.return_layernorm_output = return_layernorm_output
        self._add_norm(in_features, eps, normalization, zero_centered_gamma, params_dtype, device)
        self._add_projection(
            in_features, out_features, init_method, bias, return_bias, parameters_split, params_dtype, device
        )

    def _norm(self) -> Norm:
        return self._input_norm(self.in_features)
