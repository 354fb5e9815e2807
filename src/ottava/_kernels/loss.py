"""The cross-entropy of each row of logits, and its gradient, which may overwrite them."""

import triton
import triton.language as tl

from ottava._core.specs import CrossEntropy
from ottava._runtime.launch import Kernel

_LOWEST = tl.constexpr(-3e38)  # A finite maximum lets a run of logits that are all minus infinity pass without a NaN.
_NAN = tl.constexpr(float("nan"))


@triton.jit
def _scores(loss: CrossEntropy, logits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logits after their scale and softcap, and the derivative of that."""
    scores, slope = logits.to(tl.float32) * loss.scale, loss.scale
    if loss.softcap is not None:
        tanh = 1.0 - 2.0 / (1.0 + tl.exp(scores * (2.0 / loss.softcap)))
        scores, slope = loss.softcap * tanh, slope * (1.0 - tanh * tanh)
    return scores, slope


@Kernel
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    upstream: tl.tensor,
    loss: CrossEntropy,
    classes: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Computes one row's loss in a first pass over it, and its gradient in a second, which mostly reads from L2."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * classes
    target, columns = tl.load(targets + row), tl.arange(0, STEP)
    counted, valid = target != loss.ignore_index, (target >= 0) & (target < classes)
    chosen = _scores(loss, tl.load(logits + target, valid, other=0.0))[0]

    # Each lane keeps a softmax of its own, so that threads meet only after the loop.
    largest, total = tl.full((STEP,), _LOWEST, tl.float32), tl.zeros((STEP,), tl.float32)
    summed = tl.zeros((STEP,), tl.float32)
    for start in range(0, tl.where(counted, classes, 0), STEP):
        inside = start + columns < classes
        scores = _scores(loss, tl.load(logits + start + columns, inside, other=0.0))[0]
        summed += scores
        scores = tl.where(inside, scores, _LOWEST)
        decay = tl.exp(-tl.abs(scores - largest))
        total, largest = tl.where(scores > largest, total * decay + 1.0, total + decay), tl.maximum(largest, scores)
    peak = tl.max(largest, 0)
    lse = tl.where(valid, peak + tl.log(tl.sum(total * tl.exp(largest - peak), 0)), _NAN)

    result, softmax_weight, target_weight, uniform_weight = lse - chosen, 1.0, 1.0, 0.0
    if loss.label_smoothing is not None:
        target_weight, uniform_weight = 1.0 - loss.label_smoothing, loss.label_smoothing / classes
        result = lse - target_weight * chosen - uniform_weight * tl.sum(summed, 0)
    if loss.z_loss is not None:
        result, softmax_weight = result + loss.z_loss * lse * lse, 1.0 + 2.0 * loss.z_loss * lse
    tl.store(losses + row, tl.where(counted, result, 0.0))

    if grad is not None:
        factor = 1.0 if upstream is None else tl.load(upstream + row)
        for start in range(0, classes, STEP):
            inside = start + columns < classes
            scores, slope = _scores(loss, tl.load(logits + start + columns, inside & counted, other=0.0))
            found = tl.exp(scores - lse) * softmax_weight - uniform_weight
            found = tl.where(start + columns == target, found - target_weight, found) * (slope * factor)
            found = tl.where(counted, found, 0.0).to(grad.dtype.element_ty)
            tl.store(grad + row * classes + start + columns, found, inside)
