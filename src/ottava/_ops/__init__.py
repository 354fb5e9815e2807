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


def select(x: Tensor, use_reference: bool = False) -> Ops:
    """Returns the operations for a block's input `x`: the reference if that is asked for or no kernel can run."""
    if use_reference or (support := hardware.support(x.device)).no_kernels or x.numel() == 0:
        return reference
    return _kernels(support.no_gluon)


def select_grouped(device: torch.device, use_reference: bool = False) -> GroupedOps:
    """Returns the operations on grouped matrices: the reference if that is asked for or their kernels cannot run."""
    if use_reference or hardware.problem_on_demand("grouped", device):
        return reference_grouped
    _kernels(hardware.support(device).no_gluon)
    from ottava._ops.cuda import grouped

    return grouped


def select_optimizer(device: torch.device) -> OptimizerOps:
    """Returns the optimizer's step: the reference if its kernel cannot run."""
    if hardware.problem_on_demand("optimizer", device):
        return reference_optimizer
    from ottava._ops.cuda import optimizer

    return optimizer
