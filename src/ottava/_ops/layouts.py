"""Where tokens and heads lie in attention's tensors. These are views and index arithmetic in plain PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._core.specs import Heads
from ottava._ops.pattern import Side


class Tokens(NamedTuple):
    """Facts about each token, as `[batch, tokens]`."""

    sequence: Tensor
    position: Tensor
    length: Tensor  # Of its sequence.
    real: Tensor


def locate(side: Side, batch: int, size: int, device: torch.device) -> Tokens:
    """Returns the sequence and the position of each token in a tensor with `batch` rows of `size` tokens."""
    position, sequence = torch.arange(size, device=device)[None], torch.arange(batch, device=device)[:, None]
    if side.padding is not None:
        real = ~side.padding
        leading, trailing = ((x.cumsum(1) == 0).sum(1, keepdim=True) for x in (real, real.flip(1)))
        return Tokens(*torch.broadcast_tensors(sequence, position - leading, size - leading - trailing, real))
    if side.cu_seqlens_padded is not None:
        sequence = torch.bucketize(position, side.cu_seqlens_padded[1:-1], right=True)
        position = position - side.cu_seqlens_padded[sequence]
    length = torch.full_like(sequence, size) if side.cu_seqlens is None else side.cu_seqlens.diff()[sequence]
    return Tokens(*torch.broadcast_tensors(sequence, position, length, (position >= 0) & (position < length)))


def angles_at(table: Tensor, tokens: Tokens, past: Tensor | None) -> Tensor:
    """Returns each token's row of `table`, when `past` tokens of its sequence came before.

    Only the device knows the lengths, so a token beyond the table gets NaN, which shows, and not a wrong angle.
    """
    position = tokens.position if past is None else tokens.position + past[tokens.sequence]
    position = position.where(tokens.real, 0)
    row = position.clamp(0, len(table) - 1)
    return table[row].where((row == position)[..., None], math.nan)


def view_heads(packed: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values in a packed projection, as views.

    Queries are `[batch, groups, group_size, sequence, dim]`.
    """
    group_size = heads.heads // heads.groups
    if heads.interleaved:
        parts = packed.unflatten(2, (heads.groups, group_size + 2, heads.dim)).split([group_size, 1, 1], 3)
    else:
        slots = packed.unflatten(2, (heads.heads + 2 * heads.groups, heads.dim))
        parts = [part.unflatten(2, (heads.groups, -1)) for part in slots.split([heads.heads, *[heads.groups] * 2], 2)]
    query, key, value = (part.movedim(int(heads.batch_first), 3) for part in parts)
    return query, key.squeeze(2), value.squeeze(2)
