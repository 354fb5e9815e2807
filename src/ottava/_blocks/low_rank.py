"""A low-rank adapter (LoRA) beside a GEMM. It stays in high precision, and its product joins the GEMM's epilogue."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._blocks.function import Context, new_dropout
from ottava._blocks.tree import Saved
from ottava._core.operands import Operand, OutputSpec, required
from ottava._core.specs import Dropout
from ottava._core.tensors import joined
from ottava._ops import Ops, reference


class LowRank(NamedTuple):
    """Adds `cat([dropout(x) @ down.T for down in downs]) @ up.T` to a linear map of `x`.

    Each of `downs` has a dropout mask of its own. All the matrices are contiguous, and have the dtype of `x`.
    """

    downs: tuple[Tensor, ...]
    up: Tensor
    dropouts: tuple[float, ...]


class LowRankGrads(NamedTuple):
    downs: tuple[Tensor, ...]
    up: Tensor


@dataclass
class SavedLowRank(Saved):
    adapter: LowRank
    x: Tensor
    narrow: Tensor  # The input of `up`.
    dropouts: tuple[Dropout | None, ...]
    is_learned: bool

    def backward(self, ops: Ops, grad: Tensor, for_input: bool) -> tuple[Tensor | None, LowRankGrads | None]:
        """Returns the adapter's part of the gradient of `x`, if that is wanted, and the gradients of its matrices."""
        downs, up, _ = self.adapter
        narrow_grads = _product(ops, grad, up.t()).split_with_sizes([len(down) for down in downs], 1)
        dx, down_grads = None, []
        for down, narrow_grad, dropout in zip(downs, narrow_grads, self.dropouts, strict=True):
            if for_input:
                dx = _product(ops, narrow_grad.contiguous(), down.t(), dropout, dx)
            if self.is_learned:
                down_grads.append(_product(ops, narrow_grad.t(), _dropped(ops, self.x, dropout).t()))
        return dx, LowRankGrads(
            tuple(down_grads), _product(ops, grad.t(), self.narrow.t())
        ) if self.is_learned else None

    def formula(self, adapter: LowRank, x: Tensor) -> Tensor:
        """Returns the adapter's product in differentiable PyTorch, with the masks of the forward pass."""
        rows = x.flatten(0, -2)
        pairs = zip(adapter.downs, self.dropouts, strict=True)
        narrow = torch.cat([F.linear(_dropped(reference, rows, dropout), down) for down, dropout in pairs], 1)
        return F.linear(narrow, adapter.up).view(*x.shape[:-1], -1)


def forward(context: Context, adapter: LowRank, x: Tensor, residual: Tensor | None) -> tuple[Tensor, SavedLowRank]:
    """Returns `residual` plus the adapter's product for the matrix `x`, and what backward needs."""
    ops, dropouts = context.ops, tuple(new_dropout(rate, x.device) for rate in adapter.dropouts)
    pairs = zip(adapter.downs, dropouts, strict=True)
    parts = [_product(ops, _dropped(ops, x, dropout), down) for down, dropout in pairs]
    narrow = joined(parts, dim=1)
    is_learned = any(context.gradient_dtype(matrix) for matrix in (*adapter.downs, adapter.up))
    return _product(ops, narrow, adapter.up, None, residual), SavedLowRank(adapter, x, narrow, dropouts, is_learned)


def _product(ops: Ops, a: Tensor, b: Tensor, dropout: Dropout | None = None, residual: Tensor | None = None) -> Tensor:
    """Returns `residual + dropout(a @ b.T)`."""
    return ops.gemm(Operand(a), Operand(b), a.dtype, "promoted", None, dropout, residual)


def _dropped(ops: Ops, x: Tensor, dropout: Dropout | None) -> Tensor:
    return required(ops.cast(x, x.dtype, OutputSpec(), dropout).rowwise).data
