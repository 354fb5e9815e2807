"""A converted linear layer under PyTorch's tensor parallelism, in which its weight and its input are DTensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def parallel_linear(local: Callable[[Tensor, Tensor, Tensor | None], Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """Returns `F.linear` of DTensors, given the function that computes it on one rank's shards.

    Along each dimension of the mesh, the weight's placement decides: rows give a share of the outputs, columns give a
    partial sum, and a whole weight takes whatever tokens the rank has.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    last = x.ndim - 1
    dims: list[tuple[Any, ...]] = []
    for held, given in zip(weight.placements, x.placements, strict=True):
        # The placements of the input, of its gradient, of the weight's gradient, and of the result.
        if held.is_shard(0):
            dims.append((Replicate(), Partial(), held, Shard(last)))
        elif held.is_shard(1):
            dims.append((Shard(last), Shard(last), held, Partial()))
        elif not held.is_replicate():
            raise NotImplementedError(f"A converted layer cannot take a weight that is placed as {held}")
        elif given.is_shard() and given.dim != last:
            dims.append((given, given, Partial(), given))
        else:
            dims.append((Replicate(),) * 4)
    placed, x_grad, weight_grad, result = zip(*dims, strict=True)
    mesh, shape = weight.device_mesh, (*x.shape[:-1], weight.shape[0])
    is_in_gemm = bias is not None and bias.placements == weight.placements and not any(p.is_partial() for p in result)
    y = local(
        x.redistribute(mesh, placed).to_local(grad_placements=x_grad),
        weight.to_local(grad_placements=weight_grad),
        bias.to_local(grad_placements=weight_grad) if is_in_gemm else None,
    )
    y = DTensor.from_local(y, mesh, result, shape=torch.Size(shape), stride=torch.empty(shape, device="meta").stride())
    return y if bias is None or is_in_gemm else y + bias.to(y.dtype)
