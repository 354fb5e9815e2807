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
def _fused(no_gluon: str) -> "ModuleType":
    """Import the kernels. If Gluon does not work on one GPU, the process does without it on all."""
    from ottava._kernels import launch
    from ottava._ops import fused

    if no_gluon:
        launch.GLUON = False
    return fused


def select(x: Tensor, plain: bool = False) -> Ops:
    """The operations for a block whose input is `x`. With nothing to compute, there is nothing to launch."""
    if plain or (path := _device.path(x.device)).no_kernels or x.numel() == 0:
        return twins
    return _fused(path.no_gluon)
