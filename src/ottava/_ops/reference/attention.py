"""Attention with its whole matrix of scores in memory, and the steps around it. See `interface.FullAttentionOps`."""

import math

import torch
from torch import Tensor

from ottava._core.specs import Dropout, Rotary
from ottava._ops.layouts import Tokens, angles_at, locate
from ottava._ops.pattern import AttentionResult, Cache, Gradients, Pattern
from ottava._ops.reference import heads
from ottava._ops.reference.dropout import drop
from ottava._ops.reference.quantize import compress_rows


def forward(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> AttentionResult:
    weights = _Weights(query, key, value, pattern, dropout)
    return AttentionResult((weights.dropped(weights.softmax) @ weights.value).to(query.dtype), weights.lse)


def attend_to_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Cache,
    pattern: Pattern,
    rotary: Rotary | None,
    dropout: Dropout | None,
) -> Tensor:
    """Appends to the cache, and returns attention to all that it then holds."""
    query, (key, value, scales) = append(query, key, value, cache, pattern, rotary), cache
    if scales is not None:
        wide = torch.promote_types(query.dtype, torch.float32)
        key, value = (x.to(wide) * its[..., None] for x, its in zip((key, value), scales, strict=True))
    return forward(query, key, value, pattern, dropout).output


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    dropout: Dropout | None,
    result: AttentionResult,
    for_bias: bool,
) -> Gradients:
    weights = _Weights(query, key, value, pattern, dropout)
    softmax, grad = weights.softmax, _real_rows(grad, weights.queries)
    softmax_grad = weights.dropped(grad @ weights.value.mT)
    mean = (softmax * softmax_grad).sum(3, keepdim=True)
    score_grad = softmax * (softmax_grad - mean)
    product_grad = score_grad * weights.slope

    def shared(x: Tensor) -> Tensor:
        return x.unflatten(1, (key.shape[1], -1)).sum(2).to(key.dtype)

    bias_grad = None
    if for_bias and pattern.bias is not None:
        bias_grad = (product_grad if pattern.pre_scale else score_grad).sum_to_size(pattern.bias.shape).to(pattern.bias)
    return Gradients(
        (product_grad @ weights.key).to(query.dtype),
        shared(product_grad.mT @ weights.query),
        shared(weights.dropped(softmax).mT @ grad),
        bias_grad,
        None if pattern.offsets is None else -(weights.extra * mean).sum((0, 2, 3)).float(),
    )


def _real_rows(x: Tensor, tokens: Tokens) -> Tensor:
    """Returns `x` in FP32 or better, with zeros for whatever the padding held."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).where(tokens.real[:, None, :, None], 0.0)


class _Weights:
    """The softmax `[batch, heads, queries, keys]`, and what it was made from."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> None:
        queries = locate(pattern.queries, len(query), query.shape[2], query.device)
        keys = locate(pattern.keys, len(key), key.shape[2], key.device)
        # Packed queries and a cache.
        if pattern.queries.cu_seqlens_padded is not None and pattern.keys.cu_seqlens_padded is None:
            keys = Tokens(*(x.reshape(1, -1) for x in keys))
            key, value = (x.transpose(0, 1).flatten(1, 2)[None] for x in (key, value))
        self.queries, self.query, self._dropout = queries, _real_rows(query, queries), dropout
        group_size = query.shape[1] // key.shape[1]
        self.key, self.value = (_real_rows(x, keys).repeat_interleave(group_size, 1) for x in (key, value))

        scores, self.slope = _scores(self.query @ self.key.mT, queries, keys, pattern)
        extra = scores.new_full((*scores.shape[:3], 1), -math.inf)
        if pattern.offsets is not None:
            extra[:] = pattern.offsets[:, None, None]
        scores = torch.cat((scores, extra), 3)
        softmax = scores.softmax(3).masked_fill(scores.isneginf().all(3, keepdim=True), 0.0)
        self.lse = scores.logsumexp(3).float()
        self.softmax, self.extra = softmax[..., :-1], softmax[..., -1:]

    def dropped(self, x: Tensor) -> Tensor:
        return x if self._dropout is None else drop(x.flatten(0, 2), self._dropout).view(x.shape)


def _scores(products: Tensor, queries: Tokens, keys: Tokens, pattern: Pattern) -> tuple[Tensor, Tensor | float]:
    """Returns the scores, and their derivative by the products."""
    rows, columns = Tokens(*(x[:, None, :, None] for x in queries)), Tokens(*(x[:, None, None, :] for x in keys))
    ahead = columns.position - rows.position
    if pattern.bottom_right:
        ahead -= columns.length - rows.length
    if pattern.by_index:
        ahead = ahead - ahead[..., :1, :1]

    bias = 0.0 if pattern.bias is None else pattern.bias
    scores = (products + bias if pattern.pre_scale else products) * pattern.scale
    slope: Tensor | float = pattern.scale
    if pattern.softcap:
        tanh = (scores / pattern.softcap).tanh()
        scores, slope = pattern.softcap * tanh, slope * (1 - tanh * tanh)
    if not pattern.pre_scale:
        scores += bias
    if pattern.slopes is not None:
        slopes = pattern.slopes[queries.sequence % len(pattern.slopes)]
        scores -= slopes.mT[..., None] * ahead.abs()

    visible = rows.real & columns.real & (rows.sequence == columns.sequence)
    if pattern.window_left is not None:
        visible &= ahead >= -pattern.window_left
    if pattern.window_right is not None:
        visible &= ahead <= pattern.window_right
    return scores.where(visible if pattern.mask is None else visible & ~pattern.mask, -math.inf), slope


def rotate(x: Tensor, angles: Tensor, interleaved: bool, backward: bool) -> Tensor:
    """Returns the rotary embedding of `x`, or its adjoint."""
    return heads.rotate(x, angles[:, None], interleaved, backward).to(x.dtype)


def append(query: Tensor, key: Tensor, value: Tensor, cache: Cache, pattern: Pattern, rotary: Rotary | None) -> Tensor:
    """Writes new keys and values at the end of each sequence in `cache`, and returns the rotated queries."""
    new, cached, query = pattern.queries, pattern.keys, query.flatten(1, 2)
    assert new.cu_seqlens is not None and cached.cu_seqlens is not None
    past = cached.cu_seqlens.diff() - new.cu_seqlens.diff()
    if rotary is not None:
        tokens = locate(new, len(key), key.shape[2], key.device)
        query = rotate(query, angles_at(rotary.query, tokens, past), rotary.interleaved, backward=False)
        key = rotate(key, angles_at(rotary.key, tokens, past), rotary.interleaved, backward=False)

    places = locate(cached, len(cache.keys), cache.keys.shape[2], key.device)
    index = places.position - past[:, None]
    is_new = (places.real & (index >= 0))[:, None, :, None]
    index = index + (
        places.sequence * key.shape[2] if new.cu_seqlens_padded is None else new.cu_seqlens_padded[:-1, None]
    )

    def write(source: Tensor, target: Tensor) -> None:
        rows = source.transpose(1, 2).flatten(0, 1)
        target.copy_(rows[index.clamp(0, len(rows) - 1)].transpose(1, 2).where(is_new, target))

    for which, (source, target) in enumerate(((key, cache.keys), (value, cache.values))):
        if cache.scales is None:
            write(source, target)
        else:
            data, scales = compress_rows(source)
            write(data.view(torch.uint8), target.view(torch.uint8))
            write(scales[..., None], cache.scales[which][..., None])
    return query
