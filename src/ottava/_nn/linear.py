"""Linear and LayerNormLinear."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _autograd
from ottava._nn import checks
from ottava._nn.base import Device, GemmModule, Initializer, results
from ottava._nn.compiled import one_operator
from ottava._records import Norm
from ottava._scaling.plan import Plan
from ottava._scaling.storage import current_storage

Split = Sequence[str] | Mapping[str, int] | None


class Operands(NamedTuple):
    """The leading arguments of `_autograd.project` and `_autograd.project_heads`."""

    plan: Plan
    x: Tensor
    norm: Norm | None
    parts: list[Tensor]
    bias: Tensor | None


class Projection(GemmModule):
    """One GEMM, whose weight may be split by rows into several parameters."""

    parallel_mode: str | None = None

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
        """The sizes are those of the whole weight. The attributes are those of this rank's shard."""
        parts = _parts(split, out_features)
        if self.parallel_mode == "row":
            in_features = self._parallel.share("in_features", in_features)
        else:
            parts = {prefix: self._parallel.share(f"{prefix}out_features", rows) for prefix, rows in parts.items()}
        self.in_features, self.out_features = in_features, sum(parts.values())
        self.use_bias, self.return_bias = bias, return_bias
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
        if self.parallel_mode == "column":
            self._mark_sharded(0, *self.weight_names, *self.bias_names)
        elif self.parallel_mode == "row":
            self._mark_sharded(1, *self.weight_names)
            self._mark_replicated(*self.bias_names)

    @one_operator
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """`is_first_microbatch=True` keeps the FP8 weight, and False uses the one that was kept."""
        checks.unsupported(fp8_output=fp8_output, fp8_grad=fp8_grad)
        plan, x, norm, weight, bias = self._operands(inp, is_first_microbatch)
        added, normalized = None if self.return_bias else bias, None
        if self._sums_over_ranks:
            y = self._parallel.leave(_autograd.project(plan, x, None, weight, None), added)
            return results(y, self.return_bias, bias)
        if self.return_layernorm_output or self._parallel.size > 1:
            (x, normalized), norm = self._entered(x, norm), None
        return results(_autograd.project(plan, x, norm, weight, added), self.return_bias, bias, normalized)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"

    @property
    def _sums_over_ranks(self) -> bool:
        return self._parallel.size > 1 and self.parallel_mode == "row"

    def _norm(self) -> Norm | None:
        return None

    def _checked(self, x: Tensor, stand_in: bool = False) -> tuple[Tensor, Norm | None, list[Tensor], list[Tensor]]:
        """A `stand_in` is like the input that is to come, but for its width."""
        parts, norm = [getattr(self, name) for name in self.weight_names], self._norm()
        biases = [getattr(self, name) for name in self.bias_names] if self.use_bias else []
        checks.stacked("weight", parts, self.out_features, self.in_features)
        checks.stacked("bias", biases, self.out_features)
        x = checks.block_input(
            self, x, x.shape[-1] if stand_in else self.in_features, *parts, *biases, *(norm[:2] if norm else ())
        )
        if self._parallel.size > 1:
            self._parallel.check(x, self._sums_over_ranks)
        return x, norm, parts, biases

    def _operands(self, x: Tensor, is_first_microbatch: bool | None) -> Operands:
        given, (x, norm, parts, biases) = x, self._checked(x)
        plan = self._plan(x, parts[0], is_first_microbatch)
        if plan.input_is_kept and x is not given:  # Nothing else keeps the copy that `torch.autocast` asked for.
            plan = plan._replace(input_is_kept=False)
        if self.fuse_wgrad_accumulation:
            plan = self._into_main_grads(plan, is_first_microbatch, (parts, 1))
        return Operands(plan, x, norm, parts, _autograd.joined(biases) if biases else None)

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        resized = self._parallel.scattered if self._sums_over_ranks else self._parallel.gathered
        bias = (self.out_features if self.use_bias else 0) if self.return_bias else None
        return self._shapes_of_results(x, resized((*x.shape[:-1], self.out_features)), bias)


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

    save_original_input = False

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
        checks.one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        self._shard(parallel_mode is not None, tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self.parallel_mode = parallel_mode
        checks.unsupported(delay_wgrad_compute=delay_wgrad_compute)
        self.rng_tracker_name, self.save_original_input = rng_tracker_name, bool(save_original_input)
        self._add_projection(
            in_features, out_features, init_method, bias, return_bias, parameters_split, params_dtype, device
        )

    def _plan(self, x: Tensor, weight: Tensor, is_first_microbatch: bool | None = None) -> Plan:
        plan = super()._plan(x, weight, is_first_microbatch)
        return plan._replace(input_is_kept=True) if plan.lean and self.save_original_input else plan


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
        checks.one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        self._shard(parallel_mode is not None, tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self.parallel_mode = parallel_mode
        checks.unsupported(delay_wgrad_compute=delay_wgrad_compute)
        if self._sums_over_ranks:
            raise ValueError("A norm needs its whole input, so parallel_mode must be 'column' or None, not 'row'")
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._add_norm(in_features, eps, normalization, zero_centered_gamma, params_dtype, device)
        self._add_projection(
            in_features, out_features, init_method, bias, return_bias, parameters_split, params_dtype, device
        )

    def _norm(self) -> Norm:
        return self._input_norm(self.in_features)
