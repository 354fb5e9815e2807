"""What to time and how: the sizes, their presets, and the limits of each option."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch

from ottava._tools.train.settings import Memory, Recipe


class BenchError(Exception):
    """A problem that the user can mend. Its message is one line."""


class Preset(StrEnum):
    TINY = "tiny"
    TUTORIAL = "tutorial"
    LLAMA8B = "llama8b"
    GPT2048 = "gpt2048"
    GPT768 = "gpt768"
    MOE30B = "moe30b"


class Style(StrEnum):
    GPT = "gpt"  # LayerNorm, GELU and biases.
    LLAMA = "llama"  # RMSNorm, SwiGLU, rotary embedding, grouped keys and values, and no biases.


DTYPE = torch.bfloat16
PEERS = ("compile", "te", "torchao")
_LARGEST = 2**31 - 1


def _require_count(option: str, value: int) -> None:
    if not 1 <= value <= _LARGEST:
        raise BenchError(f"{option} must be from 1 to {_LARGEST}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Work:
    """A stack of causal pre-norm layers, and its input. Each field is the option of the same name.

    With `experts`, a layer is those alone, with a residual.
    """

    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    sequence: int
    batch: int
    layers: int = 1
    style: Style = Style.GPT
    experts: int = 0
    top_k: int = 0

    def __post_init__(self) -> None:
        for name in ("hidden", "ffn", "heads", "kv_heads", "sequence", "batch", "layers"):
            _require_count("--" + name.replace("_", "-"), getattr(self, name))
        if self.experts or self.top_k:
            _require_count("--experts", self.experts)
            if not 1 <= self.top_k <= self.experts:
                raise BenchError(f"--top-k must be from 1 to --experts ({self.experts}), not {self.top_k}")
        if self.hidden % self.heads:
            raise BenchError(f"--hidden ({self.hidden}) must be a multiple of --heads ({self.heads})")
        if self.heads % self.kv_heads:
            raise BenchError(f"--heads ({self.heads}) must be a multiple of --kv-heads ({self.kv_heads})")
        if self.kv_heads != self.heads and not self.llama:
            raise BenchError(f"--kv-heads ({self.kv_heads}) can differ from --heads only with --style llama")
        if self.llama and self.head_width % 2:
            raise BenchError(f"the rotary embedding needs --hidden / --heads to be even, not {self.head_width}")

    @classmethod
    def new(cls, preset: Preset, given: Mapping[str, Any]) -> "Work":
        """The sizes that the user gave, with the rest from the preset."""
        base, values = _PRESETS[preset], dict(given)
        values.setdefault("ffn", base._ffn_at(values.get("hidden", base.hidden)))
        if not (base.llama and values.get("style", base.style) == Style.LLAMA):
            values.setdefault("kv_heads", values.get("heads", base.heads))
        return replace(base, **values)

    def sweep(self, widths: str) -> list["Work"]:
        """This work at each of a list of widths, narrowest first. A head keeps its width, and the rest its shape."""
        try:
            chosen = sorted({int(width) for width in widths.split(",")})
        except ValueError:
            raise BenchError(f"--sweep takes widths with commas between, such as 512,1024,2048, not {widths}") from None
        group = self.hidden // self.kv_heads
        for width in chosen:
            _require_count("each width in --sweep", width)
            if width % group:
                raise BenchError(f"each width in --sweep must be a multiple of {group} for these heads, not {width}")
        return [
            replace(
                self, hidden=width, ffn=self._ffn_at(width), heads=width // self.head_width, kv_heads=width // group
            )
            for width in chosen
        ]

    def _ffn_at(self, hidden: int) -> int:
        return max(1, self.ffn * hidden // self.hidden)

    @property
    def llama(self) -> bool:
        return self.style == Style.LLAMA

    @property
    def head_width(self) -> int:
        return self.hidden // self.heads

    @property
    def qkv_heads(self) -> list[int]:
        return [self.heads, self.kv_heads, self.kv_heads]

    @property
    def qkv_width(self) -> int:
        return sum(self.qkv_heads) * self.head_width

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    @property
    def matrix_weights(self) -> int:
        if self.experts:
            return self.layers * self.experts * 3 * self.hidden * self.ffn
        return self.layers * self.hidden * (self.qkv_width + self.hidden + (3 if self.llama else 2) * self.ffn)

    @property
    def flops(self) -> int:
        """Of the matrix products in a step. Backward counts as two forwards, and a causal mask halves attention."""
        if self.experts:
            return 6 * self.tokens * self.top_k * self.matrix_weights // self.experts
        return 6 * self.tokens * (self.matrix_weights + self.layers * self.sequence * self.hidden)

    @property
    def least_memory_bytes(self) -> int:
        """A lower bound: the reference's weights, gradients and results, and the activations that any rung keeps."""
        kept = self.layers * (2 * self.top_k * self.ffn if self.experts else 4 * self.hidden + self.ffn)
        return 10 * self.matrix_weights + self.tokens * (12 * self.hidden + kept)


_PRESETS = {
    Preset.TINY: Work(hidden=64, ffn=256, heads=4, kv_heads=4, sequence=64, batch=4),
    Preset.TUTORIAL: Work(hidden=4096, ffn=16384, heads=32, kv_heads=32, sequence=2048, batch=8),
    Preset.LLAMA8B: Work(hidden=4096, ffn=14336, heads=32, kv_heads=8, sequence=4096, batch=4, style=Style.LLAMA),
    Preset.GPT2048: Work(hidden=2048, ffn=8192, heads=16, kv_heads=16, sequence=256, batch=32, layers=12),
    Preset.GPT768: Work(hidden=768, ffn=3072, heads=12, kv_heads=12, sequence=256, batch=32, layers=4),
    Preset.MOE30B: Work(hidden=2048, ffn=768, heads=16, kv_heads=16, sequence=4096, batch=4, experts=128, top_k=8),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is the same for every work in a run. Each field is the option of the same name."""

    recipe: Recipe = Recipe.DELAYED
    memory: Memory = Memory.DEFAULT
    peers: tuple[str, ...] = ()
    rounds: int = 5
    seconds: float = 0.4

    def __post_init__(self) -> None:
        _require_count("--rounds", self.rounds)
        if not 0 <= self.seconds <= 3600:
            raise BenchError(f"--seconds must be from 0 to 3600, not {self.seconds}")


def parse_peers(names: str) -> tuple[str, ...]:
    if names in ("all", "none"):
        return PEERS if names == "all" else ()
    chosen = {name.strip() for name in names.split(",")}
    if not chosen <= set(PEERS):
        raise BenchError(f"--peers takes all, none, or any of {','.join(PEERS)}, not {names}")
    return tuple(peer for peer in PEERS if peer in chosen)
