"""Launches flash attention and the steps around it. See `interface.FullAttentionOps`."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from ottava._core.sizes import ceil_div, next_power_of_2
from ottava._core.specs import Dropout, Rotary
from ottava._kernels.attention.backward import (
    Counts,
    Upstream,
    bias_gradient_kernel,
    key_gradient_kernel,
    query_gradient_kernel,
)
from ottava._kernels.attention.cache import append_kernel
from ottava._kernels.attention.decode import NewToken, combine_kernel, decode_kernel
from ottava._kernels.attention.forward import attention_kernel
from ottava._kernels.attention.rotary import rotate_kernel
from ottava._kernels.attention.scores import Broadcast, Problem
from ottava._kernels.attention.sequences import Layout, Rows, measure_kernel
from ottava._kernels.heads import Rotation
from ottava._ops.cuda import attention_tiles
from ottava._ops.pattern import AttentionResult, Cache, CacheScales, Gradients, Pattern, Side, token_major
from ottava._runtime import hardware
from ottava._runtime.launch import Const, Count, Options, Stride, pdl_mode

_MOST_SPLITS = 32
_LARGEST_GROUP = 32  # The heads of one group that fit the rows of a decoding tile.
_ROTARY_ELEMENTS = 4096


def forward(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> AttentionResult:
    return _launch_forward(_problem(query, key, value, pattern, dropout), pattern.batch_first)


def _launch_forward(p: Problem, batch_first: bool) -> AttentionResult:
    query, device = p.query.data, p.query.data.get_device()
    output = token_major(query, p.value.channels, batch_first)
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    rows, step, options = _tiling(p, device).forward
    programs = p.heads * _slots(p.queries, p.sequences, rows)
    attention_kernel(device, programs, options, p, _rows(output), lse, rows, step)
    return AttentionResult(output, lse, lse_base=2.0)


def attend_to_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Cache,
    pattern: Pattern,
    rotary: Rotary | None,
    dropout: Dropout | None,
) -> Tensor:
    group_size, tokens = query.shape[2:4]
    if tokens == 1 and group_size <= _LARGEST_GROUP and dropout is None and pattern.queries.cu_seqlens_padded is None:
        rotation, positions = _rotation(rotary)
        return _decode(query, NewToken(_rows(key), _rows(value), positions, rotation), cache, pattern)
    query = append(query, key, value, cache, pattern, rotary)
    return _launch_forward(
        _problem(query, cache.keys, cache.values, pattern, dropout, cache.scales), pattern.batch_first
    ).output


def _decode(query: Tensor, new: NewToken, cache: Cache, pattern: Pattern) -> Tensor:
    """Returns attention from one new token of each sequence, which the kernel also appends to the cache."""
    (batch, groups, group_size, _, _), (key, value, scales), device = query.shape, cache, query.get_device()
    heads, channels = groups * group_size, value.shape[3]
    p = _problem(query[:, 0], key, value, pattern, None, scales)
    p = p._replace(query=_rows(query.squeeze(3)), heads=Count(heads), group_size=Const(group_size))
    programs_per_sm, width = batch * groups / hardware.chip(device).num_sms, max(p.key.width, p.value.width)
    tile = attention_tiles.decode_tile(
        p.group_size, width, query.itemsize, scales is not None, math.ceil(programs_per_sm)
    )
    rows, step, options = tile
    # One program for each SM keeps memory busy. The split follows the room for keys, as a graph must serve
    # every length.
    splits = max(1, min(round(1 / programs_per_sm), ceil_div(key.shape[2], 2 * step), _MOST_SPLITS))
    output = parts = query.new_empty((batch, groups, p.group_size, channels))
    lse = None
    if splits > 1:
        parts = query.new_empty((batch * splits, *output.shape[1:]), dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:3])
    arguments: Any = p, new, _rows(parts), lse, Count(splits), rows, step, pdl_mode(device, "trigger_after_wait")
    decode_kernel(device, batch * splits * groups, options, *arguments)
    if splits > 1:
        sizes = Count(heads), Count(splits), p.value.channels, p.value.width, Const(_MOST_SPLITS)
        arguments = parts, lse, output, *sizes, pdl_mode(device, "trigger_before_wait")
        combine_kernel(device, batch * heads, Options(), *arguments)
    return output.view(batch, heads, 1, channels)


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
    p, device = _problem(query, key, value, pattern, dropout), query.get_device()
    output, lse = result.output, result.lse
    query_grad, key_grad, value_grad = (token_major(x, x.shape[3], pattern.batch_first) for x in (query, key, value))
    _, (rows, step, options), key_tile = _tiling(p, device)
    slots = _slots(p.queries, p.sequences, rows)
    up = Upstream(_rows(grad), lse.new_empty((p.heads, slots * rows, 2)), Count(slots), rows)
    query_gradient_kernel(device, p.heads * slots, options, p, up, _rows(output), lse, _rows(query_grad), step)

    rows, step, options = key_tile
    programs = key.shape[1] * _slots(p.keys, p.sequences, rows)
    key_gradient_kernel(device, programs, options, p, up, _rows(key_grad), _rows(value_grad), rows, step)

    bias_grad = _bias_gradient(p, up, pattern.bias, step) if for_bias and pattern.bias is not None else None
    offsets_grad = None
    if pattern.offsets is not None:
        lse, means = up.stats.unbind(2)
        offsets_grad = -((pattern.offsets[:, None] * math.log2(math.e) - lse).exp2() * means).sum(1)
    return Gradients(query_grad, key_grad, value_grad, bias_grad, offsets_grad)


def _bias_gradient(p: Problem, up: Upstream, bias: Tensor, size: Const) -> Tensor:
    counts = p.sequences, p.heads, ceil_div(p.queries.size, size), ceil_div(p.keys.size, size)
    owned = Counts._make(Count(1 if extent == 1 else count) for extent, count in zip(bias.shape, counts, strict=True))
    summed = Counts._make(Count(count // own) for count, own in zip(counts, owned, strict=True))
    grad = bias.new_empty(bias.shape)
    arguments = _broadcast(grad), owned, summed, size, bias.shape[2] == 1, bias.shape[3] == 1
    bias_gradient_kernel(bias.get_device(), math.prod(owned), Options(), p, up, *arguments)
    return grad


def rotate(x: Tensor, angles: Tensor, interleaved: bool, backward: bool) -> Tensor:
    (batch, heads, tokens, dim), source, angles = x.shape, _rows(x), angles.contiguous()
    y, layout = token_major(x, dim, x.stride(0) >= x.stride(2)), _layout(Side(), tokens)
    rotation = Rotation(angles, angles, Const(angles.shape[2]), interleaved, backward, False)
    rows = Const(max(1, _ROTARY_ELEMENTS // source.width))
    arguments = source, _rows(y), layout, rotation, Count(tokens if len(angles) > 1 else 0), Count(heads), rows
    rotate_kernel(x.get_device(), heads * _slots(layout, batch, rows), Options(), *arguments)
    return y


def append(query: Tensor, key: Tensor, value: Tensor, cache: Cache, pattern: Pattern, rotary: Rotary | None) -> Tensor:
    """Writes new keys and values at the end of each sequence in `cache`, and returns the rotated queries."""
    (batch, groups, group_size, tokens, dim), (sequences, _, room, _) = query.shape, cache.keys.shape
    query = query if query.stride(4) == 1 else query.contiguous()
    new_query = query.new_empty((batch, groups * group_size, tokens, dim))
    new, cached = _layout(pattern.queries, tokens), _layout(pattern.keys, room)
    rotation, positions = _rotation(rotary)
    tensors = [_rows(x) for x in (query[:, 0], key, value, new_query, cache.keys, cache.values)]
    unit = math.gcd(*query.stride()[1:3]) or 1  # Groups and their members are both a whole number of these apart.
    tensors[0] = tensors[0]._replace(head=Stride(unit))
    rows = Const(1 if tokens == 1 else _ROTARY_ELEMENTS // max(x.width for x in tensors))
    programs = groups * (group_size + 2) * _slots(new, sequences, rows)
    counts = query.stride(1) // unit, query.stride(2) // unit, positions, sequences, groups, group_size
    arguments = *tensors, *_scales(cache.scales), new, cached, rotation, *map(Count, counts), rows
    append_kernel(key.get_device(), programs, Options(1 if rows == 1 else 4), *arguments)
    return new_query


def _rotation(rotary: Rotary | None) -> tuple[Rotation | None, Count]:
    """Returns the kernels' form of `rotary`, and the number of positions that it has angles for."""
    if rotary is None:
        return None, Count(0)
    query, key, interleaved = rotary
    return Rotation(query, key, Const(query.shape[1]), interleaved, False, False), Count(min(len(query), len(key)))


