"""PyTorch's dense attention with no autograd, under the signatures of our own: cuDNN's on a GPU, and flash on a CPU."""

from torch import Tensor

from ottava import _torch_internals
from ottava._ops.admission import aligned, dense_strides, with_strides
from ottava._ops.pattern import Gradients, Pattern
from ottava._records import Dropout

# PyTorch keys cuDNN's plans by the bytes of their options. Negative zero means no dropout, and keeps our plans apart
# from those of the program's own calls, which may have been built for a gradient in another layout. See `backward`.
NO_DROPOUT = -0.0


def forward(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> tuple[Tensor, ...]:
    """The dropout's mask comes from PyTorch's generator."""
    return _torch_internals.dense_attention(aligned(query), aligned(key), aligned(value), *_options(pattern, dropout))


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
    """Returns the gradients of the queries, keys and values.

    PyTorch finds a cuDNN plan by the layouts of those three alone, and reads the result and its gradient with the
    strides of the first such call. So both are given a layout that follows from that of the queries.
    """
    query, key, value = map(aligned, (query, key, value))
    grad, output = (with_strides(x, dense_strides(query)) for x in (grad, made[0]))
    made = output, *made[1:]
    grads = _torch_internals.dense_attention_backward(grad, query, key, value, made, *_options(pattern, dropout))
    return Gradients(*grads, None, None)


def _options(pattern: Pattern, dropout: Dropout | None) -> tuple[float, bool, float]:
    return NO_DROPOUT if dropout is None else dropout.rate, pattern.after == 0, pattern.scale
