"""Adam over many tensors in one launch.

The tensors are arguments, and not rows of a table in memory. So nothing is copied to the device when a gradient moves,
and a CUDA graph holds all that it needs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava._core.adam import AdamStep, AdamTensors
from ottava._kernels.common.amax import fold_amaxes, infinity_to_nan, scale_for
from ottava._runtime.launch import Kernel


class Scaling(NamedTuple):
    """How one of the three states is scaled."""

    limit: Any  # None if it is not.
    floor: Any  # The least that a positive value is stored as, or None.


@triton.jit
def _own(options: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns `options[index]`, for an index that is not known at compile time."""
    chosen = options[0]
    for i in tl.static_range(1, len(options)):
        chosen = tl.where(index == i, options[i], chosen)
    return chosen


@triton.jit
def _number(x: tl.tensor) -> tl.tensor:
    return tl.load(x) if x.dtype.is_ptr() else x


@triton.jit
def _read(state: tl.tensor, scale: tl.tensor, scaling: Scaling, mask: tl.tensor) -> tl.tensor:
    """Returns a part of a state in FP32. It is zero past the tensor's end."""
    values = tl.load(state, mask, other=0.0).to(tl.float32)
    return values if scaling.limit is None else tl.div_rn(values, tl.load(scale))


@triton.jit
def _write(
    state: tl.tensor, amax: tl.tensor, scaling: Scaling, values: tl.tensor, mask: tl.tensor, MEASURES: tl.constexpr
) -> None:
    """Stores a part of a state, or if it `MEASURES`, only raises the amax from which the next launch takes a scale."""
    if scaling.limit is not None:
        finite = infinity_to_nan(values)
        if MEASURES:
            fold_amaxes(amax, tl.max(tl.where(mask & (finite == finite), tl.abs(finite), 0.0), 0), None)
        else:
            values = finite * scale_for(tl.load(amax), scaling.limit, True)
            if scaling.floor is not None:
                values = tl.where(finite > 0, tl.maximum(values, scaling.floor), values)
    if not MEASURES:
        tl.store(state, values.to(state.dtype.element_ty), mask)


@triton.jit
def _joined(high: tl.tensor, low: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the master that a BF16 parameter and its remainder make."""
    bits = tl.load(high, mask, other=0.0).to(tl.int16, bitcast=True).to(tl.int32) << 16
    return (bits + tl.load(low, mask, other=0).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _split(high: tl.tensor, low: tl.tensor, master: tl.tensor, mask: tl.tensor) -> None:
    bits = tl.where(master == master, master.to(tl.int32, bitcast=True), 0x7FC00000)  # A carry would make NaN zero.
    tl.store(high, ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), mask)
    tl.store(low, bits.to(tl.int16), mask)


@Kernel
def adam_kernel(
    tensors: AdamTensors,
    sizes: tl.tuple,
    starts: tl.tuple,
    step: AdamStep,
    scalings: tl.tuple,
    amaxes: tl.tensor,
    MEASURES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Updates one chunk of one parameter. Each field of `tensors` has a pointer for every parameter.

    `starts` has each parameter's first program, and `amaxes` is `[parameters, 3]`.
    """
    index = 0
    for i in tl.static_range(1, len(starts)):
        index += (tl.program_id(0) >= starts[i]).to(tl.int32)
    first, size = (tl.program_id(0) - _own(starts, index)).to(tl.int64) * CHUNK, _own(sizes, index)
    masters, grads = _own(tensors.master, index), _own(tensors.grad, index)
    exp_avgs, exp_avg_sqs = _own(tensors.exp_avg, index), _own(tensors.exp_avg_sq, index)
    # In place of a pointer that is None and never used, any other keeps the arithmetic below valid.
    roundeds = masters if tensors.rounded is None else _own(tensors.rounded, index)
    scales = masters if tensors.scales is None else _own(tensors.scales, index)
    amax = masters if amaxes is None else amaxes + 3 * index
    lr, correction1, correction2 = _number(step.lr), _number(step.correction1), _number(step.correction2)
    HAS_REMAINDER: tl.constexpr = masters.dtype.element_ty == tl.int16

    for block in range(tl.cdiv(tl.minimum(size - first, CHUNK).to(tl.int32), BLOCK)):
        at = first + block * BLOCK + tl.arange(0, BLOCK)
        mask = at < size
        if HAS_REMAINDER:
            p = _joined(roundeds + at, masters + at, mask)
        else:
            p = _read(masters + at, scales, scalings[0], mask)
        m = _read(exp_avgs + at, scales + 1, scalings[1], mask)
        v = _read(exp_avg_sqs + at, scales + 2, scalings[2], mask)
        grad = tl.load(grads + at, mask, other=0.0).to(tl.float32)

        if not step.decoupled:
            grad += step.weight_decay * p
        m += step.rate1 * (grad - m)
        v += step.rate2 * (grad * grad - v)
        update = m / correction1 / (tl.sqrt_rn(v / correction2) + step.eps)
        if step.decoupled:
            update += step.weight_decay * p
        p -= lr * update

        _write(exp_avgs + at, amax + 1, scalings[1], m, mask, MEASURES)
        _write(exp_avg_sqs + at, amax + 2, scalings[2], v, mask, MEASURES)
        if not HAS_REMAINDER:
            _write(masters + at, amax, scalings[0], p, mask, MEASURES)
        if tensors.rounded is not None and not MEASURES:
            if HAS_REMAINDER:
                _split(roundeds + at, masters + at, p, mask)
            else:
                tl.store(roundeds + at, p.to(roundeds.dtype.element_ty), mask)
