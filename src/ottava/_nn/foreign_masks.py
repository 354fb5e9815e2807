"""Reads Hugging Face's masks, in which True or 1 attends, as masks in which True hides.

Transformer Engine (TE) ignores a mask under a causal mask type, so scripts pass these as they come. Padding at the end
of a row is left visible here: no real token can see it, and its own results are then TE's. Nothing here reads a value
on the host.
"""

from typing import Any

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.tensors import require_dense

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)  # Not uint8, which was once PyTorch's boolean.


def is_from_tokenizer(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype in _INTEGERS


def tokenizer_padding(mask: Tensor, batch: int, tokens: int) -> Tensor:
    """Returns the padding to hide, as booleans `[batch, tokens]`, for a mask that is 0 at padding."""
    require_dense("attention_mask", mask)
    if mask.shape != (batch, tokens):
        raise ValueError(
            f"An integer attention_mask is a tokenizer's, in which 1 attends. It must be [{batch}, {tokens}], not "
            f"{list(mask.shape)}"
        )
    real = mask != 0
    return ~real & _up_to_last(real)


def hidden_by(mask: Tensor) -> Tensor:
    """Returns what a 4-D boolean mask hides in causal self-attention, whether True hides in it or attends.

    True attends if the mask is causal that way round: it marks no later key, and each key that it marks is marked for
    its own query too. If True hid, that would blind tokens to themselves and let them see all their future. Two masks
    that hide do fit this, and keep their meaning: the first key alone, and the diagonal alone.
    """
    if mask.shape[2] != mask.shape[3] or mask.shape[2] < 2:
        return mask
    real = mask.diagonal(0, 2, 3)
    is_causal = ~mask.triu(1).any() & (mask.any(2) == real).all()
    attends = is_causal & real[..., 1:].any() & mask.diagonal(-1, 2, 3).any()
    shown = attends & ~_up_to_last(real)[:, :, None]
    return (mask ^ attends) & ~shown


def check_two_dimensional(batch: int, queries: int) -> None:
    """Refuses, or warns of, a boolean mask `[batch, keys]` under a mask type that reads it as `[queries, keys]`."""
    advice = (
        "A 2-D boolean attention_mask is read as [queries, keys], and True hides. Pass `~mask[:, None, None]` for "
        "Hugging Face's [batch, keys], in which True attends. Any mask of 4 dimensions is unambiguous"
    )
    if batch not in (1, queries):
        raise ValueError(advice)
    warn_once(advice + ".")


def _up_to_last(real: Tensor) -> Tensor:
    """Returns True for each token up to the last real one of its row."""
    return real.flip(-1).cumsum(-1).flip(-1) > 0
