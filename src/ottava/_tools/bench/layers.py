"""One layer, built three ways: from `torch.nn`, from Ottava's fused modules, and as a `TransformerLayer`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ottava
from ottava._tools.bench.experts import BaselineExperts, FusedExperts, GroupedLinears
from ottava._tools.bench.settings import DTYPE, Work
from ottava.models import BaselineLayer


def rotary_angles(work: Work, device: torch.device) -> Tensor:
    """`[sequence, 1, 1, head width]`, as `TransformerLayer` takes them."""
    frequencies = 1e4 ** -(torch.arange(0, work.head_width, 2, device=device) / work.head_width)
    return (torch.arange(work.sequence, device=device).view(-1, 1, 1, 1) * frequencies).tile(2)


def _split_heads(packed: Tensor, work: Work, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values `[batch, sequence, heads, head width]`, with the rotary embedding if there is one."""
    query, key, value = packed.unflatten(2, (-1, work.head_width)).split(work.qkv_heads, 2)
    if angles is None:
        return query, key, value
    angles = angles.transpose(0, 1)
    cos, sin = angles.cos().to(packed.dtype), angles.sin().to(packed.dtype)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, 3)
        return x * cos + torch.cat((-second, first), 3) * sin

    return rotate(query), rotate(key), value


class _LlamaLayer(nn.Module):
    """The counterpart of `BaselineLayer` in the Llama style, with the same parameter names."""

    def __init__(self, work: Work, device: torch.device) -> None:
        super().__init__()
        self.work = work
        self.norm1 = nn.RMSNorm(work.hidden, 1e-5, device=device, dtype=DTYPE)
        self.qkv = nn.Linear(work.hidden, work.qkv_width, False, device, DTYPE)
        self.proj = nn.Linear(work.hidden, work.hidden, False, device, DTYPE)
        self.norm2 = nn.RMSNorm(work.hidden, 1e-5, device=device, dtype=DTYPE)
        self.fc1 = nn.Linear(work.hidden, 2 * work.ffn, False, device, DTYPE)
        self.fc2 = nn.Linear(work.ffn, work.hidden, False, device, DTYPE)

    def forward(self, x: Tensor, rotary_pos_emb: Tensor) -> Tensor:
        parts = _split_heads(self.qkv(self.norm1(x)), self.work, rotary_pos_emb)
        query, key, value = (part.transpose(1, 2) for part in parts)
        context = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.proj(context.transpose(1, 2).flatten(2))
        gate, linear = self.fc1(self.norm2(x)).chunk(2, 2)
        return x + self.fc2(F.silu(gate) * linear)


def baseline_layer(work: Work, device: torch.device) -> nn.Module:
    if work.experts:
        return BaselineExperts(work, device)
    if work.llama:
        return _LlamaLayer(work, device)
    return BaselineLayer(
        work.hidden, work.ffn, work.heads, hidden_dropout=0.0, attention_dropout=0.0, device=device, dtype=DTYPE
    )


def _options(work: Work, device: torch.device) -> tuple[dict[str, Any], str, str]:
    """The keywords that every module takes, the normalization and the activation."""
    shared = {"bias": not work.llama, "params_dtype": DTYPE, "device": device}
    return (shared, "RMSNorm", "swiglu") if work.llama else (shared, "LayerNorm", "gelu")


class ModulesLayer(nn.Module):
    """Ottava's fused modules, joined in plain PyTorch. The parameters have the names of `TransformerLayer`'s."""

    def __init__(self, work: Work, device: torch.device) -> None:
        super().__init__()
        shared, norm, activation = _options(work, device)
        self.work = work
        self.self_attention = nn.ModuleDict(
            {
                "layernorm_qkv": ottava.LayerNormLinear(work.hidden, work.qkv_width, normalization=norm, **shared),
                "core": ottava.DotProductAttention(work.heads, work.head_width, work.kv_heads, qkv_format="bshd"),
                "proj": ottava.Linear(work.hidden, work.hidden, **shared),
            }
        )
        self.layernorm_mlp = ottava.LayerNormMLP(
            work.hidden, work.ffn, normalization=norm, activation=activation, **shared
        )

    def forward(self, x: Tensor, rotary_pos_emb: Tensor | None = None) -> Tensor:
        qkv, attend, proj = self.self_attention.values()
        x = x + proj(attend(*_split_heads(qkv(x), self.work, rotary_pos_emb)))
        return x + self.layernorm_mlp(x)


def modules_layer(work: Work, device: torch.device) -> nn.Module:
    return GroupedLinears(ottava, work, device) if work.experts else ModulesLayer(work, device)


def transformer_layer(library: Any, work: Work, device: torch.device) -> nn.Module:
    """Ottava's or Transformer Engine's. Batch first with one interleaved QKV weight is the latter's fastest set-up."""
    if work.experts:
        return FusedExperts(work, device) if library is ottava else GroupedLinears(library, work, device)
    shared, norm, activation = _options(work, device)
    return library.TransformerLayer(
        *(work.hidden, work.ffn, work.heads),
        num_gqa_groups=work.kv_heads,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        self_attn_mask_type="causal",
        attn_input_format="bshd",
        fuse_qkv_params=True,
        qkv_weight_interleaved=True,
        normalization=norm,
        activation=activation,
        **shared,
    )


def interleave(qkv: Tensor, work: Work) -> Tensor:
    """From rows in the order all Q, all K, all V to each group's Q, K and V in turn."""
    parts = qkv.split([heads * work.head_width for heads in work.qkv_heads])
    return torch.cat([part.unflatten(0, (work.kv_heads, -1)) for part in parts], 1).flatten(0, 1)
