"""A model under DDP or FSDP2, and its tensors to and from their shards.

Gradients are summed over the ranks, not averaged. A row's gradient is then as large as in one process, so saved FP8
scales suit any number of ranks. FSDP2 and DTensor are imported where they are used, because that takes a second.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ottava._core.tensors import is_dtensor
from ottava._tools.train.ranks import Ranks
from ottava._tools.train.settings import Parallel
from ottava.models import GPT


def spread(model: GPT, ranks: Ranks, device: torch.device) -> nn.Module:
    """What to call in a training step. FSDP2 replaces the parameters of `model` with shards."""
    if ranks.parallel is Parallel.DDP:
        replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        replica.register_comm_hook(None, _sum_bucket)
        return replica
    if ranks.parallel is Parallel.FSDP:
        _shard(model, ranks, device)
    return model


def _sum_bucket(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def _shard(model: GPT, ranks: Ranks, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    for module in (*model.layers, model):
        # The root would otherwise keep whole parameters in place of its shards after a validation.
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)  # gloo has no reduction with a factor.


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be a shard. For a shard, this is a collective."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def laid_out_as(tensor: Tensor, parameter: Any) -> Tensor:
    """A copy of the whole `tensor` on the device of `parameter`, or of this rank's shard if `parameter` is one."""
    copy = tensor.to(parameter.device, parameter.dtype, copy=True)
    if not is_dtensor(parameter):
        return copy
    from torch.distributed.tensor import distribute_tensor

    # The clone lets the rest of the copy go.
    return distribute_tensor(copy, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
