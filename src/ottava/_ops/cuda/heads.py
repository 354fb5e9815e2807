"""Between a packed projection and the queries, keys and values of attention."""

from functools import partial

import torch
from torch import Tensor

from ottava._core.formats import BLOCK
from ottava._core.operands import Outputs, OutputSpec
from ottava._core.specs import Heads, Rotary
from ottava._kernels.common.output import QuantOutput
from ottava._kernels.heads import Rotation, Strided, pack_heads_kernel
from ottava._ops.cuda.elementwise import cast
from ottava._ops.cuda.outputs import Result, Tile, produce, tile_for
from ottava._runtime.launch import Const, Count, Stride


def split_heads(packed: Tensor, heads: Heads, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns queries, keys and values as views of `packed` where that is possible, and otherwise of one new buffer."""
    outer, inner, width = packed.shape
    group_size, dim = heads.heads // heads.groups, heads.dim
    if rotary is not None or (heads.interleaved and group_size > 1):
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
            QuantOutput(packed),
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


def merge_heads(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, rotary: Rotary | None, spec: OutputSpec
) -> Outputs:
    batch, _, sequence, dim = query.shape
    outer, inner = (batch, sequence) if heads.batch_first else (sequence, batch)
    group_size = heads.heads // heads.groups
    sources = strided(query, heads, group_size), strided(key, heads, 0), strided(value, heads, 0)
    pack = partial(_pack, sources, outer, inner, heads, _rotation(rotary, heads, backward=True))
    if spec.block and dim % BLOCK:  # A block would straddle two heads.
        plain = query.new_empty((outer * inner, heads.width))
        pack(tile_for(None, halved=True), QuantOutput(plain))
        return cast(plain, plain.dtype, spec)
    tile = tile_for(spec.cast, halved=True)
    return produce(partial(pack, tile), tile.rows, Result(outer * inner, heads.width, query.dtype, query.device), spec)


def _layout(heads: Heads) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Returns, for queries, keys and values, the column at which the first group starts and the step to the next."""
    group_size, dim = heads.heads // heads.groups, heads.dim
    if heads.interleaved:
        step = (group_size + 2) * dim
        return (0, group_size * dim, (group_size + 1) * dim), (step, step, step)
    return (0, heads.heads * dim, (heads.heads + heads.groups) * dim), (group_size * dim, dim, dim)


def strided(x: Tensor, heads: Heads, group_size: int) -> Strided:
    """Returns the kernel's form of a tensor. `group_size` is 0 for keys and values."""
    if x.stride(3) != 1:
        x = x.contiguous()
    batch, head, sequence, _ = x.stride()
    outer, inner = (batch, sequence) if heads.batch_first else (sequence, batch)
    return Strided(x, *map(Stride, (outer, inner, head * (group_size or 1), head if group_size else 0)))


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
    out: QuantOutput,
) -> None:
    device, tokens = sources[0].data.get_device(), outer * inner
    programs = (heads.heads + 2 * heads.groups) * tile.programs(tokens, heads.dim)
    counts = map(Count, (tokens, inner, heads.groups, heads.heads // heads.groups))
    constants = Const(heads.dim), heads.interleaved, *tile.arguments
    pack_heads_kernel(device, programs, tile.options, *sources, rotation, out, *counts, *constants)
