"""The settings that define a run, their presets and their limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any


class TrainError(Exception):
    """A problem that the user can mend. Its message is one line."""


class Preset(StrEnum):
    TINY = "tiny"
    GPT768 = "gpt768"
    GPT2048 = "gpt2048"


class Precision(StrEnum):
    FP8 = "fp8"
    BF16 = "bf16"
    FP32 = "fp32"


class Recipe(StrEnum):
    DELAYED = "delayed"
    CURRENT = "current"
    BLOCK = "block"
    MXFP8 = "mxfp8"
    NVFP4 = "nvfp4"

    @property
    def class_name(self) -> str:
        """In `ottava.recipe`, and in Transformer Engine."""
        names = {"delayed": "DelayedScaling", "current": "Float8CurrentScaling", "block": "Float8BlockScaling"}
        return names.get(self, f"{self.name}BlockScaling")


class Memory(StrEnum):
    DEFAULT = "default"
    LEAN = "lean"


class Parallel(StrEnum):
    DDP = "ddp"
    FSDP = "fsdp"


_PRESETS: dict[Preset, dict[str, Any]] = {
    Preset.TINY: {"hidden": 64, "layers": 2, "heads": 4, "batch": 16, "sequence": 64, "steps": 300, "lr": 5e-3},
    Preset.GPT768: {"hidden": 768, "layers": 4, "heads": 12, "batch": 32, "sequence": 256, "steps": 1000, "lr": 6e-4},
    Preset.GPT2048: {
        "hidden": 2048,
        "layers": 12,
        "heads": 16,
        "batch": 32,
        "sequence": 256,
        "steps": 1000,
        "lr": 2e-4,
    },
}
_COUNTS = ("hidden", "layers", "heads", "ffn", "batch", "sequence", "steps", "validate_every", "validation_batches")
_LARGEST = 2**31 - 1


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything but the data that decides a run's losses. Each field is the option of the same name."""

    preset: Preset
    hidden: int
    layers: int
    heads: int
    ffn: int
    batch: int
    sequence: int
    steps: int
    lr: float
    dropout: float = 0.0
    seed: int = 0
    baseline: bool = False
    precision: Precision = Precision.FP8
    recipe: Recipe = Recipe.DELAYED
    memory: Memory = Memory.DEFAULT
    validate_every: int = 100
    validation_batches: int = 128

    def __post_init__(self) -> None:
        for name, least in (*((name, 1) for name in _COUNTS), ("seed", 0)):
            if not least <= (value := getattr(self, name)) <= _LARGEST:
                raise TrainError(f"{_option(name)} must be from {least} to {_LARGEST}, not {value}")
        if self.hidden % self.heads:
            raise TrainError(f"--hidden ({self.hidden}) must be a multiple of --heads ({self.heads})")
        if not 0 < self.lr < 1e38:
            raise TrainError(f"--lr must be a positive FP32 number, not {self.lr}")
        if not 0 <= self.dropout < 1:
            raise TrainError(f"--dropout must be at least 0 and less than 1, not {self.dropout}")
        if self.baseline and self.precision is Precision.FP8:
            raise TrainError("--baseline is plain PyTorch, which has no FP8: use --precision bf16 or fp32")
        if self.precision is not Precision.FP8:
            for name, default in (("recipe", Recipe.DELAYED), ("memory", Memory.DEFAULT)):
                if getattr(self, name) is not default:
                    raise TrainError(f"{_option(name)} {getattr(self, name)} needs --precision fp8")

    @classmethod
    def new(cls, given: Mapping[str, Any], *, gpu: bool) -> "Settings":
        """The options that the user gave, with the rest from the preset."""
        preset = given.get("preset", Preset.GPT768 if gpu else Preset.TINY)
        values = {"preset": preset, **_PRESETS[preset], **given}
        values.setdefault("ffn", 4 * values["hidden"])
        if given.get("baseline"):
            values.setdefault("precision", Precision.BF16)
        return cls.from_plain(values)

    @classmethod
    def from_plain(cls, values: Mapping[str, Any]) -> "Settings":
        """From strings and numbers, as JSON holds them."""
        types: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        return cls(**{name: types[name](value) for name, value in values.items()})

    def resumed(self, given: Mapping[str, Any]) -> "Settings":
        """These settings for a resumed run. An option may be repeated, but only `--steps` may change."""
        for name, value in given.items():
            if name != "steps" and value != (saved := getattr(self, name)):
                raise TrainError(f"the saved run has {name}={saved}, not {value}: leave {_option(name)} out to resume")
        return replace(self, steps=given.get("steps", self.steps))

    @property
    def least_memory_bytes(self) -> int:
        return self.least_memory_of_a_rank(1, sharded=False)

    def least_memory_of_a_rank(self, ranks: int, *, sharded: bool) -> int:
        """A lower bound: FP32 weights and two moments, plus the gradients or the activations that any path keeps."""
        weights = self.hidden * (self.layers * (4 * self.hidden + 2 * self.ffn) + self.sequence + 2 * 256)
        kept = self.batch // ranks * self.sequence * (self.layers * (4 * self.hidden + self.ffn) + 4 * 256)
        held = weights // ranks if sharded else weights
        return max(12 * held + max(4 * held, kept), 4 * weights)  # Each rank builds the whole model before it shards.

    def learning_rate(self, step: int) -> float:
        """For a step counted from 0: a linear rise to `lr` over a tenth of the run, then a cosine to a tenth of it."""
        warmup = max(1, self.steps // 10)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        progress = (step + 1 - warmup) / (self.steps - warmup)
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * progress))
