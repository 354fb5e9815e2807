"""The primitive operations, and the choice between their two implementations. `interface.py` describes them."""

import functools

from torch import Tensor

from ottava._ops import reference
from ottava._ops.interface import Ops
from ottava._runtime import hardware

__all__ = ["Ops", "reference", "select"]


@functools.cache
def _kernels(no_gluon: str) -> Ops:
    """Imports the kernels, and with them Triton. If Gluon does not work on one GPU, the process does without it."""
    from ottava._ops import cuda
    from ottava._runtime import launch

    if no_gluon:
        launch.GLUON = False
    return cuda


def select(x: Tensor, plain: bool = False) -> Ops:
    """Returns the operations for a block whose input is `x`: the reference if `plain` is set or no kernel can run."""
    if plain or (path := hardware.path(x.device)).no_kernels or x.numel() == 0:
        return reference
    return _kernels(path.no_gluon)
