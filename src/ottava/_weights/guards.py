"""Catches code that would lose something in silence by taking an FP8 weight for one in high precision.

Such code runs the same operators as code that does no harm. Merging an adapter is a `copy_`, and so is writing back a
master copy. Sharding is a `chunk`. So these checks also look at which library is calling.
"""

import inspect
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

ADAPTER_ADVICE = "Keep an adapter apart, or merge it into the original model in high precision."
_SHARDERS = ("torch.distributed.fsdp.", "torch.distributed.tensor.", "deepspeed.runtime.zero.")
_BETWEEN = ("ottava._weights.", "torch._", "torch.utils._")  # The frames between an operator's caller and these checks.
_MOST_LOST = 0.1
_SAVED_WITH_ADAPTERS = re.compile(r"\.(lm_head|modules_to_save)\.")


@dataclass
class History:
    """What has lately been done with a weight. All its aliases, such as `weight.data`, share this."""

    was_read: bool = False  # Since the last write, and by other code than Ottava's GEMMs.
    is_trained: bool = False
    has_lost: bool = False  # Whether rounding has lost an earlier write.


def check_change(history: History, before: Tensor, wanted: Tensor, rounded: Tensor) -> None:
    """Judges a write of `wanted` over values that were read, and so may be their source.

    Values in FP8 lie on its grid, so rounding takes a small change to them away, and not merely blurs it.
    """
    before = before.float()
    change = wanted.float() - before
    kept = (((rounded.float() - before) * change).sum() / change.square().sum()).item()
    is_lost, loss = not abs(kept - 1) <= _MOST_LOST, f"Rounding to FP8 keeps {kept:.0%} of the change to this weight"
    if _inside_peft():
        if is_lost:
            raise RuntimeError(f"{loss}, which is stored in FP8, so PEFT may not write it. {ADAPTER_ADVICE}")
        warnings.warn(
            f"PEFT changed weights that are stored in FP8. They were rounded again, for good. {ADAPTER_ADVICE}",
            stacklevel=1,
        )
    elif is_lost and (history.has_lost or not history.is_trained):  # A master copy may begin with one read.
        warnings.warn(
            "A weight that is stored in FP8 was read, and then given values so near its own that rounding takes much "
            "of the change away. If they were computed from the weight, keep a master copy in high precision instead.",
            stacklevel=1,
        )
    history.has_lost |= is_lost


def check_saved_by_peft(key: str) -> None:
    """Warns if PEFT may put this FP8 weight into an adapter's file, where another model would misread it."""
    if _SAVED_WITH_ADAPTERS.search(key) and _inside_peft():
        warnings.warn(
            f"PEFT may save {key!r} with the adapter, and it is stored in FP8. A model that was not converted with "
            "fp8_weights=True would load it wrongly. To avoid that, exclude this layer from convert.",
            stacklevel=1,
        )


def called_by_fsdp2() -> bool:
    return _caller().startswith("torch.distributed.fsdp._fully_shard.")


def refuse_sharding() -> None:
    """Raises if the code that reads a weight means to keep a shard of it, which would be in high precision."""
    if _caller().startswith(_SHARDERS):
        raise NotImplementedError(
            "A weight that is stored in FP8 cannot be sharded, other than by fully_shard once it is frozen. Call "
            "requires_grad_(False) on it, or build the model again without FP8 weights and call gather_in_fp8."
        )


def _inside_peft() -> bool:
    return any(name.startswith("peft.") for name in _callers())


def _caller() -> str:
    """Returns the name of the module that has called the operator which is running."""
    return next((name for name in _callers() if not name.startswith(_BETWEEN)), "")


def _callers() -> Iterator[str]:
    """Yields the module name of each frame on the stack, from the innermost outward."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__") or ""
        frame = frame.f_back
