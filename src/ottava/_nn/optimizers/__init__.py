"""Transformer Engine's `optimizers`."""

from ottava._nn.optimizers.adam import FusedAdam
from ottava._nn.optimizers.multi_tensor import (
    MultiTensorApply,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
)
from ottava._nn.optimizers.sgd import FusedSGD

__all__ = [
    "FusedAdam",
    "FusedSGD",
    "MultiTensorApply",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
]
