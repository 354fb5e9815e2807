"""Plain data that describes one call of attention over tensors `[batch, heads, tokens, dim]`."""

import math
from typing import NamedTuple

from torch import Tensor


class Side(NamedTuple):
    """Where the sequences lie among the queries, or among the keys. By default each fills one row of the batch.

    With `padding`, a sequence runs from its row's first real token to its last, and may have holes.
    """

    cu_seqlens: Tensor | None = None  # int32 `[sequences + 1]`: the running sum of the lengths.
    cu_seqlens_padded: Tensor | None = None  # If they are packed into one row: where each starts in it.
    padding: Tensor | None = None  # bool `[batch, tokens]`, in place of the other two.


class Pattern(NamedTuple):
    """Which keys each query sees, and how their products become scores.

    A query's diagonal is the key that is as far from the start of the sequence as it is, or with `bottom_right`, from
    the end. A query that is padding, or that sees no key, gives zeros.
    """

    queries: Side = Side()
    keys: Side = Side()
    mask: Tensor | None = None  # bool, True where hidden. It broadcasts to `[batch, heads, queries, keys]`.
    bias: Tensor | None = None  # Floats that broadcast in the same way.
    slopes: Tensor | None = None  # ALiBi's, in FP32: `[sequences or 1, heads]`.
    offsets: Tensor | None = None  # FP32 `[heads]`: the score of an extra key whose value is zero.
    window_left: int | None = None  # How many keys before its diagonal a query sees. None is all of them.
    window_right: int | None = None
    bottom_right: bool = False
    pre_scale: bool = False  # Whether the bias is added to the product, and not to the scaled and capped score.
    softcap: float = 0.0
    scale: float = 1.0
    batch_first: bool = True  # How results lie in memory: `[batch, tokens, heads, dim]`, or tokens first.
    by_index: bool = False  # Whether the diagonal is the key at the query's own index, wherever padding lies.


CacheScales = tuple[Tensor, Tensor] | None


class Cache(NamedTuple):
    """One layer's keys and values `[sequences, groups, room, dim]`.

    In E4M3, each key and each value has an inverse scale: FP32 `[sequences, groups, room]`, with contiguous tokens.
    """

    keys: Tensor
    values: Tensor
    scales: CacheScales = None


class AttentionResult(NamedTuple):
    """The result of attention, and what its backward needs besides the inputs."""

    output: Tensor
    lse: Tensor  # FP32 `[batch, heads, tokens]`: the log-sum-exp of each query's scores. cuDNN adds a last dimension.
    lse_base: float = math.e  # The base of that logarithm.
    rng_state: tuple[Tensor, ...] = ()  # The seed and the offset from which cuDNN makes its dropout mask again.


class Gradients(NamedTuple):
    """The gradients of attention's inputs, and of its pattern's `bias` and `offsets`."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    offsets: Tensor | None


def token_major(like: Tensor, dim: int, batch_first: bool) -> Tensor:
    """Returns a new tensor like `like` with `dim` channels, whose heads can be merged without a copy."""
    batch, heads, tokens, _ = like.shape
    width = heads * dim
    strides = (tokens * width, dim, width, 1) if batch_first else (width, dim, batch * width, 1)
    return like.new_empty_strided((batch, heads, tokens, dim), strides)


def token_order(batch_first: bool) -> tuple[int, int, int, int]:
    """Returns the permutation of `[batch, heads, tokens, dim]` that puts each token's heads side by side."""
    return (0, 2, 1, 3) if batch_first else (2, 0, 1, 3)
