"""What a block needs to know about precision, with no recipe named."""

from collections.abc import Callable
from typing import NamedTuple

from ottava._records import Accumulate, Cast, Forms


class WeightCache:
    """A quantized weight that `is_first_microbatch` keeps between calls."""

    def __init__(self) -> None:
        self._kept: dict[Cast, Forms] = {}

    def lookup(self, cast: Cast) -> Forms | None:
        return self._kept.get(_stateless(cast))

    def store(self, cast: Cast, forms: Forms) -> None:
        self._kept = {_stateless(cast): forms}

    def clear(self) -> None:
        self._kept = {}


def _stateless(cast: Cast) -> Cast:
    return Cast(cast.dtype, cast.limit, cast.epsilon, cast.power_of_two, cast.block)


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
