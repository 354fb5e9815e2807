"""The layer that Ottava's speed and results are measured against."""

from typing import Literal

import torch
from torch import Tensor, nn

Attention = Literal["sdpa", "explicit"]


class BaselineLayer(nn.Module):
    """A causal pre-norm transformer layer of separate `torch.nn` modules, on `[batch, sequence, hidden]`.

    It computes the same function as `ottava.TransformerLayer` with `attn_input_format="bshd"`, and has the same
    dropout defaults. `attention="explicit"` spells attention out as matmul and softmax.
    """

    def __init__(
        self,
        hidden: int,
        ffn: int,
        heads: int,
        *,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        attention: Attention = "sdpa",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if heads < 1 or hidden % heads:
            raise ValueError(f"hidden ({hidden}) must be a multiple of heads ({heads})")
        if attention not in ("sdpa", "explicit"):
            raise ValueError(f"attention must be 'sdpa' or 'explicit', not {attention!r}")
        self.heads = heads
        self.attention = attention
        self.norm1 = nn.LayerNorm(hidden, device=device, dtype=dtype)
        self.qkv = nn.Linear(hidden, 3 * hidden, device=device, dtype=dtype)
        self.attention_dropout = nn.Dropout(attention_dropout)
        self.proj = nn.Linear(hidden, hidden, device=device, dtype=dtype)
        self.norm2 = nn.LayerNorm(hidden, device=device, dtype=dtype)
        self.fc1 = nn.Linear(hidden, ffn, device=device, dtype=dtype)
        self.gelu = nn.GELU(approximate="tanh")
        self.fc2 = nn.Linear(ffn, hidden, device=device, dtype=dtype)
        self.dropout = nn.Dropout(hidden_dropout)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        context = self._attend(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.proj(context))
        return x + self.dropout(self.fc2(self.gelu(self.fc1(self.norm2(x)))))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns causal attention on `[batch, heads, sequence, head width]`."""
        if self.attention == "sdpa":
            dropout = self.attention_dropout.p if self.training else 0.0
            return nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        length, width = query.shape[-2:]
        future = torch.ones(length, length, dtype=torch.bool, device=query.device).triu(1)
        scores = (query @ key.mT * width**-0.5).masked_fill(future, -torch.inf)
        return self.attention_dropout(scores.softmax(-1)) @ value
