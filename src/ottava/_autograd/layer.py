"""A whole pre-norm layer as one block: the QKV projection, attention, the output projection and the MLP.

It runs the passes of those blocks in a row. A small layer then costs the host one node and one tape each way.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ottava import _torch_internals
from ottava._autograd import attention, feedforward, projection, steps, weights
from ottava._autograd.padding import joined, suits_fp8
from ottava._autograd.running import Call, run_backward, run_forward
from ottava._fp8_weight import Fp8Weight
from ottava._ops.pattern import PATTERN_TENSORS, token_order
from ottava._records import Activation, Heads, Norm
from ottava._scaling.plan import GemmPlan, Plan


class _Parameters(NamedTuple):
    """A bias may be None."""

    gamma1: Tensor
    beta1: Any
    qkv_weight: Tensor  # Its first rows, if the rest are parameters of their own.
    qkv_bias: Any  # The same.
    proj_weight: Tensor
    proj_bias: Any
    gamma2: Tensor
    beta2: Any
    fc1_weight: Tensor
    fc1_bias: Any
    fc2_weight: Tensor
    fc2_bias: Any


_PARAMETERS = len(_Parameters._fields)


class Options(NamedTuple):
    first_norm: tuple[Any, ...]  # The fields of a `Norm` that are not tensors.
    second_norm: tuple[Any, ...]
    heads: Heads
    rotates_pairs: bool
    activation: Activation


@dataclass(eq=False)
class Spec:
    """Equal specs are one object, so that finding a tape does not have to compare them."""

    qkv: projection.Spec
    attention: attention.Spec
    proj: projection.Spec
    mlp: feedforward.Spec
    rest: tuple[int, ...]  # The heights of the QKV projection's parts after the first.
    small = True

    def __post_init__(self) -> None:
        assert self.qkv.heads is not None
        self.ops, self.token_order = self.qkv.ops, token_order(self.qkv.heads.batch_first)
        self.casts_gradients = self.qkv.casts_gradients + self.proj.casts_gradients + self.mlp.casts_gradients


_one_spec = functools.lru_cache(maxsize=256)(Spec)


def serves(*matrices: Tensor) -> bool:
    """Whether a layer with these weights can be one block."""
    return all(type(weight) is not Fp8Weight and weight.numel() and suits_fp8(*weight.shape) for weight in matrices)


def _forward(spec: Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> Sequence[Any]:
    """The result, and then what backward needs of each block, from the last to the first."""
    x, query_angles, key_angles = _take(tensors := tensors.copy(), 3)
    masks, p = _take(tensors, PATTERN_TENSORS), _Parameters._make(_take(tensors, _PARAMETERS))
    rest, device = _take(tensors, len(spec.rest)), x.device
    qkv = p.gamma1, p.beta1, p.qkv_weight, joined([p.qkv_bias, *tensors])
    inputs = [x if x.ndim == 3 else x[None], *qkv, None, None, query_angles, key_angles, None, *rest]
    query, key, value, *for_qkv = projection.forward(spec.qkv, gemms[:1], inputs)

    context, *for_attention = attention.forward(spec.attention, (), [query, key, value, *masks])
    del query, key, value

    seed = steps.new_seed(spec.proj.dropout, device)
    context = context.permute(spec.token_order).flatten(2)
    inputs = [context, None, None, p.proj_weight, p.proj_bias, x, seed, None, None, None]
    middle, *for_proj = projection.forward(spec.proj, gemms[1:2], inputs)

    seed = steps.new_seed(spec.mlp.dropout, device)
    mlp = p.gamma2, p.beta2, p.fc1_weight, p.fc1_bias, p.fc2_weight, p.fc2_bias
    y, *for_mlp = feedforward.forward(spec.mlp, gemms[2:], [middle, *mlp, seed, None, None])
    kept = (for_mlp if any(spec.mlp.needs) else []) + (for_proj if spec.mlp.needs.x else [])
    return y.view(x.shape), *kept, *(for_attention + for_qkv if spec.proj.needs.x else [])


def _backward(spec: Spec, gemms: tuple[GemmPlan, ...], tensors: list[Any]) -> Sequence[Any]:
    """The gradients in the order of the inputs. Each block's tensors are freed as soon as it is done."""
    shape = tensors[0].shape
    middle_grad, *mlp_grads = feedforward.backward(spec.mlp, gemms[2:], _take(tensors, 1 + feedforward.KEPT))
    if not spec.mlp.needs.x:
        return *[None] * 7, *mlp_grads
    grad, _, _, *proj_grads = projection.backward(
        spec.proj, gemms[1:2], [middle_grad, *_take(tensors, projection.KEPT)]
    )
    if not spec.proj.needs.x:
        return *[None] * 5, *proj_grads, *mlp_grads

    order = spec.token_order
    grad = grad.view([tensors[0].shape[dim] for dim in order]).movedim((0, 1, 2, 3), order)
    grads = attention.backward(spec.attention, (), [grad, *_take(tensors, attention.KEPT)])[:3]
    del grad

    dx, *qkv_grads = projection.backward(spec.qkv, gemms[:1], [*grads, middle_grad, *tensors])
    return None if dx is None else dx.view(shape), *qkv_grads, *proj_grads, *mlp_grads


