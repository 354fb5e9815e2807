"""LayerNormMLP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from ottava import _autograd
from ottava._nn import checks
from ottava._nn.base import Device, GemmModule, Initializer, results
from ottava._nn.compiled import one_operator
from ottava._records import Activation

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


def _activation(name: str, parameters: Mapping[str, float] | None) -> Activation:
    checks.one_of("activation", name, ACTIVATIONS)
    fields = _CLAMPED_FIELDS if name == "clamped_swiglu" else {}
    if unknown := [key for key in parameters or () if key not in fields]:
        raise ValueError(f"The activation {name!r} has no parameter {unknown[0]!r}")
    changes: dict[str, Any] = {fields[key]: float(value) for key, value in (parameters or {}).items()}
    return ACTIVATIONS[name]._replace(**changes)


class LayerNormMLP(GemmModule):
    """`fc2(activation(fc1(norm(x))))`. A gated activation doubles fc1: its halves `[a | b]` give `f(a) * b`."""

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
        checks.unsupported(delay_wgrad_compute=delay_wgrad_compute)
        self.hidden_size, self.ffn_hidden_size, self.activation = hidden_size, ffn_hidden_size, activation
        self.use_bias, self.return_bias, self.return_layernorm_output = bias, return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._activation, self.checkpoint = _activation(activation, activation_params), checkpoint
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

    @one_operator
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        if self.checkpoint and torch.is_grad_enabled():
            return recomputed(self._forward, inp, is_first_microbatch, use_reentrant=False, preserve_rng_state=False)
        return self._forward(inp, is_first_microbatch)

    def _forward(self, inp: Tensor, is_first_microbatch: bool | None) -> Any:
        plan, x, norm, fc1, activation, (weight, bias) = self._operands(inp, is_first_microbatch)
        added, normalized, sharded = None if self.return_bias else bias, None, self._parallel.size > 1
        if self.return_layernorm_output or sharded:
            (x, normalized), norm = self._entered(x, norm), None
        y = _autograd.mlp(plan, x, norm, fc1, activation, (weight, None if sharded else added))
        return results(self._parallel.leave(y, added) if sharded else y, self.return_bias, bias, normalized)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation!r}, bias={self.use_bias}"

    def _is_fusable(self) -> bool:
        return not self.return_layernorm_output and self._parallel.size == 1

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        bias = (self.hidden_size if self.use_bias else 0) if self.return_bias else None
        return self._shapes_of_results(x, x.shape, bias)

    def _checked(self, x: Tensor) -> tuple[Any, Any, Any, Any]:
        hidden, ffn, norm = self.hidden_size, self.ffn_hidden_size, self._input_norm(self.hidden_size)
        fc1 = self.fc1_weight, self.fc1_bias if self.use_bias else None
        fc2 = self.fc2_weight, self.fc2_bias if self.use_bias else None
        fc1_rows = ffn * (1 + self._activation.gated)
        checks.shaped("fc1_weight", fc1[0], fc1_rows, hidden)
        checks.shaped("fc1_bias", fc1[1], fc1_rows)
        checks.shaped("fc2_weight", fc2[0], hidden, ffn)
        checks.shaped("fc2_bias", fc2[1], hidden)
        x = checks.block_input(self, x, hidden, norm.weight, norm.bias, *fc1, *fc2)
        if self._parallel.size > 1:
            self._parallel.check(x, scattered=False)
        return x, norm, fc1, fc2

    def _operands(
        self, x: Tensor, is_first_microbatch: bool | None, checked: Any = None
    ) -> tuple[Any, Any, Any, Any, Any, Any]:
        """The leading arguments of `_autograd.mlp`. `checked` is what `_checked` gave for a tensor like `x`."""
        x, norm, fc1, fc2 = self._checked(x) if checked is None else (x, *checked[1:])
        plan = self._plan(x, fc1[0], is_first_microbatch)
        if self.fuse_wgrad_accumulation:
            weights = ([fc1[0]], 1 + self._activation.gated), ([fc2[0]], 1)
            plan = self._into_main_grads(plan, is_first_microbatch, *weights)
        return plan, x, norm, fc1, self._activation, fc2
