"""QK norm and the rotary embedding from tables, between a packed projection and attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.operands import Outputs, OutputSpec
from ottava._core.specs import Heads, Norm, QKNorm, QKSteps
from ottava._ops.reference.heads import merge_heads, rotate_by, split_heads
from ottava._ops.reference.norm import norm_of, normalize, normalize_backward


def prepare_qk(packed: Tensor, heads: Heads, steps: QKSteps) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries and keys after these steps, and the values. It is differentiable."""
    query, key, value = split_heads(packed, heads, None)

    def prepared(x: Tensor, norm: Norm | None) -> Tensor:
        return _rotated(x if norm is None else norm_of(x, norm), steps, backward=False).to(packed.dtype)

    query_norm, key_norm = _norms(steps.norm)
    return prepared(query, query_norm), prepared(key, key_norm), value


def prepare_qk_backward(
    grads: Sequence[Tensor], packed: Tensor | None, heads: Heads, steps: QKSteps, spec: OutputSpec
) -> tuple[Outputs, Tensor | None, Tensor | None]:
    """Returns the outputs of the gradient of `packed`, and partial sums of those of the norm's two weights."""

    def backward(index: int, norm: Norm | None) -> tuple[Tensor, Tensor | None]:
        grad, sums = _rotated(grads[index], steps, backward=True), None
        if norm is not None and packed is not None:
            x = split_heads(packed, heads, None)[index].flatten(0, 2)
            stats = normalize(x, norm, OutputSpec())[1]
            rows, sums, _ = normalize_backward(grad.flatten(0, 2), x, norm, stats, None)
            grad = rows.view(grad.shape)
        return grad.to(grads[index].dtype), sums

    (query, query_sums), (key, key_sums) = (backward(*pair) for pair in enumerate(_norms(steps.norm)))
    return merge_heads(query, key, grads[2], heads, None, spec), query_sums, key_sums


def _norms(norm: QKNorm | None) -> tuple[Norm | None, ...]:
    """Returns the norm of the queries and that of the keys."""
    if norm is None:
        return None, None
    return tuple(Norm(weight, None, norm.eps, False, norm.zero_centered_gamma) for weight in (norm.query, norm.key))


def _rotated(x: Tensor, steps: QKSteps, backward: bool) -> Tensor:
    if steps.rotary is None:
        return x
    cos, sin = (table[:, None].to(torch.float32) for table in steps.rotary)
    return rotate_by(x, cos, sin, False, backward)
