"""Each activation and its derivative, shared by every kernel. The compiler drops whichever is not used."""

import triton
import triton.language as tl

from ottava._core.specs import Activation

# tanh-form GELU is x * sigmoid(x * (_GELU_1 + _GELU_3 * x^2)).
_GELU_1 = tl.constexpr(1.5957691216057308)
_GELU_3 = tl.constexpr(0.07135481627260025)


@triton.jit
def _sigmoid_of_twice(half: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """Returns `sigmoid(2 * half)`. A `COARSE` result is good enough for BF16."""
    if COARSE:  # One special-function instruction in place of two, good to about 11 bits.
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
        return 0.5 * tanh + 0.5
    else:
        return tl.sigmoid(2.0 * half)


@triton.jit
def _value_and_slope(f: Activation, x: tl.tensor, COARSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the activation function and its derivative at `x`."""
    if f.function == "gelu":
        square = x * x
        gate = _sigmoid_of_twice(x * (0.5 * _GELU_1 + 0.5 * _GELU_3 * square), COARSE)
        value = x * gate
        return value, gate + (value - value * gate) * (_GELU_1 + 3 * _GELU_3 * square)
    elif f.function == "swish":
        gate = _sigmoid_of_twice(x * (0.5 * f.alpha), COARSE)
        value = x * gate
        return value, gate + (value - value * gate) * f.alpha
    elif f.function == "sigmoid":
        gate = _sigmoid_of_twice(0.5 * x, COARSE)
        return gate, gate - gate * gate
    elif f.function == "relu":
        return tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    else:
        tl.static_assert(f.function == "srelu")
        positive = tl.where(x < 0, 0.0, x)
        return positive * positive, 2.0 * positive


@triton.jit
def _clamped(f: Activation, a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if f.limit is not None:
        a = tl.where(a > f.limit, f.limit, a)
        b = tl.where(b > f.limit, f.limit, tl.where(b < -f.limit, -f.limit, b)) + f.offset
    return a, b


@triton.jit
def activate(f: Activation, x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    return _value_and_slope(f, x, COARSE)[0]


@triton.jit
def activate_backward(f: Activation, x: tl.tensor, grad: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    return grad * _value_and_slope(f, x, COARSE)[1]


@triton.jit
def gate(f: Activation, a: tl.tensor, b: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """Returns `f(a) * b`."""
    a, b = _clamped(f, a, b)
    return activate(f, a, COARSE) * b


@triton.jit
def gate_backward(
    f: Activation, a: tl.tensor, b: tl.tensor, grad: tl.tensor, COARSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the gradients of `a` and `b` in `gate`."""
    inner_a, inner_b = _clamped(f, a, b)
    value, slope = _value_and_slope(f, inner_a, COARSE)
    grad_a, grad_b = grad * inner_b * slope, grad * value
    if f.limit is not None:
        grad_a = tl.where(a > f.limit, 0.0, grad_a)
        grad_b = tl.where(tl.abs(b) > f.limit, 0.0, grad_b)
    return grad_a, grad_b
