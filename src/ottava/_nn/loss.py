"""The fused losses: of an output head without all its logits, and of logits that ranks share by class."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ottava._blocks import loss as loss_block
from ottava._core import torch_internals
from ottava._core.specs import CrossEntropy
from ottava._core.tensors import COMPUTE_DTYPES, as_matrix, autocast_dtype, is_dtensor, require_dense, require_group

Reduction = Literal["mean", "sum", "none"]


@torch_internals.not_compiled
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Returns the cross-entropy of `F.linear(hidden, weight, bias)` in FP32, holding 2,048 rows of logits at a time.

    `hidden` is `[..., width]`, `weight` is `[classes, width]`, and `target` has the shape `[...]` and is not shifted.
    The logits are multiplied by `logit_scale`, and then become `softcap * tanh(logits / softcap)`. Each token's loss
    gains `z_loss` times the square of their log-sum-exp. The other arguments are those of `F.cross_entropy`.
    """
    loss = checked_loss(ignore_index, label_smoothing, softcap, logit_scale, z_loss)
    return linear_loss(hidden, weight, bias, target, loss, reduction)


@torch_internals.not_compiled
def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
) -> Tensor:
    """Returns each token's cross-entropy in FP32, or with `reduce_loss` their mean. `inp` is `[..., classes]`.

    Each rank of `dist_process_group` has the next equal share of the classes, and all have the same `target`. The host
    never waits and `inp` is never written to, so the last two arguments have no effect.
    """
    require_dense("inp", inp)
    require_dense("target", target)
    require_group("dist_process_group", dist_process_group)
    if inp.dtype not in COMPUTE_DTYPES:
        raise TypeError(f"inp must be bfloat16, float16 or float32, not {inp.dtype}")
    if not inp.shape[-1:].numel() or not inp.ndim or target.numel() != inp.shape[:-1].numel():
        raise ValueError(
            f"inp {list(inp.shape)} must have a row of classes for each entry of target {list(target.shape)}"
        )
    loss = checked_loss(ignore_idx, label_smoothing, None, 1.0, 0.0)
    ranks = 1 if dist_process_group is None else dist.get_world_size(dist_process_group)
    targets = checked_target(target.reshape(inp.shape[:-1]), inp, ranks * inp.shape[-1], loss, "none")
    if ranks == 1:
        losses = loss_block.losses_of_logits(as_matrix(inp), targets, loss)
    else:
        losses = loss_block.losses_of_shard(as_matrix(inp), targets, loss, dist_process_group)
    return losses.sum() / (targets != ignore_idx).sum().clamp(min=1) if reduce_loss else losses.view(inp.shape[:-1])


def linear_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: CrossEntropy, reduction: Reduction
) -> Tensor:
    """Returns what `linear_cross_entropy` does, given the description of the loss."""
    _check_head(loss_block.Head(hidden, weight, bias))
    targets = checked_target(target, hidden, len(weight), loss, reduction)
    head, dtype = loss_block.Head(as_matrix(hidden), weight, bias), autocast_dtype(hidden) or hidden.dtype
    return _reduced(loss_block.linear_losses(head, targets, loss, dtype, reduction != "none"), target, loss, reduction)


def chunked_loss(
    head: Callable[[Tensor], Tensor],
    classes: int,
    hidden: Tensor,
    target: Tensor,
    loss: CrossEntropy,
    reduction: Reduction,
) -> Tensor:
    """Returns the cross-entropy of any `head`, which is called on each chunk of tokens, and again in backward."""

    def losses_of(rows: Tensor, targets: Tensor) -> Tensor:
        return loss_block.losses_of_logits(head(rows), targets, loss)

    tensors = as_matrix(hidden), checked_target(target, hidden, classes, loss, reduction)
    chunks = zip(*(x.split(loss_block.CHUNK) for x in tensors), strict=True)
    losses = torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
    return _reduced(losses if reduction == "none" else losses.sum(), target, loss, reduction)


def checked_loss(
    ignore_index: int, label_smoothing: float, softcap: float | None, logit_scale: float, z_loss: float
) -> CrossEntropy:
    """Returns the description of a loss with these options, or raises if one is out of range."""
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap!r}")
    for name, value in (("logit_scale", logit_scale), ("z_loss", z_loss)):
        if isinstance(value, Tensor) or not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, not {value!r}")
    optional = (float(value) if value else None for value in (softcap, label_smoothing, z_loss))
    return CrossEntropy(int(ignore_index), float(logit_scale), *optional)


def checked_target(target: Tensor, hidden: Tensor, classes: int, loss: CrossEntropy, reduction: str) -> Tensor:
    """Returns the targets as a vector of int64, once they and the reduction are known to be valid."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    require_dense("target", target)
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(f"target must hold the indices of classes as integers, not {target.dtype}")
    if target.shape != hidden.shape[:-1] or target.device != hidden.device:
        raise ValueError(
            f"target must have the shape {list(hidden.shape[:-1])} and be on {hidden.device}, as hidden is, but it is "
            f"{list(target.shape)} on {target.device}"
        )
    targets = target.long().flatten().contiguous()
    if targets.is_cpu:  # On a GPU this check would wait for the device, so there such a target gives NaN.
        wrong = targets[(targets != loss.ignore_index) & ((targets < 0) | (targets >= classes))]
        if len(wrong):
            raise IndexError(f"Target {int(wrong[0])} is out of range for {classes} classes")
    return targets


def _check_head(head: loss_block.Head) -> None:
    hidden, weight, bias = head
    for name, x in head._asdict().items():
        if x is None and name == "bias":
            continue
        require_dense(name, x)
        if is_dtensor(x):
            raise TypeError(f"{name} is a DTensor, and linear_cross_entropy needs a whole tensor on each rank")
        if x.dtype not in COMPUTE_DTYPES:
            raise TypeError(f"{name} must be bfloat16, float16 or float32, not {x.dtype}")
        if x.device != hidden.device:
            raise RuntimeError(f"hidden is on {hidden.device}, but {name} is on {x.device}")
        if x.dtype != hidden.dtype and autocast_dtype(hidden) is None:
            raise TypeError(f"hidden is {hidden.dtype}, but {name} is {x.dtype}. Convert one, or use torch.autocast")
    if weight.ndim != 2 or not len(weight) or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"weight must be [classes, width] for hidden {list(hidden.shape)}, not {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have the shape [{len(weight)}], not {list(bias.shape)}")


def _reduced(losses: Tensor, target: Tensor, loss: CrossEntropy, reduction: Reduction) -> Tensor:
    """Returns the result, from each token's loss or from their sum."""
    if reduction != "mean":
        return losses if reduction == "sum" else losses.view(target.shape)
    count = (target.long() != loss.ignore_index).sum()
    return (losses / count.clamp(min=1)).where(count > 0, math.nan)  # As in PyTorch, the gradients are then zero.
