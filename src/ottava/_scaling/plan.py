"""What a block needs to know about precision, with no recipe named."""

from collections.abc import Callable
from typing import NamedTuple

from ottava._records import Cast, Forms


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


class Promotion(NamedTuple):
    """Whether each GEMM promotes its partial sums to FP32. None leaves the choice to the block."""

    fprop: bool | None = None
    dgrad: bool | None = None
    wgrad: bool | None = None


class GemmPlan(NamedTuple):
    """The casts of one linear map. None means high precision."""

    input: Cast | None = None
    weight: Cast | None = None
    grad: Cast | None = None
    promotion: Promotion = Promotion()
    on_grad: Callable[[], None] | None = None  # The block calls this when it casts the gradient.
    cache: WeightCache | None = None


class Plan(NamedTuple):
    gemms: tuple[GemmPlan, ...]
    lean: bool = False
    emulate: bool = False
