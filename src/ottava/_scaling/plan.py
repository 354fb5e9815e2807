"""The plan of one call: all that a block needs to know about precision, with no recipe named."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.formats import Cast
from ottava._core.operands import Accumulate, MainGrad, Outputs, OutputSpec, Wgrad

Role = Literal["input", "weight", "grad"]
# A watch is shown each operand as it is made, with a function that makes it again in high precision.
Watch = Callable[[Role, Outputs, Callable[[], Outputs]], None]


class CastCache:
    """A quantized tensor that is kept between calls."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], Outputs] = {}

    def lookup(self, cast: Cast) -> Outputs | None:
        return self._kept.get(_key(cast))

    def store(self, cast: Cast, outputs: Outputs) -> None:
        self._kept = {_key(cast): outputs}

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
        self._kept: dict[tuple[object, ...], Outputs] = {}

    def begin(self, x: Tensor) -> None:
        """Starts a layer's call on `x`. What was kept is dropped unless it is of these values, on this stream."""
        version = torch_internals.version(x)
        state = version, x.is_cuda and torch_internals.raw_stream(x.get_device())
        if self._source is None or self._source[0] is not x or self._source[1] != state or version is None:
            self._source, self._kept = (x, state), {}
        self.reused = False

    def lookup(self, spec: OutputSpec) -> Outputs | None:
        outputs = self._kept.get(_spec_key(spec))
        self.reused = outputs is not None
        return outputs

    def store(self, spec: OutputSpec, outputs: Outputs) -> None:
        self._kept = {_spec_key(spec): outputs}

    def end(self) -> None:
        """Ends a layer's call. After the last layer's, the input is freed."""
        self._calls += 1
        if self._calls >= self.members:
            self._source, self._kept = None, {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return SharedInput, (self.members,)


def _spec_key(spec: OutputSpec) -> tuple[object, ...]:
    """Returns what tells cached outputs apart. A recompute must save the same tensors, whichever layer made them."""
    return spec.cast and _key(spec.cast), spec.columnwise


def _key(cast: Cast) -> tuple[object, ...]:
    """Returns what tells cached casts apart. A tensor that was made in inference mode cannot be saved for backward."""
    return cast.with_state(), torch.is_inference_mode_enabled()


class Accumulation(NamedTuple):
    """How each of a linear map's three GEMMs sums its products."""

    fprop: Accumulate = "fast"
    dgrad: Accumulate = "bounded"
    wgrad: Accumulate = "promoted"


class GemmCasts(NamedTuple):
    """What a recipe says about one linear map. It has no state, and None means high precision."""

    input: Cast | None = None
    weight: Cast | None = None
    grad: Cast | None = None
    accumulation: Accumulation = Accumulation()
    backward_override: str | None = None  # The recipe's option of that name. With one, `grad` is None.


class Slot(NamedTuple):
    """The delayed-scaling state of one tensor: the scale to use, if it has one, and where to record its amax."""

    scale: Tensor | None = None
    amax: Tensor | None = None


NO_SLOT = Slot()


class GemmPlan(NamedTuple):
    """One linear map's part of a plan: its casts, the state that goes with them, and any side effects.

    Only `casts` enters the key of a recording by itself. `BlockFunction` must pass a new field's tensors to the replay,
    or else `replays_backward` or `replays_forward` must refuse it.
    """

    casts: GemmCasts = GemmCasts()
    input_slot: Slot = NO_SLOT
    weight_slot: Slot = NO_SLOT
    grad_slot: Slot = NO_SLOT
    claim_grad_slot: Callable[[], Slot] | None = None  # Backward calls this for the `grad_slot` as it is by then.
    cache: CastCache | None = None  # For the weight, under `is_first_microbatch`.
    shared: SharedInput | None = None
    watch: Watch | None = None
    defer_wgrad: Callable[[Wgrad], None] | None = None  # Takes the GEMM that backward then leaves out.
    main_grad: MainGrad | None = None  # What wgrad adds to, under `fuse_wgrad_accumulation`.
    claim_main_grad: Callable[[], MainGrad | None] | None = None  # Backward calls this for the `main_grad`.

    @property
    def input(self) -> Cast | None:
        return self.casts.input and self.casts.input.with_state(*self.input_slot)

    @property
    def weight(self) -> Cast | None:
        return self.casts.weight and self.casts.weight.with_state(*self.weight_slot)

    @property
    def grad(self) -> Cast | None:
        return self.casts.grad and self.casts.grad.with_state(*self.grad_slot)

    @property
    def kept_weight(self) -> Outputs | None:
        """The FP8 weight that an earlier microbatch has left, if one has."""
        return None if self.cache is None or self.casts.weight is None else self.cache.lookup(self.casts.weight)

    @property
    def replays_backward(self) -> bool:
        """Whether a backward pass only computes tensors, and by steps that a recording can hold."""
        is_microscaled = self.casts.input is not None and self.casts.input.format.is_microscaled
        return (
            self.watch is None
            and self.defer_wgrad is None
            and not is_microscaled
            and self.casts.backward_override is None
        )

    @property
    def replays_forward(self) -> bool:
        """Whether the same holds for both passes."""
        fills_cache = self.cache is not None and self.kept_weight is None
        return self.replays_backward and not fills_cache and self.shared is None

    def weight_grad(self, gemm: Wgrad) -> Tensor | None:
        """Returns the weight's gradient, or None if that has been added to `main_grad` or is deferred."""
        return gemm(self.main_grad) if self.defer_wgrad is None else self.defer_wgrad(gemm)


class Plan(NamedTuple):
    """The plan of one call of a module, with a `GemmPlan` for each of its linear maps."""

    gemms: tuple[GemmPlan, ...] = ()
    lean: bool = False  # Whether backward makes again what it can, in place of keeping it.
    emulate: bool = False  # Whether to compute in plain PyTorch.

    @property
    def is_quantized(self) -> bool:
        return self.gemms[0].casts.input is not None
