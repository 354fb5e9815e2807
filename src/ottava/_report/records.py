"""The plain data of a report."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ottava._core.host.text import one_line
from ottava._scaling.plan import Role
from ottava.recipe import Recipe

ROLES: tuple[Role, ...] = ("input", "weight", "grad")
FORMATS = {torch.float8_e4m3fn: "E4M3", torch.float8_e5m2: "E5M2", torch.float4_e2m1fn_x2: "E2M1"}
HIGH, UNKNOWN = "high", "unknown"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One operand of one GEMM. None means that a figure is not known, or does not apply."""

    layer: str
    tensor: str
    precision: str
    why: str
    scale: float | None = None
    amax_history: tuple[float, ...] = field(default=(), repr=False)
    headroom: float | None = None
    saturated: float | None = None
    flushed: float | None = None


@dataclass(frozen=True, kw_only=True)
class NonFinite:
    """Where infinity or NaN was first seen. `phase` is "forward" or "backward"."""

    layer: str
    tensor: str
    phase: str


@dataclass(frozen=True, kw_only=True)
class LayerPath:
    """How far a layer's latest call was fused: "one node", "blocks" or "modules". `why` says what limited that."""

    layer: str
    path: str
    why: str


@dataclass(frozen=True, kw_only=True)
class ExpertLoad:
    """How many tokens each expert of a layer had in the latest call that ran in a grouped GEMM."""

    layer: str
    tokens: tuple[int, ...]

    @property
    def imbalance(self) -> float:
        """The busiest expert's tokens over the mean, which is 1 if they are spread evenly or there are none."""
        return max(self.tokens) * len(self.tokens) / total if (total := sum(self.tokens)) else 1.0


class Sighting(NamedTuple):
    first: NonFinite
    call: int  # Of this tensor, from 1.
    before: tuple[str, str] | None  # The layer and tensor that were checked just before it.
    half: bool  # Whether the tensor was FP16.


class Rounding(NamedTuple):
    """What a monitor saw FP8 do to one tensor. Each extreme is that of a single call."""

    recipe: Recipe
    dtype: torch.dtype
    saturated: float
    flushed: float
    most_saturated: float
    most_flushed: float  # As a share of the values that were not zero.
    clipped_calls: int
    scale: float | None
    least_headroom: float | None
    most_headroom: float | None


class Evidence(NamedTuple):
    """A row, and what advice needs beside it."""

    row: Row
    dtype: torch.dtype | None = None  # The format that the row's headroom refers to.
    delayed: bool = False
    recipe: Recipe | None = None
    rounding: Rounding | None = None
    exclude: str | None = None  # The pattern with which `convert` would leave the layer out.
    has_blocks: bool = True  # Whether the device has block scaling.


def headroom(amax: float, scale: float | None, dtype: torch.dtype) -> float | None:
    """Returns how many times `amax` can double before it saturates."""
    return math.log2(torch.finfo(dtype).max / (amax * scale)) if scale and amax else None


def layer_name(module: str, gemm: str) -> str:
    return ".".join(filter(None, (module, gemm))) or "(model)"


def printable(name: str) -> str:
    """Returns a name for a message, in quotes if any of it had to be escaped."""
    return name if one_line(name) == name else f"'{one_line(name)}'"


def describe(layer: str, tensor: str) -> str:
    return f"the {'output gradient' if tensor == 'grad' else printable(tensor)} of {printable(layer)}"
