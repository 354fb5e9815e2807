"""What a block needs to know about precision, with no recipe named."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ottava._records import Accumulate, Cast, Forms


class WeightCache:
    """A quantized weight that `is_first_microbatch` keeps between calls."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], Forms] = {}

    def lookup(self, cast: Cast) -> Forms | None:
        return self._kept.get(_key(cast))

    def store(self, cast: Cast, forms: Forms) -> None:
        self._kept = {_key(cast): forms}

    def clear(self) -> None:
        self._kept = {}


def _key(cast: Cast) -> tuple[object, ...]:
    """A tensor made in inference mode cannot be saved for backward."""
    return cast.dtype, cast.limit, cast.epsilon, cast.power_of_two, cast.block, torch.is_inference_mode_enabled()


class Accumulation(NamedTuple):
    fprop: Accumulate = "fast"
    dgrad: Accumulate = "bounded"
    wgrad: Accumulate = "promoted"


class GemmPlan(NamedTuple):
    """The casts of one linear map. None means high precision."""

    input: Cast | None = None
    weight: Cast | None = None
    grad: Cast | None = None
    accumulation: Accumulation = Accumulation()
    live_grad: Callable[[], Cast] | None = None  # Called in backward, for a cast with state to replace `grad`.
    cache: WeightCache | None = None


class Plan(NamedTuple):
    gemms: tuple[GemmPlan, ...]
    lean: bool = False
    emulate: bool = False
