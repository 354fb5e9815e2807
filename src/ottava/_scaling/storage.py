"""The region in which new modules store their weights in FP8."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch

from ottava._records import Cast
from ottava._scaling.quantizers import gemm_plan
from ottava._scaling.region import checked_recipe
from ottava.recipe import Recipe


class Storage(NamedTuple):
    cast: Cast
    keep_initial: bool


class _Thread(threading.local):
    storage: Storage | None = None


_thread = _Thread()


def current_storage() -> Storage | None:
    return _thread.storage


def stored_cast(recipe: Recipe) -> Cast:
    """The recipe's own, but with no margin, which a fixed weight does not need, or strips, which do not transpose."""
    cast = gemm_plan(recipe).weight
    assert cast is not None
    return cast._replace(limit=torch.finfo(cast.dtype).max, block=2 if cast.block else 0)


@contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Modules that are built inside hold their GEMM weights in FP8 alone, scaled as `recipe` scales weights."""
    cast, outer = stored_cast(checked_recipe(enabled, recipe)), _thread.storage
    _thread.storage = Storage(cast, preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        _thread.storage = outer


def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> AbstractContextManager[None]:
    """The older name of `quantized_model_init`."""
    warnings.warn("fp8_model_init is deprecated; use quantized_model_init", DeprecationWarning, stacklevel=2)
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)
