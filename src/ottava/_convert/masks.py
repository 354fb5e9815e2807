"""The attention masks of a converted model, which are not built unless something other than a fused layer reads them.

transformers describes a mask as a function of indices, and looks up what makes SDPA's mask of that in a table. Ottava
puts `make_mask` into that table. For any model without fused layers, it only calls what was there before.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava._convert.lazy import METADATA, name_of
from ottava._core import torch_internals
from ottava._ops.pattern import Pattern, Side

CAUSAL = Pattern(window_right=0)
_configs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # Those of fused layers, by identity.


class Mask(Tensor):
    """SDPA's causal mask `[batch, 1, tokens, tokens]`, held as the pattern that describes it."""

    _pattern: Pattern
    _dense: Tensor | None

    @staticmethod
    def of(pattern: Pattern, batch: int, tokens: int, device: Any) -> "Mask":
        mask = torch.zeros((), dtype=torch.bool, device=device).expand(batch, 1, tokens, tokens).as_subclass(Mask)
        mask._pattern, mask._dense = pattern, None
        return mask

    def pattern(self) -> Pattern | None:
        """Returns the pattern, or None if the dense mask may have been written to."""
        return self._pattern if self._dense is None or torch_internals.version(self._dense) == 0 else None

    def dense(self) -> Tensor:
        """Returns the mask as a plain tensor, in which True attends."""
        if self._dense is not None:
            return self._dense
        (batch, _, tokens, _), (bounds, _, padding), window = self.shape, self._pattern.keys, self._pattern.window_left
        index = torch.arange(batch * tokens, device=self.device).view(batch, 1, tokens, 1)
        visible = (index >= index.mT) & (index <= index.mT + (tokens if window is None else window))
        if bounds is not None:
            document = torch.bucketize(index, bounds, right=True)
            visible = visible & (document == document.mT)
        visible = visible if padding is None else visible & ~padding[:, None, None]
        if not torch.compiler.is_compiling():
            self._dense = visible
        return visible

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(function)) == "data_ptr":
            raise TypeError("This attention mask is not in memory. Call contiguous() on it first")
        if name in METADATA or name in ("stride", "storage_offset"):  # The compiler's guards read those two.
            return torch_internals.without_torch_function(function, *args, **(kwargs or {}))
        if name == "to" and _moves_nowhere(*args, **(kwargs or {})):
            return args[0]
        args, kwargs = torch_internals.map_tensors(
            lambda x: x.dense() if isinstance(x, Mask) else x, (args, kwargs or {})
        )
        return function(*args, **kwargs)


def _moves_nowhere(x: Tensor, target: Any = None, *others: Any, non_blocking: bool = False, **options: Any) -> bool:
    """Returns whether these arguments of `to` only name the device that `x` is on, as Accelerate's hooks do."""
    names_device = isinstance(target, torch.device | str | int) and not others and not options
    return names_device and torch.empty(0, device=target).device == x.device


def serve(config: Any) -> None:
    """Makes a model with this configuration get a `Mask` where it would get a dense one."""
    _install()
    _configs[id(config)] = config


@functools.cache
def _install() -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface

    AttentionMaskInterface.register("sdpa", functools.partial(make_mask, ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]))


def make_mask(make_dense: Callable[..., Any], *args: Any, **options: Any) -> Tensor | None:
    """Returns what `make_dense` does, but as a `Mask` if it is causal within windows, documents and padding."""
    if torch.compiler.is_compiling() or args or id(options.get("config")) not in _configs:
        return make_dense(*args, **options)
    batch, tokens, device = options["batch_size"], options["kv_length"], torch.device(options.get("device", "cpu"))
    offsets = options.get("q_offset", 0), options.get("kv_offset", 0)
    is_whole = options.get("q_length") == tokens > 1 and all(type(offset) is int and not offset for offset in offsets)
    if is_whole and not options.get("use_vmap") and may_read_values(device):
        pattern = _pattern(batch, tokens, device, options)
        if pattern is CAUSAL and options.get("allow_is_causal_skip", True):
            return None
        if pattern is not None:
            return Mask.of(pattern, batch, tokens, device)
    return make_dense(**options)


def may_read_values(device: torch.device) -> bool:
    """Returns whether the host may read a tensor on this device now, which a trace or a CUDA graph would forbid."""
    if device.type == "meta" or torch_internals.is_transformed_or_traced():
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _pattern(batch: int, tokens: int, device: torch.device, options: dict[str, Any]) -> Pattern | None:
    """Returns the pattern of self-attention with no earlier keys, or None if its mask is of another kind."""
    from transformers.masking_utils import causal_mask_function

    window, pattern = options.get("local_size"), CAUSAL
    if (sees := options.get("mask_function", causal_mask_function)) is not causal_mask_function:
        starts = _document_starts(sees, batch, tokens, window or tokens, device)
        if starts is None:
            return None
        if window is not None and window < tokens:
            pattern = pattern._replace(window_left=window - 1)
        if len(starts) > batch:
            pattern = packed(pattern, torch.cat((starts, starts.new_full((1,), batch * tokens))))
    real = options.get("attention_mask")
    if real is None or (real.shape == (batch, tokens) and real.all()):
        return pattern
    if real.shape != (batch, tokens) or pattern.keys.cu_seqlens is not None:
        return None
    return pattern._replace(keys=Side(padding=~real.bool().contiguous()), by_index=True)


def _document_starts(sees: Any, batch: int, tokens: int, window: int, device: torch.device) -> Tensor | None:
    """Returns where documents start in the flattened batch, or None unless each token sees just its causal window.

    The masks that transformers composes let a query see one run of keys, so it is enough to ask about the run's ends.
    """
    rows, index = torch.arange(batch, device=device)[:, None], torch.arange(tokens, device=device)[None]

    def visible(keys: Tensor) -> Tensor:
        return sees(rows, rows[:1] * 0, index, keys.clamp(0, tokens - 1)) & (keys >= 0) & (keys < tokens)

    starts = ~visible(index - 1).expand(batch, tokens)
    first = torch.maximum((index * starts).cummax(1).values, index - window + 1)
    fits = visible(index) & visible(first) & ~visible(index + 1) & ~visible(first - 1)
    return starts.flatten().nonzero()[:, 0] if fits.all() else None


def packed(pattern: Pattern, cu_seqlens: Tensor) -> Pattern:
    """Returns the pattern within documents, which lie between these bounds in the flattened batch."""
    bounds = cu_seqlens.to(torch.int32).contiguous()
    side = Side(bounds, bounds)
    return pattern._replace(queries=side, keys=side)
