"""Between a packed projection and the queries, keys and values of attention."""

from functools import partial

import torch
from torch import Tensor

from ottava._kernels.heads import Rotation, Strided, pack_heads_kernel
from ottava._kernels.launch import Const, Count, Stride
from ottava._kernels.sink import Sink
from ottava._ops.fused.outputs import produce, tile_for
from ottava._ops.fused.tiles import cast
from ottava._records import BLOCK, Forms, Heads, Rotary, Want, ceil_div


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
        _pack(tuple(sources), outer, inner, heads, _rotation(rotary, heads, backward=False), Sink(packed))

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
    launch = partial(_pack, sources, outer, inner, heads, _rotation(rotary, heads, backward=True))
    if want.cast is not None and want.cast.block and dim % BLOCK:  # A block would straddle two heads.
        plain = query.new_empty((outer * inner, heads.width))
        launch(Sink(plain))
        return cast(plain, plain.dtype, want)
    return produce(launch, want, outer * inner, heads.width, query.dtype, query.device)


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
    sources: tuple[Strided, ...], outer: int, inner: int, heads: Heads, rotation: Rotation | None, sink: Sink
) -> None:
    options, rows, columns = tile_for(sink)
    options = options._replace(gluon=False)
    programs = ceil_div(outer * inner, rows) * (heads.heads + 2 * heads.groups) * ceil_div(heads.dim, columns)
    sizes = (
        Count(outer * inner),
        Count(inner),
        Count(heads.groups),
        Count(heads.heads // heads.groups),
        Const(heads.dim),
    )
    device = sources[0].data.get_device()
    pack_heads_kernel(device, programs, options, *sources, rotation, sink, *sizes, heads.interleaved, rows, columns)
