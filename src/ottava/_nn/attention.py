"""DotProductAttention."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ottava._blocks.attention import Attention, attend, attend_cached
from ottava._compile.trace import one_operator
from ottava._core.specs import Rotary
from ottava._core.tensors import autocast_dtype
from ottava._nn import checks, masks
from ottava._nn.context_parallel import COMM_TYPES, ContextParallel
from ottava._nn.inference import InferenceParams, checked_cache
from ottava._nn.layouts import batch_and_tokens, check_tensor, checked_format, heads_first, tokens_first
from ottava._nn.masks import CAUSAL, UNMASKED, Sizes, Window
from ottava._nn.module import Device, Module
from ottava._ops.admission import aligned
from ottava._ops.attention import attend_densely, select, select_dense
from ottava._ops.pattern import Pattern


class DotProductAttention(Module):
    """Attention: `softmax(q @ k.T * softmax_scale) @ v` over `[sequence, batch, heads, dim]`, or batch first with
    "bshd".

    With "thd" the sequences are packed into `[tokens, heads, dim]`. The result has its heads merged. A mask is True
    where it hides. Attention always runs in high precision.
    """

    softmax_offset: Tensor | None
    cp_comm_type = "p2p"
    _context_parallel = ContextParallel()
    _dropout_uses_tracker = True

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        device: Device = None,
    ) -> None:
        super().__init__()
        parallel = self._shard(True, tp_group, tp_size, False, get_rng_state_tracker)
        # Under sequence parallelism the caller gives each rank its own random stream, as Megatron does by forking.
        self._dropout_uses_tracker = not sequence_parallel
        checks.unsupported(return_max_logit=return_max_logit)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        checks.one_of("attention_type", attention_type, ("self", "cross"))
        checks.one_of("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        if groups < 1 or num_attention_heads < 1 or num_attention_heads % groups:
            raise ValueError(f"{num_attention_heads} heads cannot be shared equally among {groups} GQA groups")
        groups, num_attention_heads = parallel.share("num_gqa_groups", groups), num_attention_heads // parallel.size
        self._dims = (kv_channels, kv_channels) if isinstance(kv_channels, int) else tuple(kv_channels)
        if min(self._dims) < 1:
            raise ValueError(f"A head must have at least one channel, not {kv_channels}")
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.attention_dropout = checks.rate("attention_dropout", attention_dropout)
        self.qkv_format, self.attention_type = checked_format("qkv_format", qkv_format), attention_type
        self.attn_mask_type = masks.checked_mask_type(attn_mask_type)
        self.window_size = masks.checked_window(window_size, self.attn_mask_type)
        self.bottom_right_diagonal, self.softcap = bottom_right_diagonal, masks.checked_softcap(softcap)
        self.layer_number, self.name = layer_number, name
        self.softmax_scale = self._dims[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.softmax_type = softmax_type
        if softmax_type == "learnable":
            self._add_parameter("softmax_offset", (num_attention_heads,), torch.nn.init.zeros_, None, device)
            if parallel.size > 1:
                self._mark_sharded(0, "softmax_offset")
        else:
            self.softmax_offset = None

    @property
    def cp_group(self) -> Any:
        """The ranks that share each sequence: None, a process group, or a list of those."""
        groups = self._context_parallel.groups
        return list(groups) if len(groups) > 1 else next(iter(groups), None)

    @cp_group.setter
    def cp_group(self, group: Any) -> None:
        self._context_parallel = ContextParallel.of(group)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """Sets the ranks that share each sequence. Every `cp_comm_type` runs the same all-to-all."""
        if cp_group is not None:
            checks.one_of("cp_comm_type", cp_comm_type, COMM_TYPES)
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type

    @one_operator
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: Any = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Tensor:
        checks.unsupported(
            fp8_output=fp8_output,
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            thd_attention_policies=thd_attention_policies,
        )
        qkv_format = checked_format("qkv_format", qkv_format or self.qkv_format)
        inputs = _unpacked(query_layer, key_layer, value_layer, qkv_layer, kv_layer, qkv_interleave_dim)
        sizes, device, mixed = self._sizes(*inputs, qkv_format), inputs[0].device, autocast_dtype(inputs[0])
        for name, x in zip(("query_layer", "key_layer", "value_layer"), inputs, strict=True):
            check_tensor(name, x, device, *(masks.FLOATS if mixed or name == "query_layer" else [inputs[0].dtype]))
        dtype, ranks = mixed or inputs[0].dtype, self._context_parallel
        if ranks.size > 1:
            if inference_params is not None:
                raise NotImplementedError("Ottava does not support inference_params with context parallelism")
            attention_mask, core_attention_bias = (
                ranks.all_rows(x, sizes.queries) for x in (attention_mask, core_attention_bias)
            )
            sizes = sizes._replace(queries=ranks.size * sizes.queries, keys=ranks.size * sizes.keys)
        if inference_params is not None:
            if sizes.queries != sizes.keys:
                raise ValueError("With inference_params, pass only the new tokens' keys and values, one for each query")
            self._admit(checked_cache(inference_params), sizes, qkv_format, dtype, device)
        self._check_slopes(core_attention_bias_type, alibi_slopes)
        options = masks.options_of(
            *(self, attn_mask_type, window_size, bottom_right_diagonal, softcap),
            *(core_attention_bias_type, core_attention_bias, alibi_slopes, attention_mask),
            *(cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded, inference_params),
        )
        pattern = masks.checked_pattern(options, sizes, qkv_format == "thd", self.attention_type == "cross", device)
        query, key, value = (heads_first(aligned(x.to(dtype)), qkv_format) for x in inputs)
        with (
            self._rank_rng()
            if self.training and self.attention_dropout and self._dropout_uses_tracker
            else nullcontext()
        ):
            if ranks.size == 1:
                return self._attend(query, key, value, pattern, qkv_format, inference_params)
            query, key, value = ranks.to_heads(query, key, value, pattern)
            merged = self._attend(query, key, value, ranks.own_pattern(pattern), qkv_format)
        context = heads_first(merged.unflatten(-1, (-1, self._dims[1])), qkv_format)
        return tokens_first(ranks.to_tokens(context, pattern.queries, sizes.heads), qkv_format).flatten(-2)

    def _check_slopes(self, bias_type: str, slopes: Tensor | None) -> None:
        if bias_type == "alibi" and slopes is None and self._parallel.size > 1:
            raise ValueError("With tensor parallelism, ALiBi needs alibi_slopes: those of this rank's heads")

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        query = arguments.get("query_layer")
        if query is None:
            query = arguments.get("qkv_layer", x)
        tokens = query.shape[: 1 if (arguments.get("qkv_format") or self.qkv_format) == "thd" else 2]
        return [(*tokens, self.num_attention_heads * self._dims[1])]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(prefix + "fused_attention._extra_state", None)  # Older Transformer Engines saved this.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pattern: Pattern,
        qkv_format: str,
        cache: InferenceParams | None = None,
        rotary: Rotary | None = None,
    ) -> Tensor:
        """Returns attention over `[batch, heads, tokens, dim]`, in the layout of the hidden states.

        With a `cache`, the queries' heads may be `[groups, group_size]`, and `rotary` is applied on the way into it.
        """
        dropout, scale, backend = self.attention_dropout if self.training else 0.0, float(self.softmax_scale), None
        if (pattern is CAUSAL or pattern is UNMASKED) and self.softmax_type == "vanilla":
            causal = pattern is CAUSAL
            is_plain = key.shape == value.shape and all(
                x.dtype == query.dtype and x.stride(3) == 1 for x in (query, key, value)
            )
            backend = select_dense(query, query.shape, key.shape, causal, dropout) if is_plain else None
            if backend is None:
                return tokens_first(attend_densely(query, key, value, causal, dropout, scale), qkv_format).flatten(-2)
        offsets = self._context_parallel.own_heads(self._offsets(query.device), 0)
        pattern = pattern._replace(offsets=offsets, scale=scale, batch_first=qkv_format != "sbhd")
        if cache is None:
            context = attend(query, key, value, Attention(backend or select(query, key, value), pattern, dropout))
        else:
            query = query if query.ndim == 5 else query.unflatten(1, (self.num_gqa_groups, -1))
            stored = cache._of_layer(self._layer, len(query), qkv_format == "thd")
            context = attend_cached(query, key, value, stored, pattern, rotary, dropout)
        return tokens_first(context, qkv_format).flatten(-2)

    @property
    def _layer(self) -> int:
        return 1 if self.layer_number is None else self.layer_number

    def _admit(
        self, cache: InferenceParams, sizes: Sizes, qkv_format: str, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Raises unless the cache can take this call's tokens for this layer."""
        cache._admit(sizes.batch, sizes.queries, qkv_format == "thd", (self.num_gqa_groups, *self._dims), dtype, device)
        cache._claim(self._layer, self)

    def _offsets(self, device: torch.device) -> Tensor | None:
        if self.softmax_offset is None:
            vanilla = self.softmax_type == "vanilla"
            return None if vanilla else torch.zeros(self.num_attention_heads, dtype=torch.float32, device=device)
        checks.shaped("softmax_offset", self.softmax_offset, self.num_attention_heads)
        check_tensor("softmax_offset", self.softmax_offset, device, *masks.FLOATS)
        return self.softmax_offset.float().contiguous()

    def _sizes(self, query: Tensor, key: Tensor, value: Tensor, qkv_format: str) -> Sizes:
        """Returns the sizes of the scores, once the inputs are known to fit each other."""
        heads, groups, (dim, value_dim) = self.num_attention_heads, self.num_gqa_groups, self._dims
        tails, leading = ((heads, dim), (groups, dim), (groups, value_dim)), 1 if qkv_format == "thd" else 2
        if all(x.shape[leading:] == tail for x, tail in zip((query, key, value), tails, strict=True)):
            (batch, queries), (key_batch, keys) = (batch_and_tokens("", x, qkv_format, 2) for x in (query, key))
            if batch == key_batch and key.shape[:-1] == value.shape[:-1]:
                return Sizes(batch, heads, queries, keys)
        raise ValueError(
            f"Queries, keys and values must be {leading + 2}-D, share a batch size, and end in "
            f"{', '.join(map(str, tails))}, but they are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )


def _unpacked(query: Any, key: Any, value: Any, qkv: Any, kv: Any, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values, in whichever of the three ways they were given."""
    given = [x is not None for x in (query, key, value, qkv, kv)]
    if given == [True, True, True, False, False]:
        return query, key, value
    if given not in ([False, False, False, True, False], [True, False, False, False, True]):
        raise ValueError("Give query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer alone")
    checks.one_of("qkv_interleave_dim", dim, (-3, -2))
    name, packed, parts = ("kv_layer", kv, 2) if qkv is None else ("qkv_layer", qkv, 3)
    if packed.ndim < 4 or packed.shape[dim] != parts:
        raise ValueError(f"{name} must have size {parts} in dimension {dim}, but its shape is {list(packed.shape)}")
    return (query, *packed.unbind(dim))[-3:]
