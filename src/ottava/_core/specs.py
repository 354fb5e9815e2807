"""Descriptions of the operations around a GEMM. Kernels take most of these as arguments, just as they are."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """A LayerNorm or an RMSNorm over the last dimension."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not.
    zero_centered_gamma: bool  # The gain is `1 + weight`.


class Dropout(NamedTuple):
    """Dropout whose mask is a hash of `seed`, an int64 scalar on the device, and of each element's row and column."""

    seed: Tensor
    rate: float


class Activation(NamedTuple):
    """An activation: `function(x)`, or if it is gated, `function(a) * b` over the halves `[a | b]` of a row."""

    function: str  # gelu, swish, relu, srelu or sigmoid
    gated: bool = False
    alpha: float = 1.0  # swish is x * sigmoid(alpha * x)
    limit: float | None = None  # Clamps a from above and b on both sides, then adds `offset` to b.
    offset: float = 0.0


class WeightedActivation(NamedTuple):
    """The activation of a grouped matrix, whose result is multiplied by the router's weight for each row."""

    activation: Activation
    interleaved: bool  # Whether a gated input alternates `a` and `b`, and does not have them as its halves.
    weights: Tensor  # FP32 `[tokens, choices]`.

    @property
    def halves(self) -> int:
        """The parts of its input that are compressed apart. See `SavedPreact`."""
        return 2 if self.activation.gated and not self.interleaved else 1


class Rotary(NamedTuple):
    """A rotary embedding, as FP32 angles `[positions, rotated channels]` for the queries and for the keys."""

    query: Tensor
    key: Tensor
    interleaved: bool  # Whether neighbouring channels rotate together, and not those half a head apart.


class RotaryTables(NamedTuple):
    """A rotary embedding as its cosines and sines `[batch or 1, sequence, rotated channels]`, which may be scaled.

    Each channel rotates with the one that is half of the rotated channels away.
    """

    cos: Tensor
    sin: Tensor


class QKNorm(NamedTuple):
    """An RMSNorm over each head of the queries, and another over each head of the keys."""

    query: Tensor  # The weights `[dim]`.
    key: Tensor
    eps: float
    zero_centered_gamma: bool


class QKSteps(NamedTuple):
    """What is done to queries and keys between their projection and attention: a norm, and then a rotation."""

    norm: QKNorm | None
    rotary: RotaryTables | None


class CrossEntropy(NamedTuple):
    """The cross-entropy of `softcap * tanh(scale * logits / softcap)`, plus `z_loss` times its squared log-sum-exp."""

    ignore_index: int = -100
    scale: float = 1.0
    softcap: float | None = None
    label_smoothing: float | None = None
    z_loss: float | None = None


class Heads(NamedTuple):
    """How a packed projection `[batch, sequence, width]`, or sequence first, holds its queries, keys and values."""

    heads: int
    groups: int  # The number of key and value heads.
    dim: int
    interleaved: bool  # Each group's queries, key and value together, or all queries, all keys, all values.
    batch_first: bool

    @property
    def width(self) -> int:
        return (self.heads + 2 * self.groups) * self.dim


class ScaleUpdate(NamedTuple):
    """How an amax history becomes a delayed scale: `limit` over the largest or the most recent amax."""

    limit: float
    most_recent: bool
