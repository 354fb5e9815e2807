"""Checks the arguments that say what attention sees, and turns them into a `Pattern`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._nn import checks, foreign_masks
from ottava._nn.layouts import check_tensor
from ottava._ops.pattern import Pattern, Side

Window = tuple[int, int] | None
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# PyTorch's backends serve these two. They are recognised by identity.
CAUSAL, UNMASKED = Pattern(window_right=0), Pattern()

_MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_padding",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


class AttentionOptions(NamedTuple):
    """The arguments of `DotProductAttention.forward` that shape attention, with the constructor's values filled in."""

    attn_mask_type: str
    window_size: Window
    bottom_right_diagonal: bool | None
    softcap: float
    core_attention_bias_type: str = "no_bias"
    core_attention_bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    attention_mask: Any = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    inference_params: Any = None


def options_of(
    module: Any, mask_type: str | None, window: Window, bottom_right: bool | None, softcap: float | None, *others: Any
) -> AttentionOptions:
    """Returns the options of a call, with the module's own for those that are None."""
    return AttentionOptions(
        mask_type or module.attn_mask_type,
        module.window_size if window is None else window,
        module.bottom_right_diagonal if bottom_right is None else bottom_right,
        module.softcap if softcap is None else softcap,
        *others,
    )


class Sizes(NamedTuple):
    """The shape of the scores."""

    batch: int
    heads: int
    queries: int
    keys: int


def checked_mask_type(mask_type: str) -> str:
    mask_type = mask_type.replace(",", "_") if isinstance(mask_type, str) else mask_type
    checks.one_of("The mask type (attn_mask_type)", mask_type, _MASK_TYPES)
    return mask_type


def checked_window(window: Window, mask_type: str) -> Window:
    """Returns the sliding window, or None if it is unbounded or is the mask type's own."""
    if window is None:
        return None
    if not isinstance(window, tuple | list) or len(window) != 2 or any(type(n) is not int or n < -1 for n in window):
        raise ValueError(f"window_size must be two integers, each a number of keys or -1 for all, not {window!r}")
    before, after = window
    return None if before == -1 and (after == -1 or (after == 0 and "causal" in mask_type)) else (before, after)


def checked_softcap(softcap: float) -> float:
    return float(checks.not_negative("softcap", softcap))


def checked_pattern(
    options: AttentionOptions, sizes: Sizes, packed: bool, cross: bool, device: torch.device
) -> Pattern:
    """Returns the pattern of a call.

    Its `inference_params`, if there is one, must already be known to fit the input.
    """
    mask_type, window, bottom_right, softcap, bias_type, *tensors = options
    is_plain = not (packed or softcap) and bias_type == "no_bias" and all(x is None for x in tensors)
    if is_plain and window is None and mask_type in ("causal", "no_mask"):
        return CAUSAL if mask_type == "causal" else UNMASKED

    mask_type, cache = checked_mask_type(mask_type), options.inference_params
    window, causal = checked_window(window, mask_type), "causal" in mask_type
    if (packed or cache is not None) and "padding" not in mask_type:
        user = "The format 'thd'" if packed else "inference_params"
        raise ValueError(f"{user} needs a padding mask type, such as 'padding_causal', not {mask_type!r}")
    if (packed or cache is not None) and options.attention_mask is not None:
        raise ValueError(
            f"attention_mask cannot be applied: {'cu_seqlens' if packed else 'pre_step'} gives the lengths"
        )
    if mask_type == "arbitrary" and options.attention_mask is None:
        raise ValueError("The mask type 'arbitrary' needs an attention_mask")
    if cache is not None:
        (queries, keys), hidden = cache._sides(sizes.batch, packed), None
        sizes = sizes._replace(keys=cache.max_sequence_length)
    else:
        queries, keys, hidden = _sides(options, mask_type, sizes, packed, cross, device)

    if causal:
        bottom_right = "bottom_right" in mask_type or cache is not None
    bottom_right = bottom_right is None or bool(bottom_right)
    is_aligned = not (causal and bottom_right) or sizes.queries == sizes.keys
    before, after = (None if reach == -1 else reach for reach in window or (-1, -1))
    if is_plain and is_aligned and before is None and (causal or after is None):
        return CAUSAL if causal else UNMASKED
    bias, slopes = _bias(options, sizes, queries, device)
    numbers = before, 0 if causal else after, bottom_right, bias_type == "pre_scale_bias", checked_softcap(softcap)
    return Pattern(queries, keys, hidden, bias, slopes, None, *numbers)


