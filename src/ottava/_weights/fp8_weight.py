"""A parameter whose memory holds FP8 values: a stored weight, or one that FSDP2 has gathered in FP8.

The blocks read its bytes directly. It is a tensor subclass only so that other code, which takes it for a weight in high
precision, cannot misread or miswrite those bytes.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ottava import _ops
from ottava._core import torch_internals
from ottava._core.formats import BLOCK, Cast, QuantFormat
from ottava._core.operands import Operand, OutputSpec
from ottava._runtime import hardware
from ottava._weights.guards import ADAPTER_ADVICE, History, called_by_fsdp2, check_change, refuse_sharding
from ottava._weights.sharded import Gathering, ToGatherInFp8

_aten = torch.ops.aten
_OVERWRITES = (_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_)
_SHARDING = (_aten.split, _aten.new_zeros, _aten._to_copy)
_REFUSAL = (
    "A weight that is stored in FP8 cannot be changed in place, because small changes would be rounded away. Freeze it "
    "with requires_grad_(False) and leave it out of any moving average, or train it with "
    "optimizers.FusedAdam(master_weights=True), or keep a master copy in high precision and write it back with "
    "weight.copy_(master). "
    f"{ADAPTER_ADVICE}"
)


class _Wrapper(Tensor):
    """A tensor whose values are read in high precision, and that refuses writes in place or through a view."""

    __torch_function__ = torch_internals.no_torch_function

    def dequantize(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], Fp8Weight):
            with torch_internals.counting_versions():
                result = args[0]._apply_own(operator, *args[1:], **kwargs)
            if result is not None:
                return result
        if any(isinstance(x, _Wrapper) for x in torch_internals.written_by(operator, args, kwargs)):
            raise RuntimeError(_REFUSAL)
        if any(isinstance(x, Fp8Weight) for x in torch_internals.received_by(operator, args)):
            return _receive(operator, *args)
        refuse_sharding()
        args, kwargs = torch_internals.map_tensors(_read, (args, kwargs))
        result = operator(*args, **kwargs)
        return torch_internals.map_tensors(_ReadOnly, result) if operator.is_view else result

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self._assign(value)  # PyTorch's own setter would succeed, and change nothing that is read.

    def _assign(self, value: Tensor) -> None:
        raise RuntimeError(_REFUSAL)


def _read(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, _Wrapper) else x


def _receive(collective: Any, tensors: Any, *options: Any) -> Any:
    """Broadcasts a weight's bytes and scales. Any other collective would write into a copy, so it is refused."""
    if collective.overloadpacket is not torch.ops.c10d.broadcast_:
        raise RuntimeError(_REFUSAL)
    (weight,) = tensors
    weight = weight if weight.codes.is_contiguous() else weight._transposed()
    torch_internals.wait_for(collective([weight.codes.view(torch.uint8)], *options)[1])
    return tensors, collective([weight.inverse_scales], *options)[1]


class _ReadOnly(_Wrapper):
    """Stands for a view of an `Fp8Weight`. It is a copy, so a write to it would be lost."""

    _copy: Tensor

    def __new__(cls, values: Tensor) -> "_ReadOnly":
        self = torch_internals.wrapper_like(cls, values, values.dtype)
        self._copy = values
        return self

    def dequantize(self) -> Tensor:
        return self._copy

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._copy)


