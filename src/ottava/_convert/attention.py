"""The attention of a converted decoder layer: Ottava's if its mask is a pattern, and otherwise SDPA as before."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ottava._blocks.attention import Attention, attend
from ottava._convert.masks import CAUSAL, Mask, packed
from ottava._core import torch_internals
from ottava._ops.attention import attend_densely, select, select_dense
from ottava._ops.pattern import Pattern


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
    """Returns attention `[batch, tokens, heads, dim]` over tensors `[batch, heads, tokens, dim]`.

    `module` is the layer's own attention, and `options` are the layer's other arguments.
    """
    batch, _, tokens, _ = query.shape
    pattern = pattern_of(module, query, batch, tokens, mask, options) if tokens == key.shape[2] else None
    if pattern is None:
        mask, options = mask.dense() if isinstance(mask, Mask) else mask, options | _dropout_and_scaling(module)
        return _sdpa()[0]["sdpa"](module, query, key, value, mask, **options)[0]
    key, value = key.to(query.dtype), value.to(query.dtype)  # A cache may hold another type.
    if (how := how_to_attend(module, query, query.shape, key.shape, pattern)) is None:
        return attend_densely(query, key, value, True, *_dropout_and_scaling(module).values()).transpose(1, 2)
    if not packs_rows(pattern, batch):
        return attend(query, key, value, how, twice=True).transpose(1, 2)
    query, key, value = (x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (query, key, value))
    return attend(query, key, value, how, twice=True)[0].transpose(0, 1).unflatten(0, (batch, tokens))


def pattern_of(module: Any, x: Tensor, batch: int, tokens: int, mask: Any, options: dict[str, Any]) -> Pattern | None:
    """Returns the pattern of self-attention over tensors like `x`, or None if this call is left to SDPA."""
    functions, stock = _sdpa()
    if tokens < 2 or functions["sdpa"] is not stock or torch_internals.sdpa_is_replaced():
        return None  # Sequence parallelism, for one, puts its own code in the place of SDPA.
    if mask is None:
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        pattern = CAUSAL if is_causal else None
    elif isinstance(mask, Mask) and mask.shape == (batch, 1, tokens, tokens) and mask.device == x.device:
        pattern = mask.pattern()
    else:
        return None
    bounds = options.get("cu_seq_lens_q")
    if pattern is None or bounds is None or batch > 1 or pattern.keys.padding is not None:
        return pattern
    if bounds.ndim != 1 or len(bounds) < 2 or bounds.is_floating_point():
        raise ValueError(f"cu_seq_lens_q must be a vector of integers from 0 on, not {bounds!r}")
    return packed(pattern, bounds.to(x.device))


def packs_rows(pattern: Pattern, batch: int) -> bool:
    """Returns whether the rows of a batch must be joined, because the kernels take packed documents in one row."""
    return batch > 1 and pattern.keys.cu_seqlens is not None


def how_to_attend(
    module: Any, x: Tensor, query: Sequence[int], key: Sequence[int], pattern: Pattern
) -> Attention | None:
    """Returns how the attention block runs on tensors of these shapes that are like `x`, or None if only SDPA can."""
    dropout, scale = _dropout_and_scaling(module).values()
    backend = select_dense(x, query, key, True, dropout) if pattern is CAUSAL else select(x, channels=query[3])
    return None if backend is None else Attention(backend, pattern._replace(scale=scale), dropout)


def _dropout_and_scaling(module: Any) -> dict[str, float]:
    return {"dropout": float(module.attention_dropout) if module.training else 0.0, "scaling": float(module.scaling)}


@functools.cache
def _sdpa() -> tuple[Any, Any]:
    """Returns transformers' table of attention functions, and SDPA's as it ships."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS, sdpa_attention_forward