def _sides(
    options: AttentionOptions, mask_type: str, sizes: Sizes, packed: bool, cross: bool, device: torch.device
) -> tuple[Side, Side, Tensor | None]:
    """Returns the queries' and the keys' `Side`, and the part of `attention_mask` that is not padding."""
    batch, is_self = None if packed else sizes.batch, not cross and sizes.queries == sizes.keys
    given = options.cu_seqlens_q, options.cu_seqlens_q_padded
    queries = checked_side("cu_seqlens_q", *given, batch, sizes.queries, device)
    if is_self and options.cu_seqlens_kv is None and options.cu_seqlens_kv_padded is None:
        keys = queries
    else:
        if packed and is_self and (options.cu_seqlens_q_padded is None) != (options.cu_seqlens_kv_padded is None):
            raise ValueError("In self-attention, cu_seqlens_q_padded and cu_seqlens_kv_padded must be given together")
        given = options.cu_seqlens_kv, options.cu_seqlens_kv_padded
        keys = checked_side("cu_seqlens_kv", *given, batch, sizes.keys, device)
    if (
        queries.cu_seqlens is not None
        and keys.cu_seqlens is not None
        and len(queries.cu_seqlens) != len(keys.cu_seqlens)
    ):
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must describe the same number of sequences")

    mask = options.attention_mask
    if mask is None:
        if "padding" in mask_type and queries.cu_seqlens is None and keys.cu_seqlens is None:
            raise ValueError(f"The mask type {mask_type!r} needs an attention_mask, or cu_seqlens_q and cu_seqlens_kv")
        return queries, keys, None
    if isinstance(mask, tuple | list):
        if len(mask) != 2:
            raise ValueError(f"attention_mask must be one tensor, or one for queries and one for keys, not {len(mask)}")
        if is_self and "causal" in mask_type:  # If they differed, the diagonal would move, and show later tokens.
            raise ValueError("Causal self-attention takes one attention_mask for queries and keys, not a pair")
        queries = _padded(queries, mask[0], sizes.batch, sizes.queries, device)
        return queries, _padded(keys, mask[1], sizes.batch, sizes.keys, device), None
    is_decoder = is_self and "causal" in mask_type
    if is_decoder and "padding" not in mask_type and foreign_masks.is_from_tokenizer(mask):
        mask, mask_type = foreign_masks.tokenizer_padding(mask, sizes.batch, sizes.keys), "padding"
    _check_mask(mask, device)
    if "padding" not in mask_type or (mask.ndim == 4 and mask.shape[1:3] != (1, 1)):
        if mask.ndim == 3 and len(mask) > 1:
            raise ValueError("A 3-D attention_mask may be for each sequence or for each head. Give it 4 dimensions")
        if mask.shape == (sizes.batch, sizes.keys):
            foreign_masks.check_two_dimensional(sizes.batch, sizes.queries)
        hidden = _broadcastable("attention_mask", mask, sizes)
        return queries, keys, foreign_masks.hidden_by(hidden) if is_decoder else hidden
    padded_keys = _padded(keys, mask, sizes.batch, sizes.keys, device)
    if is_self:
        queries = padded_keys if queries is keys else _padded(queries, mask, sizes.batch, sizes.queries, device)
    return queries, padded_keys, None


def checked_side(name: str, totals: Any, starts: Any, batch: int | None, tokens: int, device: torch.device) -> Side:
    """Returns the `Side` that these `cu_seqlens` describe. `batch` is None for packed sequences.

    Their values are checked on the CPU only, because to read a GPU's is to wait for it.
    """
    if batch is None and totals is None:
        raise ValueError(f"The format 'thd' needs {name}")
    if batch is not None and starts is not None:
        raise ValueError(f"{name}_padded is only for the format 'thd'")
    if totals is None:
        return Side()
    for label, x in ((name, totals), (f"{name}_padded", totals if starts is None else starts)):
        check_tensor(label, x, device, torch.int32)
        if x.ndim != 1 or len(x) < 2 or len(x) != (len(totals) if batch is None else batch + 1):
            raise ValueError(f"{label} must have one entry more than there are sequences, not shape {list(x.shape)}")
        if x.is_cpu and (x[0] < 0 or (x.diff() < 0).any() or (batch is None and x[-1] > tokens)):
            raise ValueError(f"{label} must never fall, and must stay within the tokens, but it is {x.tolist()}")
    if totals.is_cpu and (totals.diff() > (tokens if starts is None else starts.diff())).any():
        raise ValueError(f"{name} gives a sequence more tokens than it has room for: {totals.tolist()}")
    totals = totals.contiguous()
    return Side(totals) if batch is not None else Side(totals, totals if starts is None else starts.contiguous())


