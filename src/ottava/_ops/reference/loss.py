"""The cross-entropy of each row of logits, and its gradient."""

import math

import torch
from torch import Tensor

from ottava._core.specs import CrossEntropy


def cross_entropy(
    logits: Tensor, target: Tensor, loss: CrossEntropy, grad: Tensor | None, upstream: Tensor | None
) -> Tensor:
    """Returns each row's loss in FP32, and writes the gradient of the logits to `grad`."""
    classes, smoothing, z_loss = logits.shape[1], loss.label_smoothing or 0.0, loss.z_loss or 0.0
    scores = logits.float() * loss.scale
    slope: Tensor | float = loss.scale
    if loss.softcap is not None:
        tanh = (scores / loss.softcap).tanh()
        scores, slope = loss.softcap * tanh, slope * (1 - tanh.square())
    counted, index = (target != loss.ignore_index)[:, None], target.clamp(0, classes - 1)[:, None]
    lse = scores.logsumexp(1, keepdim=True).where(index == target[:, None], math.nan)
    losses = lse - (1 - smoothing) * scores.gather(1, index) + z_loss * lse.square()
    if smoothing:
        losses -= smoothing * scores.mean(1, keepdim=True)
    if grad is not None:
        found = (scores - lse).exp() * (1 + 2 * z_loss * lse) - smoothing / classes
        found = found.scatter_add_(1, index, torch.full_like(lse, smoothing - 1)) * slope
        grad.copy_((found if upstream is None else found * upstream[:, None]).where(counted, 0.0))
    return losses.where(counted, 0.0)[:, 0]
