"""What a block needs to know about precision, with no recipe named."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ottava import _torch_internals
from ottava._main_grad import MainGrad
from ottava._records import Accumulate, Cast, Forms, Want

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


class SharedInput(threading.local):
    """The quantized input of one of several layers, kept for the others that are called on the same tensor.

    It keeps nothing unless it is open, which it is only while no code can write to that tensor unseen.
    """

    def __init__(self, members: int) -> None:
        self.members = members
        self.close()

    def open(self) -> None:
        self.is_open, self._calls = True, 0

    def close(self) -> None:
        self.is_open = self.reused = False
        self._source: tuple[Tensor, object] | None = None
        self._kept: dict[tuple[object, ...], Forms] = {}

    def begin(self, x: Tensor) -> None:
        """Starts a layer's call on `x`. What was kept is dropped unless it is of these values, on this stream."""
        version = _torch_internals.version(x)
        state = version, x.is_cuda and _torch_internals.raw_stream(x.get_device())
        if self._source is None or self._source[0] is not x or self._source[1] != state or version is None:
            self._source, self._kept = (x, state), {}
        self.reused = False

    def lookup(self, want: Want) -> Forms | None:
        forms = self._kept.get(_wanted(want))
        self.reused = forms is not None
        return forms

    def store(self, want: Want, forms: Forms) -> None:
        self._kept = {_wanted(want): forms}

    def end(self) -> None:
        """Ends a layer's call. After the last layer's, the input is freed."""
        self._calls += 1
        if self._calls >= self.members:
            self._source, self._kept = None, {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return SharedInput, (self.members,)


def _wanted(want: Want) -> tuple[object, ...]:
    """A checkpoint's recompute must keep the same tensors as its forward, whichever layer made them."""
    return want.cast and _key(want.cast), want.columns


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
