"""LayerNormMLP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from ottava._blocks import mlp
from ottava._blocks.comm import NO_COMM, Comm
from ottava._blocks.gemm import Affine
from ottava._compile.trace import one_operator
from ottava._core.specs import Activation, Norm
from ottava._nn import checks
from ottava._nn.fusion import Feature, LayerParts, in_use
from ottava._nn.gemm_module import GemmModule, forward_results, plus_bias
from ottava._nn.module import Device, Initializer
from ottava._scaling.plan import Plan

ACTIVATIONS = {
    "gelu": Activation("gelu"),
    "geglu": Activation("gelu", gated=True),
    "qgelu": Activation("swish", alpha=1.702),
    "qgeglu": Activation("swish", gated=True, alpha=1.702),
    "relu": Activation("relu"),
    "reglu": Activation("relu", gated=True),
    "srelu": Activation("srelu"),
    "sreglu": Activation("srelu", gated=True),
    "silu": Activation("swish"),
    "swiglu": Activation("swish", gated=True),
    "glu": Activation("sigmoid", gated=True),
    "clamped_swiglu": Activation("swish", gated=True, alpha=1.702, limit=7.0, offset=1.0),
}
_CLAMPED_FIELDS = {"limit": "limit", "alpha": "alpha", "glu_linear_offset": "offset"}


def activation_named(name: str, parameters: Mapping[str, float] | None) -> Activation:
    """Returns the activation that a module's `activation` and `activation_params` ask for."""
    checks.one_of("activation", name, ACTIVATIONS)
    fields = _CLAMPED_FIELDS if name == "clamped_swiglu" else {}
    if unknown := [key for key in parameters or () if key not in fields]:
        raise ValueError(f"The activation {name!r} has no parameter {unknown[0]!r}")
    changes: dict[str, Any] = {fields[key]: float(value) for key, value in (parameters or {}).items()}
    return ACTIVATIONS[name]._replace(**changes)


class MLPTensors(NamedTuple):
    """The input and the parameters of a call, which have been checked against each other."""

    x: Tensor
    norm: Norm
    fc1: Tensor
    fc1_bias: list[Tensor]
    fc2: Tensor
    fc2_bias: list[Tensor]


class LayerNormMLP(GemmModule):
    """A norm and an MLP, fused: `fc2(activation(fc1(norm(x))))`.

    A gated activation doubles fc1, whose halves `[a | b]` give `f(a) * b`.
    """

    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor
    checkpoint = False

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
    ) -> None:
        super().__init__(2, name, fuse_wgrad_accumulation)
        parallel = self._shard(set_parallel_mode, tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        ffn_hidden_size = parallel.share("ffn_hidden_size", ffn_hidden_size)
        self.hidden_size, self.ffn_hidden_size, self.activation = hidden_size, ffn_hidden_size, activation
        self.use_bias, self.return_bias, self.return_layernorm_output = bias, return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._activation, self.checkpoint = activation_named(activation, activation_params), checkpoint
        fc1_rows, where = ffn_hidden_size * (1 + self._activation.gated), (params_dtype, device)
        self._add_norm(hidden_size, eps, normalization, zero_centered_gamma, *where)
        self._add_weight("fc1_weight", (fc1_rows, hidden_size), init_method, *where)
        self._add_bias("fc1_bias", fc1_rows, bias, *where)
        self._add_weight("fc2_weight", (hidden_size, ffn_hidden_size), output_layer_init_method, *where)
        self._add_bias("fc2_bias", hidden_size, bias, *where)
        if set_parallel_mode:
            self._mark_sharded(0, "fc1_weight", "fc1_bias")
            self._mark_sharded(1, "fc2_weight")
            self._mark_replicated("fc2_bias")
        self._delay_wgrad(delay_wgrad_compute, ["fc1_weight"], ["fc2_weight"])

    @one_operator
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        if self.checkpoint and torch.is_grad_enabled():
            return recomputed(self._forward, inp, is_first_microbatch, use_reentrant=False, preserve_rng_state=False)
        return self._forward(inp, is_first_microbatch)

    def _forward(self, inp: Tensor, is_first_microbatch: bool | None) -> Any:
        plan, inputs = self._block_inputs(self._checked(inp), is_first_microbatch)
        bias, normalized, is_sharded = inputs.fc2.bias, None, self._parallel.size > 1
        if self.return_bias or is_sharded:
            inputs = inputs._replace(fc2=Affine(inputs.fc2.weight))
        if self.return_layernorm_output:
            normalized, comm = self._returned_norm(inputs.x, inputs.norm, inputs.comm)
            inputs = inputs._replace(x=normalized, norm=None, comm=comm)
        y = mlp.mlp(plan, inputs)
        return forward_results(
            plus_bias(y, bias) if is_sharded and not self.return_bias else y, self.return_bias, bias, normalized
        )

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation!r}, bias={self.use_bias}"

    def _parts(self) -> LayerParts:
        """Returns what limits the fusion of this module with its parent's work."""
        features = {
            Feature.RETURNED_NORM: self.return_layernorm_output,
            Feature.TENSOR_PARALLELISM: self._parallel.size > 1,
            Feature.MAIN_GRAD: self.fuse_wgrad_accumulation,
        }
        return LayerParts(features=in_use(features))

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        bias = (self.hidden_size if self.use_bias else 0) if self.return_bias else None
        return self._shapes_of_results(x, x.shape, bias)

    def _checked(self, x: Tensor) -> MLPTensors:
        """Returns the input and the parameters, checked."""
        hidden, ffn, norm = self.hidden_size, self.ffn_hidden_size, self._input_norm(self.hidden_size)
        fc1, fc2, fc1_rows = self.fc1_weight, self.fc2_weight, ffn * (1 + self._activation.gated)
        fc1_bias, fc2_bias = ([self.fc1_bias], [self.fc2_bias]) if self.use_bias else ([], [])
        checks.shaped("fc1_weight", fc1, fc1_rows, hidden)
        checks.stacked("fc1_bias", fc1_bias, fc1_rows)
        checks.shaped("fc2_weight", fc2, hidden, ffn)
        checks.stacked("fc2_bias", fc2_bias, hidden)
        x = checks.block_input(self, x, hidden, norm.weight, norm.bias, fc1, *fc1_bias, fc2, *fc2_bias)
        if self._parallel.size > 1:
            self._parallel.check(x, scattered=False)
        return MLPTensors(x, norm, fc1, fc1_bias, fc2, fc2_bias)

    def _block_inputs(self, tensors: MLPTensors, is_first_microbatch: bool | None) -> tuple[Plan, mlp.Inputs]:
        """Returns the plan of a call, and the inputs of its block."""
        plan, parallel = self._plan(tensors.x, tensors.fc1, is_first_microbatch), self._parallel
        fc1 = self._affine(plan.gemms[0], [tensors.fc1], tensors.fc1_bias, is_first_microbatch)
        fc2 = self._affine(plan.gemms[1], [tensors.fc2], tensors.fc2_bias, is_first_microbatch)
        comm = NO_COMM if parallel.size == 1 else Comm(parallel, parallel)
        return plan, mlp.Inputs(tensors.x, tensors.norm, fc1, self._activation, fc2, comm)
