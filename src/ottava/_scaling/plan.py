"""What a block needs to know about precision, with no recipe named."""

from collections.abc import Callable
from typing import NamedTuple

from ottava._records import Accumulate, Cast, Forms


class WeightCache:
    """A quantized weight that `is_first_microbatch` keeps between calls."""

    def __init__(self) -> None:
        self.cast: Cast | None = None
        self.forms: Forms | None = None

    def lookup(self, cast: Cast) -> Forms | None:
        same = self.cast is not None and self.cast._replace(scale=None, amax=None) == cast._replace(
            scale=None, amax=None
        )
        return self.forms if same else None


class Accumulation(NamedTuple):
    fprop: Accumulate = "fast"
    dgrad: Accumulate = "bounded"
    wgrad: Accumulate = "bounded"


class GemmPlan(NamedTuple):
    """The casts of one linear map. None means high precision."""

    input: Cast | None = None
    weight: Cast | None = None
    grad: Cast | None = None
    accumulation: Accumulation = Accumulation()
    on_grad: Callable[[], None] | None = None  # The block calls this when it casts the gradient.
    cache: WeightCache | None = None


class Plan(NamedTuple):
    gemms: tuple[GemmPlan, ...]
    lean: bool = False
    emulate: bool = False