def _problem(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None, scales: CacheScales = None
) -> Problem:
    """Returns the kernels' description of a call."""
    queries = keys = _layout(pattern.queries, query.shape[2])
    if keys.size != key.shape[2] or any(map(operator.is_not, pattern.keys, pattern.queries)):
        keys = _layout(pattern.keys, key.shape[2])
    sequences = len(query) if queries.cu_seqlens_padded is None else len(queries.cu_seqlens_padded) - 1
    everything = queries.size + keys.size
    before, after = (
        everything if n is None else min(n, everything) for n in (pattern.window_left, pattern.window_right)
    )
    key_scales, value_scales = _scales(scales)
    return Problem(
        query=_rows(query),
        key=_rows(key),
        value=_rows(value),
        key_scales=key_scales,
        value_scales=value_scales,
        queries=queries,
        keys=keys,
        sequences=Count(sequences),
        heads=Count(query.shape[1]),
        group_size=Const(query.shape[1] // key.shape[1]),
        window_left=Count(before),
        window_right=Count(after),
        scale=pattern.scale,
        softcap=pattern.softcap or None,
        mask=None if pattern.mask is None else _broadcast(pattern.mask.view(torch.uint8)),
        bias=None if pattern.bias is None else _broadcast(pattern.bias),
        slopes=None if pattern.slopes is None else _broadcast(pattern.slopes[:, :, None, None]),
        offsets=pattern.offsets,
        dropout=dropout,
        bottom_right=pattern.bottom_right,
        by_index=pattern.by_index,
        pre_scale=pattern.pre_scale,
        is_plain=pattern.scale > 0 and not pattern.softcap and pattern.bias is None and pattern.slopes is None,
    )


def _tiling(p: Problem, device: int) -> attention_tiles.Tiling:
    width, heavy_scores = max(p.key.width, p.value.width), not p.is_plain or p.mask is not None or p.dropout is not None
    return attention_tiles.tiling(hardware.chip(device).capability, width, p.query.data.itemsize, heavy_scores)


def _rows(x: Tensor) -> Rows:
    """Returns the kernels' form of a tensor, which is copied unless its channels are contiguous, as an output's are."""
    channels = x.shape[3]
    if x.stride(3) != 1 and channels > 1:
        x = x.contiguous()
    batch, head, token, _ = x.stride()
    width = max(16, next_power_of_2(channels))
    return Rows(x, Stride(batch), Stride(head), Stride(token), Const(channels), Const(width))


def _broadcast(x: Tensor) -> Broadcast:
    if x.stride(3) > 1 and x.shape[3] > 1:
        x = x.contiguous()
    sequence, head, query, key = (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return Broadcast(x, Stride(sequence), Stride(head), Stride(query), Const(key))


def _scales(scales: CacheScales) -> list[Broadcast | None]:
    return [None, None] if scales is None else [_broadcast(x[:, :, None]) for x in scales]


def _layout(side: Side, size: int) -> Layout:
    """Returns the kernels' form of a `Side`. With a padding mask, that takes a launch."""
    padding: Any = None
    extents = None
    if side.padding is not None:
        padding = side.padding.view(torch.uint8)
        extents = padding.new_empty((len(padding), 3), dtype=torch.int32)
        measure_kernel(padding.get_device(), len(padding), Options(8), padding, extents, Count(size), Const(4096))
    return Layout(Count(size), side.cu_seqlens, side.cu_seqlens_padded, padding, extents)


def _slots(layout: Layout, sequences: int, rows: int) -> int:
    """Returns how many tiles `find_tile` numbers."""
    return (
        sequences * ceil_div(layout.size, rows) if layout.cu_seqlens_padded is None else layout.size // rows + sequences
    )
