"""What a block needs to know about precision, with no recipe named."""

import weakref
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ottava import _torch_internals
from ottava._main_grad import MainGrad
from ottava._records import Accumulate, Cast, Forms

Role = Literal["input", "weight", "grad"]
# Is shown each operand as it is made, with a function that makes it again in high precision.
Watch = Callable[[Role, Forms, Callable[[], Forms]], None]


class CastCache:
    """A quantized tensor that is kept between calls."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], Forms] = {}

    def lookup(self, cast: Cast) -> Forms | None:
        return self._kept.get(_key(cast))

    def store(self, cast: Cast, forms: Forms) -> None:
        self._kept = {_key(cast): forms}

    def clear(self) -> None:
        self._kept = {}


class SharedInput(CastCache):
    """The quantized input of the first of some `members`, for the others that are called on the same tensor."""

    def __init__(self, members: int) -> None:
        super().__init__()
        self.members, self.reused = members, False
        self._source: Callable[[], Tensor | None] = lambda: None
        self._version: int | None = None
        self._served: set[int] = set()

    def begin(self, member: int, x: Tensor) -> None:
        version, self.reused = _torch_internals.version(x), False
        if self._source() is not x or version is None or version != self._version or member in self._served:
            self.clear()
            self._source, self._version, self._served = weakref.ref(x, lambda _: self.clear()), version, set()
        self._served.add(member)

    def lookup(self, cast: Cast) -> Forms | None:
        forms = super().lookup(cast)
        self.reused = forms is not None
        return forms

    def end(self) -> None:
        if len(self._served) == self.members:
            self.clear()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return SharedInput, (self.members,)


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
    cache: CastCache | None = None  # For the weight, under `is_first_microbatch`.
    shared: SharedInput | None = None
    watch: Watch | None = None
    main_grad: MainGrad | None = None

    @property
    def has_side_effects(self) -> bool:
        """Whether a pass does more than compute tensors."""
        return self.cache is not None or self.shared is not None or self.watch is not None


class Plan(NamedTuple):
    gemms: tuple[GemmPlan, ...]
    lean: bool = False
    emulate: bool = False
    sharded: bool = False  # FSDP frees the whole weights after the call, so no copy of them may be kept.
    input_is_kept: bool = False  # By something else, so that it costs no memory to keep it in place of its FP8 copy.

    @property
    def lean_weights(self) -> bool:
        """Whether backward makes the weights' FP8 copies again."""
        return self.lean or self.sharded
