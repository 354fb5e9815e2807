"""The description of a step of Adam, and the forms in which its state is held.

A state in FP16 or E4M3 is multiplied by a scale, which each step renews from its amax. The scale is a power of two, so
a state that is saved in FP32 and loaded again has the same values.

A *remainder* is the low half of an FP32 master weight, as int16. The BF16 parameter is the high half, plus 1 if the
remainder is negative, and so it is the master rounded to nearest.
"""

from typing import Any, NamedTuple

import torch

from ottava._core.formats import E4M3

SCALED_LIMITS = {torch.float16: 32752.0, E4M3: 448.0}  # A state's amax is scaled to at most this value.
MASTER, EXP_AVG, EXP_AVG_SQ = range(3)  # Each state's place among `states`, `limits` and `scales`.


class AdamTensors(NamedTuple):
    """The tensors of one parameter, all of the same shape but `scales`."""

    master: Any  # What the step updates: the parameter itself, a copy in higher precision, or a remainder.
    exp_avg: Any
    exp_avg_sq: Any
    grad: Any
    scales: Any = None  # FP32 `[3]`, for the `states`, if any of those is scaled.
    rounded: Any = None  # The parameter, if the step is to round the master into it.
    master_is_copy: Any = False  # Whether `master` is a copy of the parameter. Only a copy can have a scale.

    @property
    def states(self) -> tuple[Any, Any, Any]:
        return self.master, self.exp_avg, self.exp_avg_sq

    @property
    def tensors(self) -> tuple[Any, ...]:
        """The fields that hold a tensor or None."""
        return *self.states, self.grad, self.scales, self.rounded

    def limits(self) -> tuple[float | None, ...]:
        """Returns the limit of each of the three states, or None for one that has no scale."""
        master, *moments = (SCALED_LIMITS.get(x.dtype) for x in self.states)
        return master if self.master_is_copy else None, *moments


class AdamStep(NamedTuple):
    """The numbers of one step. The first three are FP32 scalars on the device where a CUDA graph must see them."""

    lr: Any
    correction1: Any  # `1 - beta1 ** step`
    correction2: Any
    rate1: float  # `1 - beta1`
    rate2: float
    eps: float
    weight_decay: float
    decoupled: Any  # Whether the decay goes into the update, as in AdamW, and not into the gradient.