class Fp8Weight(_Wrapper):
    """A weight as FP8 `codes` and their `inverse_scales`: one, or one for each 128x128 block.

    Its `dtype` is that of computing. The codes lie in memory as the forward GEMM reads them, so those of a weight `[in,
    out]` are a transposed view. A 3-D weight is a stack of experts, each of which has scales of its own.
    """

    codes: Tensor
    inverse_scales: Tensor
    cast: Cast
    history: History
    _initial: Tensor | None = None

    def __new__(cls, codes: Tensor, inverse_scales: Tensor, cast: Cast, dtype: torch.dtype) -> "Fp8Weight":
        _guard_optimizers()
        self = torch_internals.wrapper_like(cls, codes, dtype)
        self.codes, self.inverse_scales, self.cast, self.history = codes, inverse_scales, cast, History()
        return self

    @staticmethod
    def of(weight: Tensor, cast: Cast, transposed: bool = False) -> "Fp8Weight":
        """Returns `weight` rounded by `cast`, which takes its scale from the current amax."""
        if transposed:
            return Fp8Weight.of(weight.t(), cast)._transposed()
        values = torch.empty(weight.shape, dtype=cast.format.dtype, device=weight.device)
        scales = torch.ones(stored_scale_shape(cast.format, weight.shape), dtype=torch.float32, device=weight.device)
        result = Fp8Weight(values, scales, cast, weight.dtype)
        result._write(weight.detach())
        return result

    @property
    def format(self) -> QuantFormat:
        return self.cast.format

    @property
    def operand(self) -> Operand:
        """The weight as a GEMM reads it. Experts lie one below another."""
        if self.ndim == 3:
            return Operand(self.codes.flatten(0, 1), self.inverse_scales.flatten(0, -2), self.format, is_stored=True)
        return Operand(self.codes, self.inverse_scales, self.format, is_stored=True)

    def _assign(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise RuntimeError(f"A weight that is stored in FP8 cannot change its shape to {list(value.shape)}")
        source = self._checked(value.detach())
        if (value.device, value.dtype) != (self.device, self.dtype):
            self.move_like(value)
        self.detach().copy_(source)

    def _checked(self, source: Tensor) -> Tensor:
        """Returns what to write for `source`. It may have been computed from this weight, as a merged adapter is."""
        self._note_training()
        if not self.history.was_read or isinstance(source, Fp8Weight) or self.is_meta or source.is_meta:
            return source
        if self.is_cuda and torch.cuda.is_current_stream_capturing():
            return source
        before, wanted = self._values(), _read(source).to(self.device).expand(self.shape)
        if torch.equal(before.to(wanted.dtype), wanted):
            return self._alias(self.codes, self.inverse_scales)
        rounded = self.changed_like(self, blank=True)
        rounded._write(wanted)
        check_change(self.history, before, wanted, rounded._values())
        return rounded

    def _note_training(self) -> None:
        if isinstance(self, nn.Parameter):
            self.history.is_trained = self.requires_grad

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the values as a new tensor in high precision, with no gradient."""
        self.history.was_read = True
        return self._values(dtype)

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.ndim == 3:
            return widen_stack(self.operand, dtype or self.dtype).view(self.shape)
        if not self.codes.is_contiguous():
            return self._transposed()._values(dtype).t()
        return self._ops().widen(self.operand, dtype or self.dtype)

    def element_size(self) -> int:
        return 1

    def get_high_precision_init_val(self) -> Tensor | None:
        """Returns the CPU copy of the initial values that `preserve_high_precision_init_val=True` kept."""
        return self._initial

    def clear_high_precision_init_val(self) -> None:
        self._initial = None

    def _ops(self) -> _ops.Ops:
        return _ops.select(self.codes, use_reference=bool(hardware.support(self.device).no_fp8))

    def _transposed(self) -> "Fp8Weight":
        return self._alias(self.codes.t(), self.inverse_scales.t())

    def _alias(self, codes: Tensor, inverse_scales: Tensor) -> "Fp8Weight":
        self._note_training()
        alias = Fp8Weight(codes, inverse_scales, self.cast, self.dtype)
        alias.history = self.history
        return alias

    def _write(self, source: Tensor) -> None:
        """Rounds `source` into this weight in place, so that a CUDA graph sees the new values.

        The scales are written last, as `_kernels/gemm/streamed.py` needs.
        """
        if self.is_meta:
            return
        if isinstance(source, Fp8Weight) and (same := self._same_scales(source)) is not None:
            self.codes.copy_(source.codes)
            self.inverse_scales.copy_(same)
            if self.format.power_of_two and self.format.per_tensor and not are_powers_of_two(same):
                self.cast = self.cast._replace(format=self.format._replace(power_of_two=False))
        elif self.ndim == 3:
            for codes, scales, values in zip(
                self.codes, self.inverse_scales, _read(source).expand(self.shape), strict=True
            ):
                self._alias(codes, scales)._write(values)
        elif not self.codes.is_contiguous():
            self._transposed()._write(_read(source).expand(self.shape).t())
        else:
            source = _read(source).to(self.device).expand(self.shape)
            dtype = source.dtype if source.dtype in (torch.bfloat16, torch.float16) else torch.float32
            new: Any = self._ops().cast(source.to(dtype).contiguous(), dtype, OutputSpec(self.cast)).rowwise
            self.codes.copy_(new.data)
            self.inverse_scales.copy_(new.scales if new.block else new.scales[:1])

    def _same_scales(self, source: "Fp8Weight") -> Tensor | None:
        """Returns the scales with which this weight can take the bytes of `source` as they are, if there are any."""
        scales = source.inverse_scales
        if source.shape != self.shape:
            return None
        if source.format.block == self.format.block:
            return scales
        if not source.format.block:
            return None
        each = scales.flatten(-2)  # `save_pretrained` repeats a weight's one scale over the blocks.
        return each[..., :1] if bool((each == each[..., :1]).all()) else None

    def _apply_own(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator that keeps a weight in FP8, and returns None for any other."""
        name = operator.overloadpacket
        if name in (_aten.detach, _aten.alias):
            return self._alias(self.codes, self.inverse_scales)
        if name in (_aten.view, _aten.as_strided) and self._is_whole_view(operator, *args, **kwargs):
            return self._alias(self.codes, self.inverse_scales)  # FSDP and DTensor ask for one of a gathered weight.
        if name in _SHARDING and not self.requires_grad and called_by_fsdp2():
            if name is _aten._to_copy:
                return self.changed_like(operator(torch.empty(0, dtype=self.dtype), **kwargs))
            gathering = Gathering(self.cast, Fp8Weight, self.inverse_scales)
            return ToGatherInFp8(self.codes, gathering, self.dtype).like(operator, *args, **kwargs)
        if name is _aten.t:
            return self._transposed()
        if name is _aten.set_ and args and getattr(args[0], "codes", None) is self.codes:
            return self  # A parametrization, such as LoRA's on experts, sets its original to itself.
        if name in _OVERWRITES:
            blank = None if name is _aten.copy_ else torch.empty(self.shape, dtype=self.dtype, device=self.device)
            self._write(self._checked(args[0]) if blank is None else operator(blank, *args, **kwargs))
            self.history.was_read = False
            return self
        return None

    def _is_whole_view(self, operator: Any, *args: Any, **kwargs: Any) -> bool:
        if not self.codes.is_contiguous() or operator is _aten.view.dtype:
            return False
        view = operator(torch.empty(self.shape, device="meta"), *args, **kwargs)
        return view.shape == self.shape and view.is_contiguous() and not view.storage_offset()

    def changed_like(self, probe: Tensor, blank: bool = False) -> "Fp8Weight":
        """Returns this weight with the device and the dtype of `probe`.

        If `blank` or on the meta device, it has no values.
        """
        parts, device, blank = (self.codes, self.inverse_scales), probe.device, blank or self.is_meta
        values, scales = (torch.empty_like(x, device=device) if blank else x.to(device) for x in parts)
        return Fp8Weight(values, scales, self.cast, probe.dtype)

    def move_like(self, probe: Tensor) -> None:
        """Gives this weight the device and the dtype of `probe`, in place."""
        new = self.changed_like(probe)
        if self.is_meta != new.is_meta:
            return replace_contents(self, new)
        grad, self.grad = self.grad, None
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.codes, self.inverse_scales = new.codes, new.inverse_scales
        self.grad = None if grad is None else grad.to(probe.device, probe.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:  # type: ignore[override]
        rebuild, arguments = self.__reduce_ex__(0)
        return rebuild(*copy.deepcopy(arguments, memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.codes.view(torch.uint8), self.inverse_scales, self.cast, self.dtype
        return _rebuild, (*state, isinstance(self, nn.Parameter), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Weight({self.dequantize()!r})"


def _rebuild(bits: Tensor, scales: Tensor, cast: Cast, dtype: torch.dtype, parameter: bool, learned: bool) -> Tensor:
    weight = Fp8Weight(bits.view(cast.format.dtype), scales, cast, dtype)
    return nn.Parameter(weight, learned) if parameter else weight


def widen_stack(stack: Operand, dtype: torch.dtype) -> Tensor:
    """Returns the values of equal weights that are stored one below another. Without blocks, each has one scale."""
    if stack.block:
        return _ops.select(stack.data, use_reference=bool(hardware.support(stack.data.device).no_fp8)).widen(
            stack, dtype
        )
    scales: Any = stack.scales
    return stack.data.view(len(scales), -1).to(dtype).mul_(scales).view(stack.data.shape)  # It multiplies in FP32.


def are_powers_of_two(scales: Tensor) -> bool:
    return scales.is_meta or bool((scales.frexp().mantissa == 0.5).all())


def stored_scale_shape(format: QuantFormat, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of the inverse scales of a stored weight. With one scale, it holds the inverse alone."""
    *experts, height, width = shape
    if experts:
        require_stackable(format, height)
    return *experts, *((1,) if format.block is None else format.scale_shape(height, width))


def is_stackable(format: QuantFormat, height: int) -> bool:
    """Returns whether stored weights of this height can lie one below another, with no scaling block in two of them."""
    return format.block is None or height % BLOCK == 0


def require_stackable(format: QuantFormat, height: int) -> None:
    if not is_stackable(format, height):
        raise ValueError(f"Experts that are stored in FP8 blocks need a multiple of {BLOCK} rows, not {height}")


def replace_contents(parameter: Tensor, contents: Tensor) -> None:
    """Puts `contents` into the Python object of `parameter`, so that ties, optimizers and attributes carry over."""
    new = nn.Parameter(contents, parameter.requires_grad)
    new.__dict__ = parameter.__dict__ | new.__dict__
    grad, parameter.grad = parameter.grad, None
    try:
        torch.utils.swap_tensors(parameter, new)
    except RuntimeError as error:
        raise RuntimeError(
            "A weight cannot change its storage while something else holds on to it: the output of a forward pass that "
            "has had no backward, or torch.compile. Delete that or call torch.compiler.reset(), and try again."
        ) from error
    else:
        torch_internals.attach_hooks_again(parameter)
    finally:
        parameter.grad = None if grad is None else grad.to(parameter.device, parameter.dtype)


@functools.cache
def _guard_optimizers() -> None:
    """Makes every optimizer refuse an FP8 weight ahead of its step, which would otherwise fail halfway."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raises if an FP8 weight has a gradient.

    A closure makes gradients inside the step, so the check follows it too.
    """
    if getattr(optimizer, "trains_fp8_weights", False):
        return None
    stored = [weight for group in optimizer.param_groups for weight in group["params"] if type(weight) is Fp8Weight]
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def checked(loss: Any = None) -> Any:
        if any(weight.grad is not None for weight in stored):
            raise RuntimeError(f"{type(optimizer).__name__} cannot step. {_REFUSAL}")
        return loss

    checked()
    if not (callable(closure) and any(weight.requires_grad for weight in stored)):
        return None
    if len(args) > 1:
        return (args[0], lambda: checked(closure()), *args[2:]), kwargs
    return args, kwargs | {"closure": lambda: checked(closure())}
