"""MultiheadAttention."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._blocks import linear
from ottava._blocks.attention import rotate
from ottava._compile.trace import one_operator
from ottava._core.specs import Heads, Rotary
from ottava._core.tensors import autocast_dtype
from ottava._nn import checks, fusion
from ottava._nn.attention import DotProductAttention
from ottava._nn.context_parallel import ContextParallel
from ottava._nn.fusion import Child, Feature, LayerParts, in_use
from ottava._nn.inference import InferenceParams, checked_cache
from ottava._nn.layouts import batch_and_tokens, checked_format, heads_first, tokens_first
from ottava._nn.linear import LayerNormLinear, Linear, LinearBase
from ottava._nn.masks import UNMASKED, AttentionOptions, Sizes, Window, checked_pattern, options_of
from ottava._nn.module import Composite, Device, Initializer, Module
from ottava._nn.norm import L2Normalization, LayerNorm, RMSNorm
from ottava._nn.rotary import Angles, checked_rotary, own_angles, token_angles
from ottava._ops.layouts import view_heads
from ottava._ops.pattern import Pattern


class AttentionCall(NamedTuple):
    """The arguments of a call of `MultiheadAttention` that matter, apart from its input."""

    options: AttentionOptions
    encoder_output: Tensor | None
    rotary_pos_emb: Angles
    is_first_microbatch: bool | None

    @staticmethod
    def of(module: "MultiheadAttention", arguments: dict[str, Any]) -> "AttentionCall":
        """Returns the call that has these arguments of `forward`, by name. Any that is absent has its default."""
        own, others = AttentionOptions._fields[:4], AttentionOptions._field_defaults
        options = options_of(module, *map(arguments.get, own), *[arguments.get(*item) for item in others.items()])
        return AttentionCall(options, *map(arguments.get, AttentionCall._fields[1:]))

    @property
    def microbatch(self) -> dict[str, bool]:
        """The keyword for a child, which may have been replaced by one that does not take it."""
        return {} if self.is_first_microbatch is None else {"is_first_microbatch": self.is_first_microbatch}


class MultiheadAttention(Composite):
    """A layer's attention: [norm], the QKV projection, [rotary embedding], [QK norm], attention, and the output
    projection.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        parallel = self._shard(set_parallel_mode, tp_group, tp_size, sequence_parallel, None)
        ranks: dict[str, Any] = {"tp_group": parallel.group, "tp_size": parallel.size}
        ranks |= {"sequence_parallel": sequence_parallel, "get_rng_state_tracker": get_rng_state_tracker}
        checks.one_of("attention_type", attention_type, ("self", "cross"))
        checks.one_of("qk_norm_type", qk_norm_type, (None, "RMSNorm", "LayerNorm", "L2Normalization"))
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation needs fuse_qkv_params=True")
        dim = kv_channels or hidden_size // max(num_attention_heads, 1)
        core = DotProductAttention(
            *(num_attention_heads, dim, num_gqa_groups, attention_dropout, checked_format("The format", qkv_format)),
            *(attn_mask_type, window_size, bottom_right_diagonal, softcap),
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            device=device,
            **ranks,
        )
        heads, groups = core.num_attention_heads, core.num_gqa_groups  # This rank's.
        self._heads = Heads(heads, groups, dim, bool(fuse_qkv_params and qkv_weight_interleaved), qkv_format != "sbhd")
        self.hidden_size, self.num_attention_heads, self.num_gqa_groups = hidden_size, heads, groups
        self.attn_mask_type, self.window_size, self.softcap = core.attn_mask_type, core.window_size, core.softcap
        self.bottom_right_diagonal, self.attention_type = bottom_right_diagonal, attention_type
        self.qkv_format, self.layer_number, self.name = qkv_format, layer_number, name
        self.input_layernorm, self.rotary_pos_interleaved = input_layernorm, rotary_pos_interleaved
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output and input_layernorm
        self.qk_norm_before_rope = qk_norm_before_rope
        self.q_norm, self.k_norm = (_qk_norm(qk_norm_type, dim, qk_norm_eps, params_dtype, device) for _ in range(2))
        for norm in (self.q_norm, self.k_norm):
            if norm is not None and parallel.size > 1:  # Each rank's heads give only part of its gradients.
                norm._mark(("weight", "bias"), sequence_parallel=True)

        shared: dict[str, Any] = {"bias": bias, "params_dtype": params_dtype, "device": device}
        shared |= ranks | {"fuse_wgrad_accumulation": fuse_wgrad_accumulation}
        shared["parallel_mode"] = "column" if set_parallel_mode else None
        heads, groups = heads * parallel.size, groups * parallel.size
        cross, key_value = attention_type == "cross", {"key": groups * dim, "value": groups * dim}
        rows = {"query": heads * dim} | ({} if cross else key_value)
        first: LinearBase
        if input_layernorm:
            first = LayerNormLinear(
                *(hidden_size, sum(rows.values()), layernorm_epsilon),
                init_method=init_method,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                parameters_split=None if fuse_qkv_params else rows,
                zero_centered_gamma=zero_centered_gamma,
                **shared,
            )
        else:
            split = None if fuse_qkv_params or cross else rows
            first = Linear(hidden_size, sum(rows.values()), init_method=init_method, parameters_split=split, **shared)
        self._first = (("qkv", "layernorm_qkv"), ("query_layer", "layernorm_query"))[cross][bool(input_layernorm)]
        self.add_module(self._first, first)
        shared["save_original_input"] = True  # Attention keeps its output, and all layers share the encoder's.
        if cross:
            split = None if fuse_qkv_params else key_value
            self.key_value = Linear(
                hidden_size, 2 * groups * dim, init_method=init_method, parameters_split=split, **shared
            )
        self.core_attention = core
        shared["parallel_mode"] = "row" if set_parallel_mode else None
        self.proj = Linear(
            heads * dim, hidden_size, init_method=output_layer_init_method, return_bias=return_bias, **shared
        )

    @one_operator
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        thd_attention_policies: Any = None,
        thd_attention_policy_dispatch: str = "auto",
        softcap: float | None = None,
    ) -> Any:
        checks.unsupported(thd_attention_policies=thd_attention_policies)
        options = options_of(
            *(self, attn_mask_type, window_size, bottom_right_diagonal, softcap),
            *(core_attention_bias_type, core_attention_bias, alibi_slopes, attention_mask),
            *(cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded, inference_params),
        )
        call = AttentionCall(options, encoder_output, rotary_pos_emb, is_first_microbatch)
        context, _, normalized = self._context(hidden_states, call, fusion.can_fuse(self._parts()))
        output = self.proj(context, **call.microbatch)
        if normalized is None:
            return output
        return (*output, normalized) if self.return_bias else (output, normalized)

    def _with_residual(self, hidden_states: Tensor, call: AttentionCall, dropout: float) -> Tensor:
        """Returns `hidden_states + dropout(self(hidden_states))` by fused blocks, which `fusion` must have allowed."""
        context, residual, _ = self._context(hidden_states, call, fused=True)
        plan, inputs = self.proj._block_inputs(context, call.is_first_microbatch)
        return linear.linear(plan, inputs._replace(dropout=dropout, residual=residual))

    def _context(self, hidden_states: Tensor, call: AttentionCall, fused: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the input of the output projection, the residual, and the norm's output if that is to be returned."""
        options, encoder_output = call.options, call.encoder_output
        qkv_format, cross, cache = self.qkv_format, self.attention_type == "cross", options.inference_params
        packed, device, has_norm = qkv_format == "thd", hidden_states.device, self.q_norm is not None
        sizes = self._sizes(hidden_states, encoder_output, cache)
        ranks = getattr(self.core_attention, "_context_parallel", ContextParallel())
        if ranks.size == 1:
            pattern = checked_pattern(options, sizes, packed, cross, device)
        else:  # The core checks the rest, once it has gathered the rows of any mask.
            sizes = sizes._replace(queries=ranks.size * sizes.queries, keys=ranks.size * sizes.keys)
            pattern = checked_pattern(options, sizes, packed, cross, device) if packed else UNMASKED
        # The rotation rides on the kernel that fills the cache or that splits the heads, unless a norm is in the way.
        rotates_in_cache = fused and cache is not None and (self.qk_norm_before_rope or not has_norm)
        rotary = None
        if call.rotary_pos_emb is not None:
            rotary = self._rotary(call.rotary_pos_emb, sizes, cache, device)
            rotary = rotary if rotates_in_cache else by_token(rotary, pattern, sizes, cache)
            if ranks.size > 1:
                sides = zip(rotary[:2], (pattern.queries, pattern.keys), strict=True)
                query_angles, key_angles = (own_angles(x, side, ranks.size, ranks.rank) for x, side in sides)
                rotary = rotary._replace(query=query_angles, key=key_angles)

        if fused:  # Before the first projection launches anything.
            self.proj._checked(hidden_states.new_empty((0, self.proj.in_features)))
        if fused and not cross and cache is None:
            now, rotary = (None, rotary) if has_norm and self.qk_norm_before_rope else (rotary, None)
            first: LinearBase = getattr(self, self._first)
            plan, inputs = first._block_inputs(
                hidden_states[None] if packed else hidden_states, call.is_first_microbatch
            )
            query, key, value, residual = linear.linear_to_heads(plan, inputs, self._heads, now)
            residual, normalized = residual.squeeze(0) if packed else residual, None
        else:
            query, key, value, normalized = self._project(hidden_states, encoder_output, call.microbatch)
            query, residual = query if rotates_in_cache and not has_norm else query.flatten(1, 2), hidden_states

        if has_norm and self.qk_norm_before_rope:
            query, key = self._normalize(query, key)
        if rotary is not None and not rotates_in_cache:
            query, key = rotate(query, rotary.query, rotary.interleaved), rotate(key, rotary.key, rotary.interleaved)
            rotary = None
        if has_norm and not self.qk_norm_before_rope:
            query, key = self._normalize(query, key)

        if fused:
            context = self.core_attention._attend(query, key, value, pattern, qkv_format, cache, rotary)
        else:
            given = {name: option for name, option in options._asdict().items() if option is not None}
            context = self.core_attention(*(tokens_first(x, qkv_format) for x in (query, key, value)), **given)
        return context, residual, normalized

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        shapes = self.proj._result_shapes(x, arguments)[1:]
        return [x.shape, *shapes, *[x.shape] * self.return_layernorm_output]

    def _parts(self) -> LayerParts:
        """Returns what limits the fusion of this module's work, and of that with its parent's."""
        first, core, proj = (self._modules[name] for name in (self._first, "core_attention", "proj"))
        children = (
            Child(self._first, first, LayerNormLinear if self.input_layernorm else Linear),
            Child("core_attention", core, DotProductAttention),
            Child("proj", proj, Linear),
        )
        features = {
            Feature.RETURNED_NORM: self.return_layernorm_output,
            Feature.TENSOR_PARALLELISM: self._parallel.size > 1,
            Feature.CONTEXT_PARALLELISM: getattr(core, "_context_parallel", ContextParallel()).size > 1,
            Feature.RNG_TRACKER: getattr(core, "get_rng_state_tracker", None),
            Feature.CROSS_ATTENTION: self.attention_type == "cross",
            Feature.POST_NORM: not self.input_layernorm,
            Feature.QK_NORM: self.q_norm is not None,
            Feature.LEARNED_SCORES: getattr(core, "softmax_type", None) != "vanilla",
            Feature.MAIN_GRAD: any(getattr(child, "fuse_wgrad_accumulation", False) for child in (first, proj)),
        }
        return LayerParts(children, in_use(features))

    def _sizes(self, x: Tensor, encoder_output: Tensor | None, cache: InferenceParams | None) -> Sizes:
        """Returns the sizes of the scores, once the inputs are known to fit each other."""
        batch, queries = self._gathered_sizes("hidden_states", x)
        sizes = Sizes(batch, self.num_attention_heads, queries, queries)
        if (encoder_output is None) == (self.attention_type == "cross"):
            raise ValueError("encoder_output must be given for cross-attention, and only for that")
        if encoder_output is not None:
            if cache is not None:
                raise NotImplementedError("Ottava does not support inference_params in cross-attention")
            key_batch, keys = self._gathered_sizes("encoder_output", encoder_output)
            if key_batch != batch or encoder_output.shape[-1] != self.hidden_size:
                raise ValueError(
                    f"hidden_states is {list(x.shape)}, but encoder_output is {list(encoder_output.shape)}"
                )
            return sizes._replace(keys=keys)
        if cache is not None:
            dtype = autocast_dtype(x) or x.dtype
            self.core_attention._admit(checked_cache(cache), sizes, self.qkv_format, dtype, x.device)
        return sizes

    def _gathered_sizes(self, name: str, x: Tensor) -> tuple[int, int]:
        """Returns the batch and the tokens that `x` has once sequence parallelism has gathered it."""
        batch, tokens = batch_and_tokens(name, x, self.qkv_format, 1)
        ranks = self._parallel.size if self._parallel.sequence else 1
        return (batch * ranks, tokens) if self.qkv_format == "bshd" else (batch, tokens * ranks)

    def _rotary(self, angles: Any, sizes: Sizes, cache: InferenceParams | None, device: torch.device) -> Rotary:
        if cache is not None:
            queries = keys = cache._positions()
        else:
            queries, keys = (1, 1) if self.qkv_format == "thd" else sizes[2:]
        return checked_rotary(angles, self.rotary_pos_interleaved, queries, keys, self._heads.dim, device)

    def _project(self, x: Tensor, encoder_output: Tensor | None, microbatch: dict[str, bool]) -> tuple[Any, ...]:
        """Calls the projections as modules.

        Returns queries, keys and values as `view_heads` gives them, and the norm's output if that is to be returned.
        """
        heads, qkv_format = self._heads, self.qkv_format
        projected = getattr(self, self._first)(x, **microbatch)
        projected, normalized = projected if self.return_layernorm_output else (projected, None)
        if encoder_output is None:
            return *view_heads(projected[None] if qkv_format == "thd" else projected, heads), normalized
        pairs = self.key_value(encoder_output, **microbatch)
        if heads.interleaved:
            key, value = pairs.unflatten(-1, (heads.groups, 2, heads.dim)).unbind(-2)
        else:
            key, value = pairs.unflatten(-1, (2, heads.groups, heads.dim)).unbind(-3)
        query = projected.unflatten(-1, (heads.heads, heads.dim))
        query, key, value = (heads_first(part, qkv_format) for part in (query, key, value))
        return query.unflatten(1, (heads.groups, -1)), key, value, normalized

    def _normalize(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        def normalized(norm: Any, x: Tensor) -> Tensor:
            return heads_first(norm(tokens_first(x, self.qkv_format)).to(x.dtype), self.qkv_format)

        return normalized(self.q_norm, query), normalized(self.k_norm, key)


def _qk_norm(kind: str | None, dim: int, eps: float, dtype: torch.dtype | None, device: Device) -> Module | None:
    if kind is None:
        return None
    if kind == "L2Normalization":
        return L2Normalization(eps)
    return (RMSNorm if kind == "RMSNorm" else LayerNorm)(dim, eps, dtype=dtype, device=device)


def by_token(tables: Rotary, pattern: Pattern, sizes: Sizes, cache: InferenceParams | None) -> Rotary:
    """Returns the angles of each token, from `tables` that have those of each position."""
    past, key_side = (None, pattern.keys) if cache is None else (cache.get_seqlens_pre_step(), pattern.queries)
    query = key = token_angles("rotary_pos_emb", tables.query, pattern.queries, sizes.batch, sizes.queries, past)
    if tables.key is not tables.query or key_side is not pattern.queries or sizes.keys != sizes.queries:
        key = token_angles("rotary_pos_emb", tables.key, key_side, sizes.batch, sizes.keys, past)
    return Rotary(query, key, tables.interleaved)
