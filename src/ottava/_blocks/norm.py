"""The block of a norm on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import _ops
from ottava._blocks.function import Block, BlockCall, Context
from ottava._blocks.gemm import Sums
from ottava._blocks.tree import Saved, flatten
from ottava._core.operands import Outputs, OutputSpec, required
from ottava._core.specs import Norm
from ottava._core.tensors import as_matrix
from ottava._ops import Ops
from ottava._ops.reference.norm import norm_of
from ottava._scaling.plan import Plan


class Inputs(NamedTuple):
    x: Tensor
    norm: Norm


class NormGrads(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None

    @staticmethod
    def of(sums: Sums) -> "NormGrads":
        """Returns the gradients that `SavedNorm.backward` left in `sums`, once those are finished."""
        return NormGrads(sums.totals.get("norm weight"), sums.totals.get("norm bias"))


class Grads(NamedTuple):
    x: Tensor
    norm: NormGrads


@dataclass
class SavedNorm(Saved):
    """What backward needs of a norm, whether it is a block of its own or part of another."""

    x: Tensor
    shape: torch.Size
    norm: Norm
    stats: Tensor
    weight_dtype: torch.dtype | None  # That of its gradient, or None if it needs none.
    bias_dtype: torch.dtype | None

    def backward(self, ops: Ops, grad: Tensor, residual_grad: Tensor | None, sums: Sums) -> Tensor:
        """Returns the gradient of `x` plus `residual_grad`, and adds the parameters' gradients to `sums`."""
        dx, weight_sums, bias_sums = ops.normalize_backward(grad, self.x, self.norm, self.stats, residual_grad)
        sums.add("norm weight", weight_sums, self.weight_dtype)
        sums.add("norm bias", bias_sums, self.bias_dtype)
        return dx

    def input_values(self) -> list[Tensor]:
        return [self.x.view(self.shape)]


def run_norm(context: Context, x: Tensor, norm: Norm, spec: OutputSpec) -> tuple[Outputs, SavedNorm]:
    """Returns the outputs of `norm(x)` as a matrix, and what its backward needs."""
    dtypes, matrix = (context.gradient_dtype(norm.weight), context.gradient_dtype(norm.bias)), as_matrix(x)
    norm = norm._replace(weight=norm.weight.contiguous(), bias=None if norm.bias is None else norm.bias.contiguous())
    outputs, stats = context.ops.normalize(matrix, norm, spec)
    return outputs, SavedNorm(matrix, x.shape, norm, stats, *dtypes)


def _forward(context: Context, inputs: Inputs) -> tuple[list[Tensor], SavedNorm]:
    outputs, saved = run_norm(context, *inputs, OutputSpec())
    return [required(outputs.rowwise).data.view(saved.shape)], saved


def _backward(context: Context, saved: SavedNorm, grads: Sequence[Tensor]) -> Grads:
    sums = Sums()
    dx = saved.backward(context.ops, as_matrix(grads[0]), None, sums)
    sums.finish(context.ops)
    return Grads(dx.view(saved.shape), NormGrads.of(sums))


def norm_formula(x: Tensor, norm: Norm | None) -> Tensor:
    """Returns `norm(x)` in differentiable PyTorch, or `x` if there is no norm."""
    return x if norm is None else norm_of(x, norm).to(x.dtype)


_BLOCK = Block(_forward, _backward, lambda inputs, saved: [norm_formula(*inputs)])


def normalize(x: Tensor, norm: Norm | None, double_backward: bool = False) -> Tensor:
    """Returns `norm(x)`, or `x` if there is no norm. With `double_backward` the result has a second derivative."""
    if norm is None:
        return x
    return BlockCall(_BLOCK, Context.of(_ops.select(x), Plan()), flatten(Inputs(x, norm))).apply(
        [x] if double_backward else (), are_saved=True
    )
