"""PyTorch's dense attention with no autograd, under the signatures of our own: cuDNN's on a GPU, and flash on a CPU."""

from torch import Tensor

from ottava import _torch_internals
from ottava._ops.pattern import Gradients, Pattern
from ottava._records import Dropout


def forward(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> tuple[Tensor, ...]:
    """The dropout's mask comes from PyTorch's generator."""
    return _torch_internals.dense_attention(query, key, value, *_options(pattern, dropout))


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    dropout: Dropout | None,
    made: tuple[Tensor, ...],
    for_bias: bool,
) -> Gradients:
    grads = _torch_internals.dense_attention_backward(grad, query, key, value, made, *_options(pattern, dropout))
    return Gradients(*grads, None, None)


def _options(pattern: Pattern, dropout: Dropout | None) -> tuple[float, bool, float]:
    return 0.0 if dropout is None else dropout.rate, pattern.after == 0, pattern.scale
