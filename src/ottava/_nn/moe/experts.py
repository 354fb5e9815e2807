"""`Experts`, and the call of their block, which converted experts share."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._blocks import experts as block
from ottava._blocks import routing
from ottava._blocks.gemm import Affine
from ottava._compile.trace import one_operator
from ottava._core.groups import Runs
from ottava._core.specs import Activation, WeightedActivation
from ottava._core.tensors import require_dense
from ottava._nn import checks
from ottava._nn.gemm_module import GemmModule, normal
from ottava._nn.mlp import activation_named
from ottava._nn.module import Device, Initializer
from ottava._nn.moe.arguments import positive, require_integers, require_on, require_within
from ottava._nn.scaled import Scaled
from ottava._weights.stacked import stack_of


class ExpertsLayout(NamedTuple):
    """What a module of experts computes, and the names of its parameters."""

    activation: Activation
    weights: tuple[str, str]
    biases: tuple[str, ...] = ()
    transposed: bool = False  # Whether the weights are `[experts, in, out]`.
    interleaved: bool = False  # Whether the first GEMM's results alternate between the two inputs of the gate.

    def features(self, first_weight: Tensor) -> tuple[int, int]:
        """Returns the width of the tokens, and that of the activation's result."""
        outputs, inputs = first_weight.shape[:0:-1] if self.transposed else first_weight.shape[1:]
        return inputs, outputs // (1 + self.activation.gated)

    def shapes(self, count: int, hidden: int, ffn: int) -> list[tuple[int, ...]]:
        """Returns the shapes of the two weights."""
        matrices = (ffn * (1 + self.activation.gated), hidden), (hidden, ffn)
        return [(count, *(shape[::-1] if self.transposed else shape)) for shape in matrices]


def run_experts(
    module: Scaled, layout: ExpertsLayout, x: Tensor, chosen: Tensor, weights: Tensor, double_backward: bool = False
) -> Tensor:
    """Returns each token's weighted sum over its `chosen` experts. `double_backward` allows a second derivative."""
    matrices, biases = ([getattr(module, name) for name in names] for names in (layout.weights, layout.biases))
    count, (hidden, ffn) = module._scaling.groups, layout.features(matrices[0])
    shapes = layout.shapes(count, hidden, ffn)
    for name, matrix, shape in zip(layout.weights, matrices, shapes, strict=True):
        checks.shaped(name, matrix, *shape)
    for name, bias, shape in zip(layout.biases, biases, shapes, strict=False):
        checks.shaped(name, bias, count, shape[1 + layout.transposed])
    x = checks.block_input(module, x, hidden, *matrices, *biases)
    chosen, weights = _checked_routing(x, chosen, weights, count)

    plan = module._plan(x, matrices[0])
    groups = routing.lay_out(Runs.of_choices(chosen, count), plan.emulate)
    module._scaling.group_rows = groups.counts
    fc1, fc2 = (stack_of([matrix], plan.gemms[0].casts.weight, layout.transposed) for matrix in matrices)
    activation = WeightedActivation(layout.activation, layout.interleaved, weights)
    first = Affine(fc1, (biases[0].flatten(),) if biases else ())
    y = block.experts(plan, block.Inputs(x, groups, first, activation, Affine(fc2)), double_backward)
    return y + block.weighted_bias(biases[1], chosen, weights, groups).view(y.shape).to(y.dtype) if biases else y


def _checked_routing(x: Tensor, chosen: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the chosen experts and their FP32 weights as matrices, once they are known to fit `x`."""
    require_integers("The chosen experts", chosen)
    require_dense("The router's weights", weights)
    if chosen.shape != weights.shape or chosen.shape[:-1] != x.shape[:-1] or not chosen.ndim or not chosen.shape[-1]:
        raise ValueError(
            f"For an input of shape {list(x.shape)}, the chosen experts and their weights must have its leading sizes "
            f"and then the number of choices, but they are {list(chosen.shape)} and {list(weights.shape)}"
        )
    require_on(x.device, experts=chosen, weights=weights)
    require_within("The index of an expert", chosen, -1, count)
    shape = x.shape[:-1].numel(), chosen.shape[-1]
    return chosen.reshape(shape), weights.reshape(shape).float().contiguous()


class Experts(GemmModule):
    """The MLPs of a mixture of experts, as one fused block. The router is the caller's.

    Transformer Engine has no such module.
    """

    _casts_input = True

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        activation: str = "swiglu",
        activation_params: Mapping[str, float] | None = None,
        bias: bool = False,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        name: str | None = None,
    ) -> None:
        super().__init__(2, name, False, groups=positive("num_experts", num_experts))
        self.num_experts, self.hidden_size = int(num_experts), positive("hidden_size", hidden_size)
        self.ffn_hidden_size, self.activation = positive("ffn_hidden_size", ffn_hidden_size), activation
        f = activation_named(activation, activation_params)
        self._layout = ExpertsLayout(f, ("fc1_weight", "fc2_weight"), ("fc1_bias", "fc2_bias") if bias else ())
        gemms = {
            "fc1": (ffn_hidden_size * (1 + f.gated), hidden_size, init_method),
            "fc2": (hidden_size, ffn_hidden_size, output_layer_init_method),
        }
        for gemm, (outputs, inputs, initialize) in gemms.items():
            checks.new_parameter(f"{gemm}_weight", (outputs, inputs), params_dtype, initialize or normal)
            each = partial(_for_each_expert, initialize or normal)
            self._add_weight(f"{gemm}_weight", (num_experts, outputs, inputs), each, params_dtype, device)
            if bias:
                self._add_parameter(f"{gemm}_bias", (num_experts, outputs), torch.nn.init.zeros_, params_dtype, device)

    @one_operator
    def forward(self, inp: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's sum of the results of its `experts`, times their `weights`.

        Both are `[..., k]` for an input `[..., hidden_size]`. An index of -1 or of `num_experts` chooses no expert.
        """
        return run_experts(self, self._layout, inp, experts, weights)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.ffn_hidden_size}"
        return f"{sizes}, activation={self.activation!r}, bias={bool(self._layout.biases)}"


def _for_each_expert(initialize: Initializer, stack: Tensor) -> None:
    """Initializes each expert's matrix on its own, so that an initializer sees its true fan-in."""
    for matrix in stack.detach():
        initialize(matrix)
