"""The primitives, twice: `fused` on the GPU and `twins` in plain PyTorch. This is the one place that picks.

Tensors given to an operation are contiguous matrices `[tokens, width]`, unless it says otherwise.
"""

import functools
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ottava import _device
from ottava._ops import twins

Ops = Any  # Either of the two modules.

if TYPE_CHECKING:
    from types import ModuleType


@functools.cache
def _fused() -> "ModuleType":
    from ottava._ops import fused

    return fused


def select(x: Tensor, plain: bool = False) -> Ops:
    """The operations for a block whose input is `x`. With nothing to compute, there is nothing to launch."""
    if plain or not _device.path(x.device).kernels or x.numel() == 0:
        return twins
    return _fused()
