"""A causal language model over either kind of layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import ottava
from ottava._nn.inference import InferenceParams
from ottava._nn.module import Composite
from ottava.models._baseline import Attention, BaselineLayer
from ottava.models._weights import parameters_by_baseline_name

_INIT_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    """The size of a `GPT`. `sequence` is the longest input, and `ffn` defaults to four times `hidden`."""

    hidden: int
    layers: int
    heads: int
    sequence: int
    ffn: int | None = None
    vocab: int = 256
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("hidden", "layers", "heads", "sequence", "ffn", "vocab"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and less than 1, not {self.dropout}")


class GPT(Composite):
    """Maps tokens `[batch, sequence]` to next-token logits `[batch, sequence, vocab]`.

    The layers are `ottava.TransformerLayer`, or `BaselineLayer` with the given `attention` if `baseline` is set.
    The embeddings, the last norm and the output head are plain PyTorch in both, and never run in FP8. After the same
    `torch.manual_seed`, both kinds start from the same weights, on any device. `device` defaults to the GPU if there
    is one.
    """

    def __init__(
        self,
        config: GPTConfig,
        *,
        baseline: bool = False,
        attention: Attention = "sdpa",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if attention != "sdpa" and not baseline:
            raise ValueError(f"attention={attention!r} needs baseline=True")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        # Drawn first, because the two kinds of layer use up different amounts of randomness as they are built.
        seed = int(torch.randint(2**62, (), device="cpu"))
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab, config.hidden, device=device, dtype=dtype)
        self.position_embedding = nn.Embedding(config.sequence, config.hidden, device=device, dtype=dtype)
        layers = (_layer(config, number + 1, baseline, attention, device, dtype) for number in range(config.layers))
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(config.hidden, device=device, dtype=dtype)
        self.head = nn.Linear(config.hidden, config.vocab, bias=False, device=device, dtype=dtype)
        self._initialize(torch.Generator().manual_seed(seed))

    def forward(self, tokens: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        """Returns the logits.

        With a KV cache, which baseline layers do not take, `tokens` follow those that it holds.
        """
        if tokens.ndim != 2 or tokens.shape[1] > self.config.sequence:
            raise ValueError(f"tokens must be [batch, at most {self.config.sequence}], not {list(tokens.shape)}")
        options: dict[str, Any] = {}
        if inference_params is None:
            positions = self.position_embedding.weight[: tokens.shape[1]]
        else:
            options = {"inference_params": inference_params, "self_attn_mask_type": "padding_causal"}
            positions = self._following(inference_params, tokens)
        x = self.token_embedding(tokens) + positions
        for layer in self.layers:
            x = layer(x, **options)
        return self.head(self.norm(x))

    def _following(self, cache: InferenceParams, tokens: Tensor) -> Tensor:
        longest = self.config.sequence
        if cache.max_sequence_length > longest:
            raise ValueError(f"max_sequence_length must be at most {longest}, not {cache.max_sequence_length}")
        past = cache.get_seqlens_pre_step()[: len(tokens), None].to(tokens.device)
        positions = past + torch.arange(tokens.shape[1], device=tokens.device)
        return self.position_embedding(positions.clamp(max=longest - 1))  # Only padding lies beyond.

    @torch.no_grad()
    def _initialize(self, generator: torch.Generator) -> None:
        for name, parameter in parameters_by_baseline_name(self).items():
            if parameter.ndim == 1:
                parameter.fill_(0.0 if name.endswith("bias") else 1.0)
            elif not parameter.is_meta:
                # Smaller where a branch joins the residual stream, so that its variance does not grow with depth.
                joins_residual = name.endswith(("proj.weight", "fc2.weight"))
                std = _INIT_STD * (2 * self.config.layers) ** -0.5 if joins_residual else _INIT_STD
                draw = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
                parameter.copy_(draw.normal_(std=std, generator=generator))


def _layer(
    config: GPTConfig,
    number: int,
    baseline: bool,
    attention: Attention,
    device: torch.device | str,
    dtype: torch.dtype | None,
) -> nn.Module:
    sizes = config.hidden, config.ffn or 4 * config.hidden, config.heads
    if baseline:
        return BaselineLayer(
            *sizes,
            hidden_dropout=config.dropout,
            attention_dropout=config.dropout,
            attention=attention,
            device=device,
            dtype=dtype,
        )
    return ottava.TransformerLayer(
        *sizes,
        hidden_dropout=config.dropout,
        attention_dropout=config.dropout,
        layer_number=number,
        attn_input_format="bshd",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        params_dtype=dtype,
        device=device,
    )
