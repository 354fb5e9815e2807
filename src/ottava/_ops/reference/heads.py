"""Between a packed projection and the queries, keys and values `[batch, heads, sequence, dim]` of attention."""

import torch
from torch import Tensor

from ottava._core.operands import Outputs, OutputSpec
from ottava._core.specs import Heads, Rotary
from ottava._ops.layouts import view_heads
from ottava._ops.pattern import token_order
from ottava._ops.reference.quantize import outputs_of


def rotate(x: Tensor, angles: Tensor, interleaved: bool, backward: bool = False) -> Tensor:
    """Returns the rotary embedding of the leading channels of `x`, or its adjoint, in FP32. `angles` broadcasts."""
    return rotate_by(x, angles.cos(), angles.sin(), interleaved, backward)


def rotate_by(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    """Returns what `rotate` does, given the cosines and the sines."""

    def quarter_turn(t: Tensor) -> Tensor:
        if interleaved:
            return torch.stack((-t[..., 1::2], t[..., ::2]), -1).flatten(-2)
        first, second = t.tensor_split(2, -1)
        return torch.cat((-second, first), -1)

    turned, rest = x.float().tensor_split([cos.shape[-1]], -1)
    cross = -quarter_turn(turned * sin) if backward else quarter_turn(turned) * sin
    return torch.cat((turned * cos + cross, rest), -1)


def split_heads(packed: Tensor, heads: Heads, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values in a packed projection, rotated."""
    query, key, value = view_heads(packed, heads)
    query = query.flatten(1, 2)
    if rotary is not None:
        query = rotate(query, rotary.query, rotary.interleaved).to(packed.dtype)
        key = rotate(key, rotary.key, rotary.interleaved).to(packed.dtype)
    return query, key, value


def merge_heads(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, rotary: Rotary | None, spec: OutputSpec
) -> Outputs:
    """Returns the outputs of the gradient of the packed projection."""
    dtype = query.dtype
    if rotary is not None:
        query = rotate(query, rotary.query, rotary.interleaved, backward=True)
        key = rotate(key, rotary.key, rotary.interleaved, backward=True)
    parts = [part.float().permute(token_order(heads.batch_first)) for part in (query, key, value)]
    if heads.interleaved:
        parts = [part.unflatten(2, (heads.groups, part.shape[2] // heads.groups)) for part in parts]
    return outputs_of(torch.cat(parts, -2).flatten(2).flatten(0, 1), dtype, spec)
