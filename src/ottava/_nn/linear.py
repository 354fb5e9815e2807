"""Linear and LayerNormLinear."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._blocks import linear
from ottava._blocks.comm import NO_COMM, Comm
from ottava._blocks.gemm import Affine
from ottava._compile.trace import one_operator
from ottava._core.specs import Norm
from ottava._nn import checks
from ottava._nn.gemm_module import GemmModule, forward_results, plus_bias
from ottava._nn.module import Device, Initializer
from ottava._scaling.model_init import current_storage
from ottava._scaling.plan import Plan

Split = Sequence[str] | Mapping[str, int] | None
_REPLICAS_RNG = "data-parallel-rng"  # The stream from which Megatron draws a weight that every rank has whole.


class LinearTensors(NamedTuple):
    """The input and the parameters of a call, which have been checked against each other."""

    x: Tensor
    norm: Norm | None
    weight: list[Tensor]
    bias: list[Tensor]


class LinearBase(GemmModule):
    """What `Linear` and `LayerNormLinear` share: one GEMM, whose weight may be split by rows among parameters."""

    parallel_mode: str | None = None
    ub_name: str | None = None  # Megatron reads it back.
    save_original_input = False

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
        """Makes the weight and the bias.

        The sizes are those of the whole weight, and the attributes those of this rank's shard.
        """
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
        elif self.rng_tracker_name not in (None, _REPLICAS_RNG):
            # Megatron divides an expert's sizes itself, and counts on TE's mark.
            self._mark_sharded(0, *self.weight_names)

    @one_operator
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """Returns the result, followed by the bias and the norm's output if those are asked for.

        `is_first_microbatch=True` keeps the FP8 weight, and False uses the one that was kept.
        """
        checks.unsupported(fp8_output=fp8_output, fp8_grad=fp8_grad)
        plan, inputs = self._block_inputs(inp, is_first_microbatch)
        bias, normalized = inputs.affine.bias, None
        if self.return_bias or self._sums_over_ranks:
            inputs = inputs._replace(affine=Affine(inputs.affine.weight))
        if self.return_layernorm_output:
            normalized, comm = self._returned_norm(inputs.x, inputs.norm, inputs.comm)
            inputs = inputs._replace(x=normalized, norm=None, comm=comm)
        y = linear.linear(plan, inputs)
        y = plus_bias(y, bias) if self._sums_over_ranks and not self.return_bias else y
        return forward_results(y, self.return_bias, bias, normalized)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"

    @property
    def _sums_over_ranks(self) -> bool:
        return self._parallel.size > 1 and self.parallel_mode == "row"

    @property
    def _comm(self) -> Comm:
        parallel = self._parallel
        if parallel.size == 1 or self.parallel_mode is None:  # Megatron clears the mode to run the collectives itself.
            return NO_COMM
        return Comm(row=parallel) if self._sums_over_ranks else Comm(column=parallel)

    def _norm(self) -> Norm | None:
        return None

    def _checked(self, x: Tensor, stand_in: bool = False) -> LinearTensors:
        """Returns the input and the parameters, checked.

        With `stand_in`, `x` only supplies the dtype and the device of the real input, so its width is not checked.
        """
        parts, norm = [getattr(self, name) for name in self.weight_names], self._norm()
        biases = [getattr(self, name) for name in self.bias_names] if self.use_bias else []
        checks.stacked("weight", parts, self.out_features, self.in_features)
        checks.stacked("bias", biases, self.out_features)
        x = checks.block_input(
            self, x, x.shape[-1] if stand_in else self.in_features, *parts, *biases, *(norm[:2] if norm else ())
        )
        if self._parallel.size > 1:
            self._parallel.check(x, self._sums_over_ranks)
        return LinearTensors(x, norm, parts, biases)

    def _block_inputs(self, given: Tensor, is_first_microbatch: bool | None) -> tuple[Plan, linear.Inputs]:
        """Returns the plan of a call, and the inputs of its block."""
        x, norm, weight, bias = self._checked(given)
        plan = self._plan(x, weight[0], is_first_microbatch)
        affine = self._affine(plan.gemms[0], weight, bias, is_first_microbatch)
        # If `torch.autocast` made a copy of the input, nothing else holds that, so saving it is not free.
        return plan, linear.Inputs(x, norm, affine, self._comm, x_is_kept=self.save_original_input and x is given)

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        resized = self._parallel.scattered if self._sums_over_ranks else self._comm.column.gathered
        bias = (self.out_features if self.use_bias else 0) if self.return_bias else None
        return self._shapes_of_results(x, resized((*x.shape[:-1], self.out_features)), bias)


def _parts(split: Split, rows: int) -> dict[str, int]:
    """Returns the rows of each part of a weight, by the prefix of its name."""
    if split is None:
        return {"": rows}
    if isinstance(split, str) or not split:
        raise ValueError(f"parameters_split must be a tuple of names or a dict of names to rows, not {split!r}")
    sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, rows // len(split))
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if sum(parts.values()) != rows:
        raise ValueError(f"parameters_split must share out all {rows} output features, but it gives {dict(sizes)}")
    return parts


class Linear(LinearBase):
    """A linear layer, `x @ weight.T + bias`, which runs in FP8 inside `autocast`."""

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
        self.parallel_mode, self.ub_name = parallel_mode, ub_name
        self.rng_tracker_name, self.save_original_input = rng_tracker_name, bool(save_original_input)
        self._add_projection(
            in_features, out_features, init_method, bias, return_bias, parameters_split, params_dtype, device
        )
        self._delay_wgrad(delay_wgrad_compute, self.weight_names)


class LayerNormLinear(LinearBase):
    """A LayerNorm or an RMSNorm, fused with the `Linear` that follows it."""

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
        self.parallel_mode, self.ub_name = parallel_mode, ub_name
        if self._sums_over_ranks:
            raise ValueError("A norm needs its whole input, so parallel_mode must be 'column' or None, not 'row'")
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._add_norm(in_features, eps, normalization, zero_centered_gamma, params_dtype, device)
        self._add_projection(
            in_features, out_features, init_method, bias, return_bias, parameters_split, params_dtype, device
        )
        self._delay_wgrad(delay_wgrad_compute, self.weight_names)

    def _norm(self) -> Norm:
        return self._input_norm(self.in_features)
