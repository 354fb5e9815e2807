"""`Sequential`, which finds the runs of operations that are one block, and `Linear`, which is such a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava._blocks import linear, mlp
from ottava._blocks.comm import Comm
from ottava._blocks.gemm import Affine
from ottava._core.specs import Norm
from ottava._core.torch_internals import not_compiled
from ottava._nn import checks, norm
from ottava._nn.fusible.activations import ActivationOperation
from ottava._nn.fusible.basic import BasicLinear, Bias, FusibleOperation
from ottava._nn.fusion import Child, LayerParts, can_fuse
from ottava._nn.module import Composite, Device
from ottava._scaling.plan import Plan


class Sequential(nn.Sequential):
    """Calls operations, or any modules, one after another.

    `[norm] BasicLinear [Bias]` runs as one block, and so does that followed by `activation BasicLinear [Bias]`. An
    operation that has a hook, or a `forward` of its own, is called on its own.
    """

    @not_compiled
    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        """Returns the result, followed by any extra outputs. Operations take the `extra_inputs` in order."""
        return _run(list(_flattened(self)), input, list(extra_inputs))


class Linear(FusibleOperation, Composite):
    """A `BasicLinear` and its `Bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        super().__init__()
        product = BasicLinear(
            *(in_features, out_features),
            device=device,
            dtype=dtype,
            tensor_parallel_mode=tensor_parallel_mode,
            tensor_parallel_group=tensor_parallel_group,
            sequence_parallel=sequence_parallel,
            rng_state_tracker_function=rng_state_tracker_function,
            accumulate_into_main_grad=accumulate_into_main_grad,
        )
        biases = [Bias(product.out_features, device=device, dtype=dtype)] if bias else []
        for each in biases:
            if tensor_parallel_mode == "column":
                each._mark_sharded(0, "bias")
            elif product.sequence_parallel:
                each._mark(["bias"], sequence_parallel=True)
        self.basic_ops = nn.ModuleList([product, *biases])

    @property
    def weight(self) -> Any:
        return self.basic_ops[0].weight

    @property
    def bias(self) -> Any:
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):  # They are those of its parts.
            setattr(self.basic_ops[name == "bias"], name, value)
        else:
            super().__setattr__(name, value)

    @not_compiled
    def forward(self, input: Tensor) -> Tensor:
        return _run(list(self.basic_ops), input, [])


def _flattened(modules: Iterable[Any]) -> Iterator[nn.Module]:
    for module in modules:
        yield from module.basic_ops if _is(module, Linear) else (module,)


def _is(module: Any, kind: type) -> bool:
    """Returns whether a module is of this kind, and its call may be skipped."""
    return isinstance(module, kind) and can_fuse(LayerParts([Child("", module, kind)]))


def _run(operations: list[Any], x: Tensor, extra_inputs: list[Tensor]) -> Any:
    if (wanted := sum(getattr(each, "num_extra_inputs", 0) for each in operations)) != len(extra_inputs):
        raise ValueError(f"These operations take {wanted} extra inputs, not {len(extra_inputs)}")
    extra_outputs: list[Tensor] = []
    while operations:
        if (run := _Run.at_start_of(operations)) is not None:
            x, operations = run(x), operations[run.length :]
            continue
        first = operations.pop(0)
        x = first(x, *[extra_inputs.pop(0) for _ in range(getattr(first, "num_extra_inputs", 0))])
        if getattr(first, "num_extra_outputs", 0):
            extra_outputs += x[1:]
            x = x[0]
    return (x, *extra_outputs) if extra_outputs else x


class _Projection(NamedTuple):
    product: BasicLinear
    bias: Bias | None

    @staticmethod
    def at_start_of(operations: Sequence[Any]) -> "_Projection | None":
        product, bias, *_ = *operations, None, None
        if not _is(product, BasicLinear):
            return None
        # Every rank would add a bias ahead of the sum over ranks.
        return _Projection(product, bias if _is(bias, Bias) and not product._sums_over_ranks else None)

    @property
    def length(self) -> int:
        return 1 + (self.bias is not None)

    def planned(self, x: Tensor) -> tuple[Plan, Affine]:
        """Returns the plan and the parameters of a call. `x` gives the tokens, the dtype and the device."""
        product, biases = self.product, [] if self.bias is None else [self.bias.bias]
        weights = product._checked(x, stand_in=True).weight
        checks.stacked("bias", biases, product.out_features)
        checks.block_input(product, x, x.shape[-1], *biases)
        plan = product._plan(x, weights[0])
        return plan, product._affine(plan.gemms[0], weights, biases, None)


class _Run(NamedTuple):
    """Operations that are one block: the linear one, or with a second projection, the MLP."""

    norm: Any
    first: _Projection
    activation: Any = None
    second: _Projection | None = None

    @staticmethod
    def at_start_of(operations: Sequence[Any]) -> "_Run | None":
        leading = operations[0]
        has_norm = (_is(leading, norm.LayerNorm) or _is(leading, norm.RMSNorm)) and leading.weight.ndim == 1
        if (first := _Projection.at_start_of(operations[has_norm:])) is None:
            return None
        if first.product._sums_over_ranks:
            return None if has_norm else _Run(None, first)
        run = _Run(leading if has_norm else None, first)
        activation, *rest = *operations[run.length :], None
        second = _Projection.at_start_of(rest) if _is(activation, ActivationOperation) else None
        if second is None or second.product._comm.column.size > 1:
            return run
        fc1, fc2 = first.product, second.product
        preact_width = fc2.in_features * (1 + activation._activation.gated)
        fits = fc1.out_features == preact_width and fc1.in_features == fc2.out_features
        return run._replace(activation=activation, second=second) if fits else run

    @property
    def length(self) -> int:
        return (self.norm is not None) + self.first.length + (0 if self.second is None else 1 + self.second.length)

    def __call__(self, x: Tensor) -> Tensor:
        spec: Norm | None = None
        if self.norm is not None:
            x, spec = self.norm._checked(x)
        fc1 = self.first.product
        x = fc1._checked(x).x
        plan, first = self.first.planned(x)
        if self.second is None:
            return linear.linear(plan, linear.Inputs(x, spec, first, fc1._comm))
        other, second = self.second.planned(x)
        comm = Comm(fc1._comm.column, self.second.product._comm.row)
        inputs = mlp.Inputs(x, spec, first, self.activation._activation, second, comm)
        return mlp.mlp(plan._replace(gemms=plan.gemms + other.gemms), inputs)
