"""The activations as operations. A gated one takes the halves `[a | b]` of the last dimension."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ottava._blocks.activation import activate
from ottava._compile.trace import one_operator
from ottava._core.fallback import warn_once
from ottava._core.specs import Activation
from ottava._nn import checks
from ottava._nn.fusible.basic import FusibleOperation
from ottava._nn.mlp import ACTIVATIONS


class ActivationOperation(FusibleOperation):
    """The base of the activations."""

    _activation: Activation

    def __init__(self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None) -> None:
        super().__init__()
        checks.unsupported(glu_interleave_size=glu_interleave_size)
        if cache_quantized_input:
            warn_once("cache_quantized_input has no effect. In a fused MLP, autocast(memory='lean') does that.")

    @one_operator
    def forward(self, input: Tensor) -> Tensor:
        if not input.ndim or input.shape[-1] % (1 + self._activation.gated):
            raise ValueError(f"{type(self).__name__} cannot take an input of shape {list(input.shape)}")
        return activate(checks.block_input(self, input, input.shape[-1]), self._activation)

    def _result_shapes(self, x: Tensor, arguments: dict[str, Any]) -> list[Sequence[int]]:
        return [(*x.shape[:-1], x.shape[-1] // (1 + self._activation.gated))]


class GELU(ActivationOperation):
    """GELU, in its tanh form."""

    _activation = ACTIVATIONS["gelu"]


class GEGLU(ActivationOperation):
    """`gelu(a) * b`."""

    _activation = ACTIVATIONS["geglu"]


class GLU(ActivationOperation):
    """`sigmoid(a) * b`."""

    _activation = ACTIVATIONS["glu"]


class QGELU(ActivationOperation):
    """`x * sigmoid(1.702 * x)`."""

    _activation = ACTIVATIONS["qgelu"]


class QGEGLU(ActivationOperation):
    """`a * sigmoid(1.702 * a) * b`."""

    _activation = ACTIVATIONS["qgeglu"]


class ReLU(ActivationOperation):
    """`max(x, 0)`."""

    _activation = ACTIVATIONS["relu"]


class ReGLU(ActivationOperation):
    """`relu(a) * b`."""

    _activation = ACTIVATIONS["reglu"]


class SReLU(ActivationOperation):
    """The square of ReLU."""

    _activation = ACTIVATIONS["srelu"]


class SReGLU(ActivationOperation):
    """`relu(a)**2 * b`."""

    _activation = ACTIVATIONS["sreglu"]


class SiLU(ActivationOperation):
    """`x * sigmoid(x)`."""

    _activation = ACTIVATIONS["silu"]


class SwiGLU(ActivationOperation):
    """`silu(a) * b`."""

    _activation = ACTIVATIONS["swiglu"]


class ClampedSwiGLU(ActivationOperation):
    """The SwiGLU of gpt-oss, which clamps both inputs and adds an offset to `b`."""

    def __init__(
        self, *, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0, **options: Any
    ) -> None:
        super().__init__(**options)
        self._activation = Activation("swish", True, float(alpha), float(limit), float(glu_linear_offset))