def _check_mask(mask: Any, device: torch.device) -> None:
    if isinstance(mask, Tensor) and mask.dtype != torch.bool:
        raise TypeError(
            f"attention_mask must be a tensor of torch.bool in which True hides, not {mask.dtype}. Pass `mask < 0` for "
            "an additive mask, and `(mask == 0)[:, None, None]` for a tokenizer's, in which 1 attends"
        )
    check_tensor("attention_mask", mask, device, torch.bool)


def _padded(side: Side, mask: Any, batch: int, tokens: int, device: torch.device) -> Side:
    _check_mask(mask, device)
    if not 2 <= mask.ndim <= 4 or len(mask) not in (1, batch) or mask.shape[1:] != (*[1] * (mask.ndim - 2), tokens):
        raise ValueError(f"A padding attention_mask must be [{batch}, 1, 1, {tokens}], not {list(mask.shape)}")
    padding = mask.flatten(1).expand(batch, tokens)
    if side.cu_seqlens is not None:
        padding = padding | (torch.arange(tokens, device=device) >= side.cu_seqlens.diff()[:, None])
    return Side(padding=padding.contiguous())


def _broadcastable(name: str, x: Tensor, sizes: Sizes) -> Tensor:
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(x.shape[::-1], sizes[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to {list(sizes)}, but its shape is {list(x.shape)}")
    return x[(None,) * (4 - x.ndim)]


def _bias(
    options: AttentionOptions, sizes: Sizes, queries: Side, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the bias and ALiBi's slopes."""
    kind, bias, slopes = options.core_attention_bias_type, options.core_attention_bias, options.alibi_slopes
    checks.one_of("core_attention_bias_type", kind, _BIAS_TYPES)
    if (bias is not None) != kind.endswith("scale_bias"):
        raise ValueError(
            f"core_attention_bias_type={kind!r} {'needs a' if bias is None else 'takes no'} core_attention_bias"
        )
    if slopes is not None and kind != "alibi":
        raise ValueError(f"alibi_slopes needs core_attention_bias_type='alibi', not {kind!r}")
    if bias is not None:
        if queries.cu_seqlens_padded is not None:
            raise NotImplementedError("Ottava does not support core_attention_bias in the format 'thd'")
        check_tensor("core_attention_bias", bias, device, *FLOATS[:3])
        return _broadcastable("core_attention_bias", bias, sizes), None
    if slopes is None:
        return None, _default_slopes(sizes.heads, device) if kind == "alibi" else None
    check_tensor("alibi_slopes", slopes, device, *FLOATS)
    sequences = sizes.batch if queries.cu_seqlens_padded is None else len(queries.cu_seqlens_padded) - 1
    if slopes.shape not in ((sizes.heads,), (1, sizes.heads), (sequences, sizes.heads)):
        raise ValueError(
            f"alibi_slopes must be [{sizes.heads}] or [{sequences}, {sizes.heads}], not {list(slopes.shape)}"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("Ottava does not support a gradient for alibi_slopes. Use a core_attention_bias")
    return None, slopes.float().reshape(-1, sizes.heads)


@functools.cache
def _default_slopes(heads: int, device: torch.device) -> Tensor:
    """Returns the slopes of the ALiBi paper: a geometric series, then the values between its terms for heads past a
    power of two.
    """
    whole = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    with torch.inference_mode(False):  # Training may need them next.
        slopes = torch.tensor([[2 ** (-4 * step / whole) for step in steps]], dtype=torch.float32, device="cpu")
        return slopes.to(device, non_blocking=True)
