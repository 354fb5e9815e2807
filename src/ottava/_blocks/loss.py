"""The cross-entropy of an output head, a chunk of tokens at a time, so that the logits never exist all at once.

The loss kernel overwrites a chunk's logits with their gradient, which the two backward GEMMs then read. If only the sum
of the losses is wanted, the gradients are known up to a factor, so the forward pass makes them and no GEMM runs twice.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava import _ops
from ottava._blocks import saving
from ottava._blocks.function import admitted
from ottava._core import torch_internals
from ottava._core.specs import CrossEntropy
from ottava._core.tensors import add_product

CHUNK = 2048  # Tokens. With fewer, reading and writing the weight's FP32 gradient would take longer than its GEMM.


class Head(NamedTuple):
    """The tensors of a linear map `[tokens, width]` to `[tokens, classes]`, or their gradients."""

    hidden: Any
    weight: Any
    bias: Any


def linear_losses(head: Head, target: Tensor, loss: CrossEntropy, dtype: torch.dtype, summed: bool) -> Tensor:
    """Returns each token's loss in FP32, or their sum. The GEMMs run in `dtype`."""
    # Without the loss scale, which comes with the incoming gradient, FP16 would lose the small probabilities.
    ahead = summed and torch.is_grad_enabled() and dtype != torch.float16
    return _LinearLosses.apply(*head, target, loss, dtype, summed, ahead)


def losses_of_logits(logits: Tensor, target: Tensor, loss: CrossEntropy) -> Tensor:
    """Returns the loss of each row of `logits` in FP32."""
    return _Losses.apply(logits.contiguous(), target, loss)


def losses_of_shard(logits: Tensor, target: Tensor, loss: CrossEntropy, group: Any) -> Tensor:
    """Returns the loss of each row in FP32, when each rank of `group` has the next equal share of its classes."""
    return _ShardedLosses.apply(logits.contiguous(), target, loss, group)


@saving.checks_later_hooks
class _LinearLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        loss: CrossEntropy,
        dtype: torch.dtype,
        summed: bool,
        ahead: bool,
    ) -> Tensor:
        head, needs = Head(hidden, weight, bias), ctx.needs_input_grad[:3] if ahead else (False,) * 3
        losses, grads = _run_chunks(head, target, loss, dtype, needs, None)
        ctx.loss, ctx.dtype, ctx.ahead = loss, dtype, ahead
        kept = grads if ahead else (*head, target)
        ctx.present = [x is not None for x in kept]
        saving.save(ctx, [x for x in kept if x is not None])
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        saved = iter(saving.restore(ctx))
        kept: list[Any] = [next(saved) if present else None for present in ctx.present]
        if ctx.ahead:
            return *[None if x is None else x * grad for x in kept], *[None] * 5
        *head, target = kept
        upstream = grad.expand(len(target)).contiguous()
        _, grads = _run_chunks(Head(*head), target, ctx.loss, ctx.dtype, ctx.needs_input_grad[:3], upstream)
        return *grads, *[None] * 5


@torch_internals.hidden_from_checkpoint
def _run_chunks(
    head: Head, target: Tensor, loss: CrossEntropy, dtype: torch.dtype, needs: Sequence[bool], upstream: Tensor | None
) -> tuple[Tensor, Head]:
    """Returns each token's loss, and the gradients that are needed. Those of the parameters are summed in FP32."""
    ops, needed = _ops.select(head.hidden), Head(*needs)
    hidden, weight, bias = (None if x is None else x.to(dtype) for x in head)
    assert hidden is not None and weight is not None
    (target,), (tokens, classes) = admitted(ops, [target]), (len(hidden), len(weight))
    upstream = None if upstream is None else admitted(ops, [upstream])[0]
    new_total = weight.new_empty if tokens else weight.new_zeros  # The first chunk overwrites it.
    grads = Head(
        hidden.new_empty(hidden.shape) if needed.hidden else None,
        new_total(weight.shape, dtype=torch.float32) if needed.weight else None,
        weight.new_zeros(classes, dtype=torch.float32) if needed.bias else None,
    )
    logits, losses = weight.new_empty((min(tokens, CHUNK), classes)), [weight.new_empty(0, dtype=torch.float32)]
    with torch_internals.no_autocast():
        for start in range(0, tokens, CHUNK):
            rows = slice(start, start + CHUNK)
            x = hidden[rows]
            logits = logits[: len(x)]
            if bias is None:
                torch.mm(x, weight.t(), out=logits)
            else:
                torch.addmm(bias, x, weight.t(), out=logits)
            factors = None if upstream is None else upstream[rows]
            losses.append(ops.cross_entropy(logits, target[rows], loss, logits if any(needed) else None, factors))
            if needed.hidden:
                torch.mm(logits, weight, out=grads.hidden[rows])
            if needed.weight:
                add_product(grads.weight, logits.t(), x, beta=int(start > 0))
            if needed.bias:
                grads.bias.add_(logits.sum(0, dtype=torch.float32))
        del logits
        narrowed = [None if grad is None else grad.to(x.dtype) for grad, x in zip(grads, head, strict=True)]
        return torch.cat(losses), Head(*narrowed)


