"""Flash attention, and the steps around it. Each function has the signature and the meaning of its twin."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from ottava import _device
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
from ottava._kernels.launch import Const, Count, Options, Stride, early_start
from ottava._ops.fused import attention_tiles
from ottava._ops.pattern import Cache, CacheScales, Gradients, Pattern, Side, token_major
from ottava._records import Dropout, Rotary, ceil_div

_MOST_SPLITS = 32
_MOST_MEMBERS = 32  # The heads of one group that fit the rows of a decoding tile.
_ROTARY_ELEMENTS = 4096


def forward(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> tuple[Tensor, ...]:
    return _in_tiles(_problem(query, key, value, pattern, dropout), pattern.batch_first)


def _in_tiles(p: Problem, batch_first: bool) -> tuple[Tensor, Tensor]:
    query, device = p.query.data, p.query.data.get_device()
    output = token_major(query, p.value.channels, batch_first)
    log_totals = query.new_empty(query.shape[:3], dtype=torch.float32)
    rows, step, options = _tiling(p, device).forward
    programs = p.heads * _slots(p.queries, p.sequences, rows)
    attention_kernel(device, programs, options, p, _rows(output), log_totals, rows, step)
    return output, log_totals


def attend_to_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Cache,
    pattern: Pattern,
    rotary: Rotary | None,
    dropout: Dropout | None,
) -> Tensor:
    members, tokens = query.shape[2:4]
    if tokens == 1 and members <= _MOST_MEMBERS and dropout is None and pattern.queries.starts is None:
        rotation, positions = _rotation(rotary)
        return _decode(query, NewToken(_rows(key), _rows(value), positions, rotation), cache, pattern)
    query = append(query, key, value, cache, pattern, rotary)
    return _in_tiles(_problem(query, cache.keys, cache.values, pattern, dropout, cache.scales), pattern.batch_first)[0]


def _decode(query: Tensor, new: NewToken, cache: Cache, pattern: Pattern) -> Tensor:
    (batch, groups, members, _, _), (key, value, scales), device = query.shape, cache, query.get_device()
    heads, channels = groups * members, value.shape[3]
    p = _problem(query[:, 0], key, value, pattern, None, scales)
    p = p._replace(query=_rows(query.squeeze(3)), heads=Count(heads), members=Const(members))
    crowd, width = batch * groups / _device.chip(device).processors, max(p.key.width, p.value.width)
    tile = attention_tiles.decode_tile(p.members, width, query.itemsize, scales is not None, math.ceil(crowd))
    rows, step, options = tile
    # One program for each processor keeps memory busy. The split follows the room for keys, as a graph must serve
    # every length.
    splits = max(1, min(round(1 / crowd), ceil_div(key.shape[2], 2 * step), _MOST_SPLITS))
    output = parts = query.new_empty((batch, groups, p.members, channels))
    log_totals = None
    if splits > 1:
        parts = query.new_empty((batch * splits, *output.shape[1:]), dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:3])
    arguments: Any = p, new, _rows(parts), log_totals, Count(splits), rows, step, early_start(device, "long")
    decode_kernel(device, batch * splits * groups, options, *arguments)
    if splits > 1:
        sizes = Count(heads), Count(splits), p.value.channels, p.value.width, Const(_MOST_SPLITS)
        arguments = parts, log_totals, output, *sizes, early_start(device, "brief")
        combine_kernel(device, batch * heads, Options(), *arguments)
    return output.view(batch, heads, 1, channels)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    dropout: Dropout | None,
    made: tuple[Tensor, ...],
    for_bias: bool,
) -> Gradients:
    p, device, (output, log_totals) = _problem(query, key, value, pattern, dropout), query.get_device(), made
    query_grad, key_grad, value_grad = (token_major(x, x.shape[3], pattern.batch_first) for x in (query, key, value))
    _, (rows, step, options), key_tile = _tiling(p, device)
    slots = _slots(p.queries, p.sequences, rows)
    up = Upstream(_rows(grad), log_totals.new_empty((p.heads, slots * rows, 2)), Count(slots), rows)
    query_gradient_kernel(device, p.heads * slots, options, p, up, _rows(output), log_totals, _rows(query_grad), step)

    rows, step, options = key_tile
    programs = key.shape[1] * _slots(p.keys, p.sequences, rows)
    key_gradient_kernel(device, programs, options, p, up, _rows(key_grad), _rows(value_grad), rows, step)

    bias_grad = _bias_gradient(p, up, pattern.bias, step) if for_bias and pattern.bias is not None else None
    offsets_grad = None
    if pattern.offsets is not None:
        log_totals, means = up.stats.unbind(2)
        offsets_grad = -((pattern.offsets[:, None] * math.log2(math.e) - log_totals).exp2() * means).sum(1)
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
    (batch, groups, members, tokens, dim), (sequences, _, room, _) = query.shape, cache.keys.shape
    query = query if query.stride(4) == 1 else query.contiguous()
    new_query = query.new_empty((batch, groups * members, tokens, dim))
    new, cached = _layout(pattern.queries, tokens), _layout(pattern.keys, room)
    rotation, positions = _rotation(rotary)
    tensors = [_rows(x) for x in (query[:, 0], key, value, new_query, cache.keys, cache.values)]
    unit = math.gcd(*query.stride()[1:3]) or 1  # Groups and their members are both a whole number of these apart.
    tensors[0] = tensors[0]._replace(head=Stride(unit))
    rows = Const(1 if tokens == 1 else _ROTARY_ELEMENTS // max(x.width for x in tensors))
    programs = groups * (members + 2) * _slots(new, sequences, rows)
    counts = query.stride(1) // unit, query.stride(2) // unit, positions, sequences, groups, members
    arguments = *tensors, *_scales(cache.scales), new, cached, rotation, *map(Count, counts), rows
    append_kernel(key.get_device(), programs, Options(1 if rows == 1 else 4), *arguments)
    return new_query


def _rotation(rotary: Rotary | None) -> tuple[Rotation | None, Count]:
    """And for how many positions it has angles."""
    if rotary is None:
        return None, Count(0)
    query, key, interleaved = rotary
    return Rotation(query, key, Const(query.shape[1]), interleaved, False, False), Count(min(len(query), len(key)))


def _problem(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None, scales: CacheScales = None
) -> Problem:
    queries = keys = _layout(pattern.queries, query.shape[2])
    if keys.size != key.shape[2] or any(map(operator.is_not, pattern.keys, pattern.queries)):
        keys = _layout(pattern.keys, key.shape[2])
    sequences = len(query) if queries.starts is None else len(queries.starts) - 1
    everything = queries.size + keys.size
    before, after = (everything if n is None else min(n, everything) for n in (pattern.before, pattern.after))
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
        members=Const(query.shape[1] // key.shape[1]),
        before=Count(before),
        after=Count(after),
        scale=pattern.scale,
        softcap=pattern.softcap or None,
        hidden=None if pattern.hidden is None else _broadcast(pattern.hidden.view(torch.uint8)),
        bias=None if pattern.bias is None else _broadcast(pattern.bias),
        slopes=None if pattern.slopes is None else _broadcast(pattern.slopes[:, :, None, None]),
        offsets=pattern.offsets,
        dropout=dropout,
        bottom_right=pattern.bottom_right,
        pre_scale=pattern.pre_scale,
        is_plain=pattern.scale > 0 and not pattern.softcap and pattern.bias is None and pattern.slopes is None,
    )


def _tiling(p: Problem, device: int) -> attention_tiles.Tiling:
    width, crowded = max(p.key.width, p.value.width), not p.is_plain or p.hidden is not None or p.dropout is not None
    return attention_tiles.tiling(_device.chip(device).capability, width, p.query.data.itemsize, crowded)


def _rows(x: Tensor) -> Rows:
    """A tensor that a kernel writes has contiguous channels already."""
    channels = x.shape[3]
    if x.stride(3) != 1 and channels > 1:
        x = x.contiguous()
    batch, head, token, _ = x.stride()
    width = max(16, 1 << (channels - 1).bit_length())
    return Rows(x, Stride(batch), Stride(head), Stride(token), Const(channels), Const(width))


def _broadcast(x: Tensor) -> Broadcast:
    if x.stride(3) > 1 and x.shape[3] > 1:
        x = x.contiguous()
    sequence, head, query, key = (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return Broadcast(x, Stride(sequence), Stride(head), Stride(query), Const(key))


def _scales(scales: CacheScales) -> list[Broadcast | None]:
    return [None, None] if scales is None else [_broadcast(x[:, :, None]) for x in scales]


def _layout(side: Side, size: int) -> Layout:
    padding: Any = None
    extents = None
    if side.padding is not None:
        padding = side.padding.view(torch.uint8)
        extents = padding.new_empty((len(padding), 3), dtype=torch.int32)
        measure_kernel(padding.get_device(), len(padding), Options(8), padding, extents, Count(size), Const(4096))
    return Layout(Count(size), side.totals, side.starts, padding, extents)


def _slots(layout: Layout, sequences: int, rows: int) -> int:
    """How many tiles `find_tile` numbers."""
    return sequences * ceil_div(layout.size, rows) if layout.starts is None else layout.size // rows + sequences
