"""Checks of arguments and inputs that the modules share."""

import math
from collections.abc import Collection, Sequence
from typing import SupportsFloat, SupportsIndex

import torch
from torch import Tensor, nn

from ottava._core.tensors import COMPUTE_DTYPES, autocast_dtype
from ottava._weights.fp8_weight import Fp8Weight
from ottava._weights.sharded import ToGatherInFp8

_MOST = 2**30  # The kernels count rows and columns in 32 bits. Their product may be larger.
_WITH_DATA = (nn.Parameter, Tensor, Fp8Weight, ToGatherInFp8)


def unsupported(**options: object) -> None:
    """Raises for the first of these options that is in use, which is any value but None, False or zero."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, int | float) and value == 0):
            raise NotImplementedError(f"Ottava does not support {name} yet")


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Raises ValueError unless the argument called `name` is one of the `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def rate(name: str, value: float) -> float:
    """Returns the argument called `name`, which must be a probability."""
    if not (isinstance(value, SupportsFloat) and 0 <= value <= 1):
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def not_negative(name: str, value: float) -> float:
    """Returns the argument called `name`, which must be finite and at least zero."""
    if not (isinstance(value, SupportsFloat) and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}")
    return value


def new_parameter(name: str, shape: Sequence[int], dtype: torch.dtype | None, initialize: object) -> None:
    """Raises unless a parameter can be made from these arguments."""
    if not all(isinstance(size, SupportsIndex) for size in shape):
        raise TypeError(f"Sizes must be integers, but {name} would have shape {list(shape)}")
    if min(shape, default=0) < 0:
        raise ValueError(f"{name} cannot have shape {list(shape)}")
    if dtype not in (None, *COMPUTE_DTYPES, torch.float64):  # The last serves a module that is cast before it runs.
        raise TypeError(f"params_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    if not callable(initialize):
        raise TypeError(f"init_method must be a function that fills a tensor, not {initialize!r}")


def block_input(owner: nn.Module, x: Tensor, width: int, *parameters: Tensor | None) -> Tensor:
    """Returns `x` in the dtype of computing, once it is known to fit the parameters."""
    mixed = autocast_dtype(x)
    fits(owner, x, width, *parameters, any_dtype=mixed is not None)
    return x if mixed is None or mixed == x.dtype else x.to(mixed)


def fits(owner: nn.Module, x: Tensor, width: int, *parameters: Tensor | None, any_dtype: bool = False) -> None:
    """Raises unless `x` has this width, and the device and the dtype of the parameters. A kernel cannot check that."""
    if x.ndim == 0 or x.shape[-1] != width:
        raise ValueError(f"The input's last dimension must be {width}, but its shape is {list(x.shape)}")
    if x.numel() > _MOST and max(width, x.numel() // width) > _MOST:
        raise ValueError(f"The input may have at most {_MOST:,} tokens and features, but its shape is {list(x.shape)}")
    dtype, device = x.dtype, x.device
    if dtype not in COMPUTE_DTYPES:
        raise TypeError(f"The input must be bfloat16, float16 or float32, not {dtype}")
    for parameter in parameters:
        if parameter is None:
            continue
        if parameter.device != device:
            raise RuntimeError(
                f"The input is on {device}, but {name_of(owner, parameter)} is on {parameter.device}. Move one"
            )
        if type(parameter) not in _WITH_DATA and parameter.data_ptr() == 0:
            raise TypeError(f"A parameter is a {type(parameter).__name__}, and Ottava needs a tensor with its own data")
        if parameter.dtype != dtype and not (any_dtype and parameter.dtype in COMPUTE_DTYPES):
            raise TypeError(
                f"The input is {dtype}, but {name_of(owner, parameter)} is {parameter.dtype}. "
                "Cast one, or use torch.autocast"
            )


def name_of(owner: nn.Module, parameter: Tensor) -> str:
    return next((f"the parameter {name}" for name, own in owner.named_parameters() if own is parameter), "a parameter")


def shaped(name: str, parameter: Tensor | None, *shape: int) -> None:
    """Raises ValueError unless the parameter has this shape, or is None."""
    if parameter is not None and parameter.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(parameter.shape)}")


def stacked(name: str, parts: Sequence[Tensor], *shape: int) -> None:
    """Raises ValueError unless the parts, one below another, have this shape."""
    if len(parts) == 1:
        return shaped(name, parts[0], *shape)
    shapes = [list(part.shape) for part in parts]
    if parts and (any(not s or s[1:] != list(shape[1:]) for s in shapes) or sum(s[0] for s in shapes) != shape[0]):
        raise ValueError(f"{name} must have shape {list(shape)}, but its parts are {shapes}")
