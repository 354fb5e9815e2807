"""Between a packed projection and the queries, keys and values `[batch, heads, sequence, dim]` of attention."""

import torch
from torch import Tensor

from ottava._ops.pattern import token_order
from ottava._ops.twins.quantize import deliver
from ottava._records import Forms, Heads, Rotary, Want


def rotate(x: Tensor, angles: Tensor, interleaved: bool, backward: bool = False) -> Tensor:
    """The rotary embedding of the leading channels of `x`, or its adjoint, in FP32. `angles` broadcasts."""

    def quarter_turn(t: Tensor) -> Tensor:
        if interleaved:
            return torch.stack((-t[..., 1::2], t[..., ::2]), -1).flatten(-2)
        first, second = t.tensor_split(2, -1)
        return torch.cat((-second, first), -1)

    turned, rest = x.float().tensor_split([angles.shape[-1]], -1)
    cross = -quarter_turn(turned * angles.sin()) if backward else quarter_turn(turned) * angles.sin()
    return torch.cat((turned * angles.cos() + cross, rest), -1)


def view_heads(packed: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Views of a packed projection `[outer, inner, width]`. Queries are `[batch, groups, members, sequence, dim]`."""
    members = heads.heads // heads.groups
    if heads.interleaved:
        parts = packed.unflatten(2, (heads.groups, members + 2, heads.dim)).split([members, 1, 1], 3)
    else:
        slots = packed.unflatten(2, (heads.heads + 2 * heads.groups, heads.dim))
        parts = [part.unflatten(2, (heads.groups, -1)) for part in slots.split([heads.heads, *[heads.groups] * 2], 2)]
    query, key, value = (part.movedim(int(heads.batch_first), 3) for part in parts)
    return query, key.squeeze(2), value.squeeze(2)


def split_heads(packed: Tensor, heads: Heads, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values from a packed projection `[outer, inner, width]`."""
    query, key, value = view_heads(packed, heads)
    query = query.flatten(1, 2)
    if rotary is not None:
        query = rotate(query, rotary.query, rotary.interleaved).to(packed.dtype)
        key = rotate(key, rotary.key, rotary.interleaved).to(packed.dtype)
    return query, key, value


def merge_heads(query: Tensor, key: Tensor, value: Tensor, heads: Heads, rotary: Rotary | None, want: Want) -> Forms:
    """The backward of `split_heads`, as a matrix `[tokens, width]`."""
    dtype = query.dtype
    if rotary is not None:
        query = rotate(query, rotary.query, rotary.interleaved, backward=True)
        key = rotate(key, rotary.key, rotary.interleaved, backward=True)
    parts = [part.float().permute(token_order(heads.batch_first)) for part in (query, key, value)]
    if heads.interleaved:
        parts = [part.unflatten(2, (heads.groups, part.shape[2] // heads.groups)) for part in parts]
    return deliver(torch.cat(parts, -2).flatten(2).flatten(0, 1), dtype, want)
