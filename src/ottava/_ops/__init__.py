"""The primitive operations, and the choice between their two implementations. `interface.py` describes them."""

import functools

import torch
from torch import Tensor

from ottava._ops import reference
from ottava._ops.interface import GroupedOps, Ops, OptimizerOps
from ottava._ops.reference import grouped as reference_grouped
from ottava._ops.reference import optimizer as reference_optimizer
from ottava._runtime import hardware

__all__ = ["GroupedOps", "Ops", "reference", "reference_grouped", "select", "select_grouped", "select_optimizer"]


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


def select_grouped(device: torch.device, plain: bool = False) -> GroupedOps:
    """Returns the operations on grouped matrices: the reference if `plain` is set or their kernels cannot run."""
    if plain or hardware.problem_on_demand("grouped", device):
        return reference_grouped
    _kernels(hardware.path(device).no_gluon)
    from ottava._ops.cuda import grouped

    return grouped


def select_optimizer(device: torch.device) -> OptimizerOps:
    """Returns the optimizer's step: the reference if its kernel cannot run."""
    if hardware.problem_on_demand("optimizer", device):
        return reference_optimizer
    from ottava._ops.cuda import optimizer

    return optimizer