def _take(tensors: list[Any], count: int) -> list[Any]:
    taken = tensors[:count]
    del tensors[:count]
    return taken


class _Layer(_torch_internals.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: Spec, gemms: tuple[GemmPlan, ...], constants: Any, x: Tensor, *parameters: Any
    ) -> Tensor:
        (y,) = run_forward(ctx, _forward, spec, gemms, [x, *constants, *parameters])
        return steps.as_output(y, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = list(run_backward(ctx, _backward, [grad]))
        if rest := ctx.spec.rest:
            (grads[3], *weight_grads), (grads[4], *bias_grads) = (weights.split_gradient(g, rest) for g in grads[3:5])
            grads += weight_grads + bias_grads  # Autograd ignores Nones past the last input.
        return None, None, None, *grads


def spec_of(
    plans: Sequence[Plan],
    x: Tensor,
    parameters: Sequence[Any],
    options: Options,
    attending: attention.Spec,
    dropout: float,
) -> Spec:
    """That of `x += dropout(attention(norm(x)))`, and then the same with the MLP."""
    p, rest = _Parameters._make(parameters[:_PARAMETERS]), parameters[_PARAMETERS:]
    (grad,), norm = steps.gradient_dtypes(x), Norm(p.gamma1, p.beta1, *options.first_norm)
    parts, biases = [p.qkv_weight, *[t for t in rest if t.ndim == 2]], [t for t in rest if t.ndim == 1]
    bias = next((t for t in biases if t.requires_grad), p.qkv_bias)
    qkv = projection.spec_of(plans[0], x, grad, norm, parts, bias, 0.0, options.heads, options.rotates_pairs)
    grad = x.dtype if any(qkv.needs) else None
    proj = projection.spec_of(plans[1], x, grad, None, [p.proj_weight], p.proj_bias, dropout)
    grad, norm = x.dtype if any(proj.needs) else None, Norm(p.gamma2, p.beta2, *options.second_norm)
    fc1, fc2 = (p.fc1_weight, p.fc1_bias), (p.fc2_weight, p.fc2_bias)
    mlp = feedforward.spec_of(plans[2], x, grad, norm, fc1, options.activation, fc2, dropout, residual=True)
    return _one_spec(qkv, attending, proj, mlp, tuple(weights.heights(parts[1:])))


def call(
    spec: Spec, plans: Sequence[Plan], x: Tensor, parameters: Sequence[Any], constants: Sequence[Tensor | None]
) -> Call:
    """After the `_Parameters` come the rest of the QKV weight, and of its bias.

    The `constants` are the angles for queries and for keys, and the tensors of attention's pattern.
    """
    return Call(_Layer, (spec, plans[0].gemms + plans[1].gemms + plans[2].gemms, constants), (x, *parameters))
