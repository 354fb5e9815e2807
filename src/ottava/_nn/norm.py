"""LayerNorm and RMSNorm."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ottava._blocks.norm import normalize
from ottava._compile.trace import one_operator
from ottava._core.specs import Norm
from ottava._core.tensors import autocast_dtype
from ottava._nn import checks
from ottava._nn.module import Device, Module, gain_initializer


class _Norm(Module):
    weight: Tensor
    bias: Tensor | None
    _centered: bool

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        super().__init__()
        if params_dtype is not None and dtype is not None:
            raise RuntimeError("Give dtype or params_dtype, not both")
        shape = hidden_size if normalized_shape is None else normalized_shape
        if shape is None or (normalized_shape is not None and hidden_size is not None):
            raise RuntimeError("Give either normalized_shape or hidden_size")
        shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        self.eps, self.zero_centered_gamma = checks.not_negative("eps", eps), zero_centered_gamma
        self._add_parameter("weight", shape, gain_initializer(zero_centered_gamma), dtype or params_dtype, device)
        if self._centered:
            self._add_parameter("bias", shape, nn.init.zeros_, dtype or params_dtype, device)
        if sequence_parallel is not None:
            self._mark(("weight", "bias"), sequence_parallel=sequence_parallel)

    @one_operator
    def forward(self, input: Tensor) -> Tensor:
        x, norm = self._checked(input)
        y = normalize(x, norm)
        return y if y.shape == input.shape else y.view(input.shape)

    def _checked(self, input: Tensor) -> tuple[Tensor, Norm]:
        """Returns the input and the norm as a block takes them, once they are known to fit each other."""
        weight, bias, shape = self.weight, self.bias if self._centered else None, input.shape
        checks.shaped("bias", bias, *weight.shape)
        if shape[input.ndim - weight.ndim :] != weight.shape:
            raise ValueError(f"The input's shape must end in {list(weight.shape)}, but it is {list(shape)}")
        if weight.ndim != 1:
            input = input.reshape(*shape[: input.ndim - weight.ndim], math.prod(weight.shape))
            weight, bias = weight.flatten(), None if bias is None else bias.flatten()
        x = checks.block_input(self, input.to(autocast_dtype(input) or weight.dtype), len(weight), weight, bias)
        return x, Norm(weight, bias, float(self.eps), self._centered, bool(self.zero_centered_gamma))

    def _result_dtype(self, x: Tensor, mixed: torch.dtype | None) -> torch.dtype:
        return mixed or self.weight.dtype

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.eps}"


class LayerNorm(_Norm):
    """A layer norm: `(x - mean) / sqrt(variance + eps) * weight + bias`.

    With `zero_centered_gamma` the gain is `1 + weight`.
    """

    _centered = True


class RMSNorm(_Norm):
    """An RMS norm: `x / sqrt(mean(x^2) + eps) * weight`. With `zero_centered_gamma` the gain is `1 + weight`."""

    _centered = False


class L2Normalization(Module):
    """An L2 norm over the last dimension, `x / sqrt(sum(x^2) + eps)`, which is an RMSNorm with a fixed gain."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    @one_operator
    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        gain = x.new_full((width,), width**-0.5, dtype=torch.float32)
        return normalize(x, Norm(gain, None, self.eps / width, False, False))
