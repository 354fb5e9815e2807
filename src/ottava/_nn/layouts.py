"""Converts between the user's layouts and `[batch, heads, tokens, dim]`. Packed sequences are a batch of one."""

import torch
from torch import Tensor

from ottava._core.tensors import require_dense
from ottava._nn import checks
from ottava._ops.pattern import token_order

_FORMATS = ("sbhd", "bshd", "thd")


def checked_format(name: str, value: str) -> str:
    checks.one_of(name, value, _FORMATS)
    return value


def heads_first(x: Tensor, qkv_format: str) -> Tensor:
    if qkv_format == "thd":
        return x.transpose(0, 1)[None]
    return x.movedim((0, 1, 2, 3), token_order(qkv_format == "bshd"))


def tokens_first(x: Tensor, qkv_format: str) -> Tensor:
    if qkv_format == "thd":
        return x.squeeze(0).transpose(0, 1)
    return x.permute(token_order(qkv_format == "bshd"))


def batch_and_tokens(name: str, x: Tensor, qkv_format: str, trailing: int) -> tuple[int, int]:
    """Returns the batch size and the length of a tensor in which each token has `trailing` dimensions."""
    shape, ndim = x.shape, trailing + (1 if qkv_format == "thd" else 2)
    if len(shape) != ndim:
        raise ValueError(f"{name} must have {ndim} dimensions in format {qkv_format!r}, but its shape is {list(shape)}")
    if qkv_format == "thd":
        return 1, shape[0]
    return (shape[0], shape[1]) if qkv_format == "bshd" else (shape[1], shape[0])


def check_tensor(name: str, x: object, device: torch.device, *dtypes: torch.dtype) -> None:
    if not isinstance(x, Tensor) or x.dtype not in dtypes:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")
    require_dense(name, x)
    if x.device != device:
        raise RuntimeError(f"The input is on {device}, but {name} is on {x.device}")
