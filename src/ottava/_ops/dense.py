"""PyTorch's dense attention as an `AttentionOps`, with no autograd: cuDNN's on a GPU, and flash attention on a CPU."""

from torch import Tensor

from ottava._core import torch_internals
from ottava._core.specs import Dropout
from ottava._ops.admission import aligned, dense_strides, with_strides
from ottava._ops.pattern import AttentionResult, Gradients, Pattern

# PyTorch keys cuDNN's plans by the bytes of their options. Negative zero means no dropout, and keeps our plans apart
# from those of the program's own calls, which may have been built for a gradient in another layout. See `backward`.
NO_DROPOUT = -0.0


def forward(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: Dropout | None) -> AttentionResult:
    """Returns the result of attention. The dropout's mask comes from PyTorch's generator."""
    inputs = aligned(query), aligned(key), aligned(value)
    output, lse, *rng_state = torch_internals.dense_attention(*inputs, *_options(pattern, dropout))
    return AttentionResult(output, lse, rng_state=tuple(rng_state))


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    dropout: Dropout | None,
    result: AttentionResult,
    for_bias: bool,
) -> Gradients:
    """Returns the gradients of the queries, keys and values.

    PyTorch finds a cuDNN plan by the layouts of those three alone, and reads the result and its gradient with the
    strides of the first such call. So both are given a layout that follows from that of the queries.
    """
    query, key, value = map(aligned, (query, key, value))
    grad, output = (with_strides(x, dense_strides(query)) for x in (grad, result.output))
    made = output, result.lse, *result.rng_state
    grads = torch_internals.dense_attention_backward(grad, query, key, value, made, *_options(pattern, dropout))
    return Gradients(*grads, None, None)


def _options(pattern: Pattern, dropout: Dropout | None) -> tuple[float, bool, float]:
    return NO_DROPOUT if dropout is None else dropout.rate, pattern.window_right == 0, pattern.scale