@saving.checks_later_hooks
class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: CrossEntropy) -> Tensor:
        ops, ctx.loss = _ops.select(logits), loss
        logits, target = admitted(ops, [logits, target])
        saving.save(ctx, [logits, target])
        return ops.cross_entropy(logits, target, loss, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        ops = _ops.select(grad)
        logits, target, upstream = admitted(ops, [*saving.restore(ctx), grad.contiguous()])
        ops.cross_entropy(logits, target, ctx.loss, result := torch.empty_like(logits), upstream)
        return result, None, None


@saving.checks_later_hooks
class _ShardedLosses(torch.autograd.Function):
    """Runs the loss kernel on one rank's classes, with each row's largest as its target.

    That gives the shard's log-sum-exp, and in backward its softmax, in which two entries are then replaced.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: CrossEntropy, group: Any) -> Tensor:
        ops, width, ranks = _ops.select(logits), logits.shape[1], dist.get_world_size(group)
        logits, target = admitted(ops, [logits, target])
        smoothing, own = loss.label_smoothing or 0.0, target - dist.get_rank(group) * width
        columns = torch.stack((logits.argmax(1), own.clamp(0, width - 1)), 1)
        values, is_target = logits.gather(1, columns).float(), columns == own[:, None]
        own_lse = values[:, 0] + ops.cross_entropy(logits, columns[:, 0].contiguous(), CrossEntropy(), None, None)
        own_lse = own_lse.where(values[:, 0] != -math.inf, -math.inf)
        expected = (1 - smoothing) * values[:, 1].where(is_target[:, 1], 0.0)
        if smoothing:
            expected += smoothing / (ranks * width) * logits.sum(1, dtype=torch.float32)
        dist.all_gather_into_tensor(
            parts := own_lse.new_empty(2 * ranks, len(target)), torch.stack((own_lse, expected)), group
        )
        lse = parts[::2].logsumexp(0).where((target >= 0) & (target < ranks * width), math.nan)
        counted = target != loss.ignore_index
        entries = (values - lse[:, None]).exp() - (1 - smoothing) * is_target
        saving.save(ctx, [logits, columns, entries, (own_lse - lse).exp(), counted])
        ctx.uniform = smoothing / (ranks * width)
        return (lse - parts[1::2].sum(0)).where(counted, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        ops = _ops.select(grad)
        logits, columns, entries, share, counted, grad = admitted(ops, [*saving.restore(ctx), grad])
        largest = columns[:, 0].where(counted & (share != 0), CrossEntropy().ignore_index)
        ops.cross_entropy(logits, largest, CrossEntropy(), result := torch.empty_like(logits), grad * share)
        result.scatter_(1, columns, (entries * grad[:, None]).where(counted[:, None], 0.0).to(result.dtype))
        if ctx.uniform:
            result -= (ctx.uniform * grad).where(counted, 0.0)[:, None]
        return result, None, None, None


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "The fused loss has no second derivative. For create_graph=True, use F.cross_entropy, or convert the model "
            "without fused_loss"
        )
