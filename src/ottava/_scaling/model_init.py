"""The region in which new modules store their weights in FP8."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ottava._core.formats import BLOCK_2D, Cast
from ottava._scaling.quantizers import casts_of
from ottava._scaling.region import checked_recipe
from ottava._weights.stored import SAVED_IN_BLOCKS
from ottava.recipe import Recipe


class Storage(NamedTuple):
    """How new weights are stored: their cast, and whether their initial values are kept on the CPU."""

    cast: Cast
    keep_initial: bool


class _Thread(threading.local):
    storage: Storage | None = None


_thread = _Thread()


def current_storage() -> Storage | None:
    """Returns the settings of the innermost `quantized_model_init`, or None if weights are in high precision."""
    return _thread.storage


def stored_cast(recipe: Recipe) -> Cast:
    """Returns the cast of a weight that is stored for this recipe.

    It has no margin, which a fixed weight does not need, and no 1x128 blocks, which cannot be transposed. For a
    microscaled recipe it is FP8 in 128x128 blocks.
    """
    cast = casts_of(recipe).weight
    assert cast is not None
    if cast.format.is_microscaled:
        return Cast.to(SAVED_IN_BLOCKS)
    return Cast.to(cast.format._replace(block=cast.format.block and BLOCK_2D))


@contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Makes modules that are built inside hold their GEMM weights in FP8 alone, scaled as `recipe` scales weights."""
    cast, outer = stored_cast(checked_recipe(enabled, recipe)), _thread.storage
    _thread.storage = Storage(cast, preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        _thread.storage = outer


def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> AbstractContextManager[None]:
    """Does what `quantized_model_init` does. This older name is deprecated."""
    warnings.warn("fp8_model_init is deprecated; use quantized_model_init", DeprecationWarning, stacklevel=2)
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)
