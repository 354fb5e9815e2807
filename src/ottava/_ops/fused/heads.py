"""Between a packed projection and the queries, keys and values of attention."""

from functools import partial

import torch
from torch import Tensor

from ottava._kernels.heads import Rotation, Strided, pack_heads_kernel
from ottava._kernels.launch import Const, Count, Stride
from ottava._kernels.sink import Sink
from ottava._ops.fused.outputs import Result, Tile, produce, tile_for
from ottava._ops.fused.tiles import cast
from ottava._records import BLOCK, Forms, Heads, Rotary, Want


def split_heads(packed: Tensor, heads: Heads, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
    """The results are views of `packed` where that is possible, and otherwise of one new buffer."""
    outer, inner, width = packed.shape
    members, dim = heads.heads // heads.groups, heads.dim
    if rotary is not None or (heads.interleaved and members > 1):
        starts, steps = _layout(heads)
        flat = packed.view(-1)
        sources = (
            Strided(flat[start:], *map(Stride, (inner * width, width, step, dim if index == 0 else 0)))
            for index, (start, step) in enumerate(zip(starts, steps, strict=True))
        )
        heads, packed = heads._replace(interleaved=False), torch.empty_like(packed)
        _pack(
            tuple(sources),
            outer,
            inner,
            heads,
            _rotation(rotary, heads, backward=False),
            tile_for(None, halved=True),
            Sink(packed),
        )

    starts, steps = _layout(heads)
    step, offset = steps[1], packed.storage_offset()
    batch, sequence = (outer, inner) if heads.batch_first else (inner, outer)
    strides = (inner * width, step, width, 1) if heads.batch_first else (width, step, inner * width, 1)
    return (
        packed.as_strided((batch, heads.heads, sequence, dim), strides, offset),
        packed.as_strided((batch, heads.groups, sequence, dim), strides, offset + starts[1]),
        packed.as_strided((batch, heads.groups, sequence, dim), strides, offset + starts[2]),
    )


def merge_heads(query: Tensor, key: Tensor, value: Tensor, heads: Heads, rotary: Rotary | None, want: Want) -> Forms:
    batch, _, sequence, dim = query.shape
    outer, inner = (batch, sequence) if heads.batch_first else (sequence, batch)
    members = heads.heads // heads.groups
    sources = _strided(query, heads, members), _strided(key, heads, 0), _strided(value, heads, 0)
    pack = partial(_pack, sources, outer, inner, heads, _rotation(rotary, heads, backward=True))
    if want.cast is not None and want.cast.block and dim % BLOCK:  # A block would straddle two heads.
        plain = query.new_empty((outer * inner, heads.width))
        pack(tile_for(None, halved=True), Sink(plain))
        return cast(plain, plain.dtype, want)
    tile = tile_for(want.cast, halved=True)
    return produce(partial(pack, tile), tile.rows, Result(outer * inner, heads.width, query.dtype, query.device), want)


def _layout(heads: Heads) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """For queries, keys and values: the column at which the first group starts, and the step to the next."""
    members, dim = heads.heads // heads.groups, heads.dim
    if heads.interleaved:
        step = (members + 2) * dim
        return (0, members * dim, (members + 1) * dim), (step, step, step)
    return (0, heads.heads * dim, (heads.heads + heads.groups) * dim), (members * dim, dim, dim)


def _strided(x: Tensor, heads: Heads, members: int) -> Strided:
    """`members` is 0 for keys and values."""
    if x.stride(3) != 1:
        x = x.contiguous()
    batch, head, sequence, _ = x.stride()
    outer, inner = (batch, sequence) if heads.batch_first else (sequence, batch)
    return Strided(x, *map(Stride, (outer, inner, head * (members or 1), head if members else 0)))


def _rotation(rotary: Rotary | None, heads: Heads, backward: bool) -> Rotation | None:
    if rotary is None:
        return None
    channels = Const(rotary.query.shape[1])
    return Rotation(rotary.query, rotary.key, channels, rotary.interleaved, backward, heads.batch_first)


def _pack(
    sources: tuple[Strided, ...],
    outer: int,
    inner: int,
    heads: Heads,
    rotation: Rotation | None,
    tile: Tile,
    sink: Sink,
) -> None:
    device, tokens = sources[0].data.get_device(), outer * inner
    programs = (heads.heads + 2 * heads.groups) * tile.programs(tokens, heads.dim)
    counts = map(Count, (tokens, inner, heads.groups, heads.heads // heads.groups))
    constants = Const(heads.dim), heads.interleaved, *tile.arguments
    pack_heads_kernel(device, programs, tile.options, *sources, rotation, sink, *counts, *constants)
