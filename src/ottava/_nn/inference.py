"""InferenceParams: the keys and values of the tokens that came before."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from ottava._core.formats import E4M3
from ottava._nn import checks
from ottava._nn.layouts import batch_and_tokens, check_tensor, checked_format, heads_first
from ottava._nn.masks import FLOATS
from ottava._ops.attention import select
from ottava._ops.pattern import Cache, Pattern, Side
from ottava._runtime import hardware


class InferenceParams:
    """A KV cache for each layer. Call `pre_step` before each forward, and pass this as `inference_params`.

    The lengths live on the device and change in place, so a CUDA graph of one step can be replayed for the next.
    With `dtype=torch.float8_e4m3fn`, it rounds each key and value to FP8 with a scale of its own. Transformer Engine
    demands pages for every token of every sequence, so `is_paged` saves no memory, and here it changes no layout.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
    ) -> None:
        checks.unsupported(custom_cache_manager=custom_cache_manager)
        if num_heads_kv is None or head_dim_k is None or dtype is None:
            raise ValueError("InferenceParams needs num_heads_kv, head_dim_k and dtype")
        if dtype != E4M3 and dtype not in FLOATS:
            raise TypeError(f"dtype must be {', '.join(map(str, FLOATS))} or {E4M3}, not {dtype!r}")
        self.max_batch_size, self.max_sequence_length = max_batch_size, max_sequence_length
        self.num_heads_kv, self.head_dim_k, self.dtype = num_heads_kv, head_dim_k, dtype
        self.head_dim_v = head_dim_k if head_dim_v is None else head_dim_v
        for name in ("max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k", "head_dim_v"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        self.is_paged, self.total_num_pages, self.page_size = bool(is_paged), total_num_pages, page_size
        self.max_ctx_len = max_ctx_len
        if is_paged and (page_size or 0) * (total_num_pages or 0) != max_batch_size * max_sequence_length:
            raise ValueError("With is_paged, total_num_pages * page_size must be max_batch_size * max_sequence_length")
        self.input_qkv_format = checked_format("qkv_format", qkv_format)
        # By layer number: keys and values `[batch, tokens, heads, dim]`, and in FP8 the inverse scales of each.
        self.cache: dict[int, tuple[Tensor, ...]] = {}
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()  # Their lengths once this step is done.
        self._new: list[int] = []
        self._users: dict[int, int] = {}  # The module that has used each layer's cache in this step.
        self._move_lengths(torch.zeros((3, max_batch_size + 1), dtype=torch.int32), hardware.default_device())

    @property
    def cache_manager(self) -> "InferenceParams":
        """The holder of `cache`, under the name that Transformer Engine gives it."""
        return self

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    def reset(self) -> None:
        """Forgets every sequence. The memory stays where it is."""
        self.pre_step({})

    def allocate_memory(self, layer_number: int) -> None:
        """Allocates a layer's cache. A layer does this itself on its first call."""
        if layer_number not in self.cache:
            batch, tokens, heads = self.max_batch_size, self.max_sequence_length, self.num_heads_kv
            zeros, dims = self._lengths.new_zeros, (self.head_dim_k, self.head_dim_v)
            with torch.inference_mode(False):  # `pre_step` may change them outside that mode.
                tensors = [zeros((batch, tokens, heads, dim), dtype=self.dtype) for dim in dims]
                if self.dtype == E4M3:
                    tensors += [zeros((batch, heads, tokens), dtype=torch.float32).mT for _ in dims]
            self.cache[layer_number] = tuple(tensors)

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Says how many new tokens each sequence has, in the order of the batch. One that is left out has ended."""
        if hardware.is_capturing(self._lengths.device):
            raise RuntimeError("Call pre_step outside the CUDA graph, before each replay")
        if not isinstance(step_dict, Mapping):
            raise TypeError(f"step_dict must map each sequence to its number of new tokens, not {step_dict!r:.80}")
        if len(step_dict) > self.max_batch_size:
            raise ValueError(f"The step has {len(step_dict)} sequences, but max_batch_size is {self.max_batch_size}")
        past, new = [self.sequences.get(name, 0) for name in step_dict], list(map(operator.index, step_dict.values()))
        totals = list(map(operator.add, past, new))
        for name, count, total in zip(step_dict, new, totals, strict=True):
            if count < 0:
                raise ValueError(f"Sequence {name!r} cannot have {count} new tokens")
            if total > self.max_sequence_length:
                raise ValueError(
                    f"The KV cache is full: sequence {name!r} would have {total} tokens, "
                    f"but max_sequence_length is {self.max_sequence_length}"
                )
        self._reorder(step_dict)
        self.sequences, self._new, self._users = OrderedDict(zip(step_dict, totals, strict=True)), new, {}
        idle = [0] * (self.max_batch_size - len(new))
        table = [[0, *itertools.accumulate(counts + idle)] for counts in (new, totals)] + [[*past, *idle, 0]]
        self._lengths.copy_(torch.tensor(table, dtype=torch.int32, device="cpu"), non_blocking=True)

    def get_seqlens_pre_step(self) -> Tensor:
        """Returns each sequence's length before this step, as int32 `[max_batch_size]` that is updated in place."""
        return self._past

    def step(self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str) -> tuple[Any, ...]:
        """Adds keys and values to a layer's cache, for attention of your own. The modules do this themselves.

        Returns the keys, the values, `cu_seqlens_q`, `cu_seqlens_kv`, `max_sequence_length` and their format.
        """
        if self.dtype == E4M3:
            raise NotImplementedError("step cannot hand out an FP8 cache, whose keys and values need their scales")
        packed = checked_format("qkv_format", qkv_format) == "thd"
        batch, tokens = batch_and_tokens("new_k", new_k, qkv_format, 2)
        check_tensor("new_v", new_v, new_k.device, new_k.dtype)
        if new_k.shape[:-1] != new_v.shape[:-1]:
            raise ValueError(f"new_k is {list(new_k.shape)}, but new_v is {list(new_v.shape)}")
        self._admit(batch, tokens, packed, (*new_k.shape[-2:], new_v.shape[-1]), new_k.dtype, new_k.device)
        key, value = (heads_first(x.detach(), qkv_format) for x in (new_k, new_v))
        cache = self._of_layer(layer_number, batch, packed)
        select(key, value).append(key[:, :, None], key, value, cache, Pattern(*self._sides(batch, packed)), None)
        keys, values = (x.transpose(1, 2) for x in (cache.keys, cache.values))
        formats = "bshd" if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        return keys, values, self.cu_seqlens_q, self.cu_seqlens_kv, self.max_sequence_length, formats

    def _move_lengths(self, lengths: Tensor, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._lengths = lengths.to(device, copy=True)
            self.cu_seqlens_q, self.cu_seqlens_kv, self._past = (
                self._lengths[0],
                self._lengths[1],
                self._lengths[2, :-1],
            )

    def _reorder(self, names: Mapping[Hashable, int]) -> None:
        """Moves each sequence that goes on to its new row of the batch."""
        rows = {name: row for row, name in enumerate(self.sequences)}
        moves = [(rows[name], row) for row, name in enumerate(names) if rows.get(name, row) != row]
        if moves:
            sources, targets = torch.tensor(moves, device="cpu").to(self._lengths.device, non_blocking=True).unbind(1)
            used = max(self.sequences.values())
            for cache in itertools.chain(*self.cache.values()):
                cache[targets, :used] = cache[sources, :used]

    def _admit(
        self, batch: int, tokens: int, packed: bool, head: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Checks an input against the cache and the step. `head` has the number of heads and their two sizes."""
        if not self.sequences:
            raise RuntimeError("Call inference_params.pre_step before each forward")
        if head != (own := (self.num_heads_kv, self.head_dim_k, self.head_dim_v)):
            raise ValueError(f"inference_params has num_heads_kv, head_dim_k and head_dim_v {own}, but needs {head}")
        if self.dtype not in (dtype, E4M3):
            raise TypeError(f"inference_params holds {self.dtype}, but the keys and values are {dtype}")
        fits = tokens >= sum(self._new) if packed else tokens >= max(self._new) and batch >= len(self._new)
        if not fits or not tokens or batch > self.max_batch_size:
            raise ValueError(
                f"inference_params expects new tokens {self._new} in at most {self.max_batch_size} rows, "
                f"but the input has {batch} rows of {tokens}"
            )
        if device != self._lengths.device:
            if self.cache:
                raise RuntimeError(f"The input is on {device}, but inference_params is on {self._lengths.device}")
            self._move_lengths(self._lengths, device)

    def _claim(self, layer_number: int, user: object) -> None:
        if self._users.setdefault(layer_number, id(user)) != id(user):
            raise ValueError(f"Two layers have layer_number {layer_number}, so they would share one KV cache")

    def _positions(self) -> int:
        """Returns how many rotary angles this step needs. A graph will be replayed for later steps too."""
        return self.max_sequence_length if hardware.is_capturing(self._lengths.device) else max(self.sequences.values())

    def _sides(self, batch: int, packed: bool) -> tuple[Side, Side]:
        if packed:
            return Side(self.cu_seqlens_q, self.cu_seqlens_q), Side(self.cu_seqlens_kv)
        return Side(self.cu_seqlens_q[: batch + 1]), Side(self.cu_seqlens_kv[: batch + 1])

    def _of_layer(self, layer_number: int, batch: int, packed: bool) -> Cache:
        self.allocate_memory(layer_number)
        keys, values, *scales = (x[: None if packed else batch].transpose(1, 2) for x in self.cache[layer_number])
        return Cache(keys, values, (scales[0], scales[1]) if scales else None)


def checked_cache(given: object) -> InferenceParams:
    if not isinstance(given, InferenceParams):
        raise TypeError(f"inference_params must be an InferenceParams, not {type(given).__name__}")
    return given
