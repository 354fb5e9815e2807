"""The attention of a converted decoder layer: Ottava's if its mask is a pattern, and otherwise SDPA as before."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._blocks.attention import Attention, attend
from ottava._convert.masks import CAUSAL, Mask, may_read_values, packed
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
        mask = document_mask(module, query, batch, tokens, mask, options)
        mask, options = mask.dense() if isinstance(mask, Mask) else mask, options | _dropout_and_scaling(module)
        return _sdpa()[0]["sdpa"](module, query, key, value, mask, **options)[0]
    key, value = key.to(query.dtype), value.to(query.dtype)  # A cache may hold another type.
    if (how := how_to_attend(module, query, query.shape, key.shape, pattern)) is None:
        return attend_densely(query, key, value, True, *_dropout_and_scaling(module).values()).transpose(1, 2)
    if not packs_rows(pattern, batch):
        return attend(query, key, value, how, double_backward=True).transpose(1, 2)
    query, key, value = (x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (query, key, value))
    return attend(query, key, value, how, double_backward=True)[0].transpose(0, 1).unflatten(0, (batch, tokens))


def pattern_of(module: Any, x: Tensor, batch: int, tokens: int, mask: Any, options: dict[str, Any]) -> Pattern | None:
    """Returns the pattern of self-attention over tensors like `x`, or None if this call is left to SDPA."""
    if tokens < 2 or _sdpa_is_replaced():
        return None
    if mask is None:
        pattern = CAUSAL if _is_causal(module, options) else None
    elif isinstance(mask, Mask) and mask.shape == (batch, 1, tokens, tokens) and mask.device == x.device:
        pattern = mask.pattern()
    else:
        return None
    if pattern is None or (bounds := _document_bounds(batch, tokens, options)) is None:
        return pattern
    return packed(pattern, bounds.to(x.device)) if pattern.keys.padding is None else None


def document_mask(module: Any, x: Tensor, batch: int, tokens: int, mask: Any, options: dict[str, Any]) -> Any:
    """Returns a mask for transformers' own attention that also separates the documents of `cu_seq_lens_q`.

    Its SDPA and its eager attention ignore that argument, so documents would mix wherever a layer is not fused.
    """
    if tokens < 2 or _sdpa_is_replaced() or (mask is not None and mask.shape[-2:] != (tokens, tokens)):
        return mask
    if module.config._attn_implementation not in (("sdpa",) if mask is None else ("sdpa", "eager")):
        return mask
    if (bounds := _document_bounds(batch, tokens, options)) is None:
        return mask
    document = torch.bucketize(torch.arange(tokens, device=x.device), bounds.to(x.device), right=True)
    together = (document[:, None] == document)[None, None]
    if mask is None:
        return together.tril() if _is_causal(module, options) else together
    return mask.masked_fill(~together, torch.finfo(mask.dtype).min) if mask.is_floating_point() else mask & together


def _document_bounds(batch: int, tokens: int, options: dict[str, Any]) -> Tensor | None:
    """Returns a collator's `cu_seq_lens_q`, if the batch is one row. Its values are checked only on a CPU."""
    bounds = options.get("cu_seq_lens_q")
    if bounds is None or batch > 1:
        return None
    is_vector = bounds.ndim == 1 and len(bounds) > 1 and not bounds.is_floating_point()
    can_read = is_vector and bounds.is_cpu and not torch.compiler.is_compiling() and may_read_values(bounds.device)
    if not is_vector or (can_read and (bounds[0] != 0 or bounds[-1] != tokens or (bounds.diff() < 0).any())):
        raise ValueError(f"cu_seq_lens_q must be a vector of integers that rise from 0 to {tokens}, not {bounds!r}")
    return bounds


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    return getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]


@torch_internals.constant_under_dynamo
def _sdpa_is_replaced() -> bool:
    """Returns whether something, such as sequence parallelism, has put its own code in the place of SDPA."""
    functions, stock = _sdpa()
    return functions["sdpa"] is not stock or torch_internals.sdpa_is_replaced()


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
