"""Transformer Engine's `router`: scores, the choice of experts, and the balancing loss. All compute in FP32.

They are plain PyTorch, because `[tokens, experts]` is small beside what the experts read.
"""

import enum
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava._core.tensors import COMPUTE_DTYPES, require_dense
from ottava._nn import checks
from ottava._nn.moe.arguments import positive, require_integers

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x).clamp(min=1e-37).sqrt(),  # At zero, the root's gradient is infinite.
}
_EPSILON = 1e-20


class RoutingMapFormat(enum.IntEnum):
    """How a routing map says which experts a token has chosen: with a bool for each, or with a bit, lowest first."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: str | int = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the weights `[..., experts]` of each token's best `topk` experts, with zeros for the rest, and their map.

    `expert_bias` affects only the choice. With `group_topk`, experts are chosen from the best that many of `num_groups`
    equal runs. Given `topk_indices`, it writes the chosen experts there, and returns that in place of the map.
    """
    checks.unsupported(qb_histogram=qb_histogram, qb_bin_bounds=qb_bin_bounds, qb_histogram_mode=qb_histogram_mode)
    x, is_softmax = _checked(logits, topk, score_function), score_function == "softmax"
    scores = x if is_softmax and not use_pre_softmax else _SCORES[score_function](x)
    ratings = scores.detach()
    if expert_bias is not None:
        if is_softmax:
            raise ValueError("expert_bias needs the score_function 'sigmoid' or 'sqrtsoftplus'")
        checks.shaped("expert_bias", expert_bias, x.shape[-1])
        ratings = ratings + expert_bias.detach()
    if group_topk is not None and group_topk > 0:
        ratings = _within_best_groups(ratings, topk, num_groups, group_topk)
    chosen = ratings.topk(topk).indices
    weights = scores.gather(-1, chosen)
    if is_softmax and not use_pre_softmax:
        weights = weights.softmax(-1)
    elif not is_softmax and topk > 1:
        weights = _normalized(weights)
    probs = torch.zeros_like(x).scatter(-1, chosen, weights * (scaling_factor or 1.0)).to(logits.dtype)
    if topk_indices is None:
        return probs, _routing_map(x, chosen, routing_map_format)
    require_integers("topk_indices", topk_indices)
    checks.shaped("topk_indices", topk_indices, *chosen.shape)
    return probs, topk_indices.copy_(chosen)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, routing_map_format: str | int = RoutingMapFormat.BYTEMAP
) -> tuple[Tensor, Tensor]:
    """Returns the map of each token's best `topk` experts, and its FP32 scores, which sum to one over all experts."""
    x = _checked(logits, topk, score_function)
    scores = _SCORES[score_function](x)
    scores = scores if score_function == "softmax" else _normalized(scores)
    return _routing_map(x, scores.topk(topk).indices, routing_map_format), scores


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """Returns the balancing loss, which is `coeff` if tokens and scores are spread evenly over the experts."""
    if probs.ndim != 2:
        raise ValueError(f"probs must be [tokens, experts], not {list(probs.shape)}")
    checks.shaped("tokens_per_expert", tokens_per_expert, probs.shape[1])
    mean_scores = probs.sum(0, dtype=torch.float32) / total_num_tokens
    shares = tokens_per_expert.detach().float() / (total_num_tokens * topk)
    return (coeff * num_experts * (mean_scores * shares).sum()).to(probs.dtype)


def _checked(logits: Tensor, topk: int, score_function: str) -> Tensor:
    """Returns the logits in FP32, once the arguments are known to be valid."""
    require_dense("logits", logits)
    checks.one_of("score_function", score_function, _SCORES)
    if logits.dtype not in COMPUTE_DTYPES:
        raise ValueError(f"logits must be bfloat16, float16 or float32, not {logits.dtype}")
    if not logits.ndim or positive("topk", topk) > logits.shape[-1]:
        raise ValueError(f"topk is {topk}, but the logits have the shape {list(logits.shape)}")
    return logits.float()


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _EPSILON)


def _within_best_groups(ratings: Tensor, topk: int, num_groups: int | None, group_topk: int) -> Tensor:
    """Returns the ratings with minus infinity outside the best groups. A group is rated by its share of `topk`."""
    experts = ratings.shape[-1]
    if not num_groups or experts % num_groups or not group_topk <= min(num_groups, topk):
        raise ValueError(
            f"num_groups must divide the {experts} experts, and group_topk must be at most that and topk, but they "
            f"are {num_groups} and {group_topk}"
        )
    if topk > experts // num_groups * group_topk:
        raise ValueError(f"{group_topk} of {num_groups} groups do not have topk={topk} experts")
    groups = ratings.unflatten(-1, (num_groups, -1))
    merits = groups.topk(topk // group_topk).values.sum(-1)
    is_best = torch.zeros_like(merits, dtype=torch.bool).scatter(-1, merits.topk(group_topk).indices, True)
    return groups.where(is_best[..., None], -math.inf).flatten(-2)


def _routing_map(scores: Tensor, chosen: Tensor, format: str | int) -> Tensor:
    formats = {key: member for member in RoutingMapFormat for key in (member.value, member.name.lower())}
    checks.one_of("routing_map_format", format, formats)
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True)
    if formats[format] == RoutingMapFormat.BYTEMAP:
        return mask
    bits = F.pad(mask, (0, -mask.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (bits.int() << torch.arange(8, device=mask.device)).sum(-1, dtype=torch.uint8)
