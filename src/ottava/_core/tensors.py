"""Small checks of tensors and process groups, and operations on tensors, that several layers share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._core.torch_internals import no_autocast

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # Those in which a block can run.


def require_dense(name: str, x: object) -> None:
    """Raises TypeError unless the argument called `name` is a dense tensor."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not a nested or a sparse one. Pad it, or pack it as 'thd'")


def is_dtensor(x: object) -> bool:
    return hasattr(type(x), "device_mesh")  # Importing DTensor itself would slow the import of Ottava.


def is_partitioned(parameter: Any) -> bool:
    """Returns whether DeepSpeed's ZeRO-3 holds this parameter, which is then empty outside its own module's call."""
    return hasattr(parameter, "ds_shape")


def is_under_megatron_fsdp(parameter: Tensor) -> bool:
    """Returns whether Megatron's own FSDP manages this parameter."""
    return hasattr(parameter, "__fsdp_param__")


def local_part(x: Any) -> Tensor:
    """Returns this rank's shard of a DTensor, or any other tensor as it is."""
    return x.to_local() if is_dtensor(x) else x


def with_local_part(x: Any, part: Tensor) -> Tensor:
    """Returns a DTensor that is placed as `x` is and has this shard, or `part` itself if `x` is no DTensor."""
    if not is_dtensor(x):
        return part
    return type(x).from_local(part, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Returns the dtype of the `torch.autocast` that is in force for the device of `x`, if one is."""
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def as_matrix(x: Tensor) -> Tensor:
    """Returns `x` as a contiguous matrix `[tokens, width]`."""
    return x.contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Returns the parts one below another, or along another `dim`. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    with no_autocast():  # On a CPU it refuses to join tensors of the other 16-bit type.
        return torch.cat(list(parts), dim)


def new_seed(device: torch.device) -> Tensor:
    """Returns an int64 scalar from PyTorch's generator.

    It is drawn on the device, so that a recompute draws the same seed, and each replay of a CUDA graph a new one.
    """
    return torch.randint(2**63 - 1, (), device=device)


def require_group(name: str, group: object) -> None:
    """Raises TypeError unless `group` is None, a process group, or the integer that a rank outside a group holds."""
    if not (group is None or isinstance(group, int) or callable(getattr(group, "rank", None))):
        raise TypeError(f"{name} must be a process group of torch.distributed, not {group!r}. A mesh has get_group()")


def add_product(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """Sets `total` to `beta * total + a @ b`. It is in FP32 or in the operands' dtype.

    Only on a GPU can PyTorch multiply 16-bit operands into FP32.
    """
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)
