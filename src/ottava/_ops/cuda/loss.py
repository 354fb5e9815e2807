"""The cross-entropy of each row of logits, and its gradient."""

import torch
from torch import Tensor

from ottava._core.specs import CrossEntropy
from ottava._kernels.loss import cross_entropy_kernel
from ottava._runtime.launch import Const, Options, Stride

_OPTIONS, _STEP = Options(num_warps=16), Const(8192)


def cross_entropy(
    logits: Tensor, target: Tensor, loss: CrossEntropy, grad: Tensor | None, upstream: Tensor | None
) -> Tensor:
    tokens, classes = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    arguments = logits, target, losses, grad, upstream, loss._replace(ignore_index=Stride(loss.ignore_index)), classes
    cross_entropy_kernel(logits.get_device(), tokens, _OPTIONS, *arguments, _STEP)
    return losses
