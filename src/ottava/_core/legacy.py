"""The internal names in pickles that earlier releases wrote. A whole model from `torch.save` refers to these."""

import importlib
import sys
import types
from functools import partial
from typing import Any

from ottava._core.formats import BLOCK_1D, BLOCK_2D, Cast, QuantFormat

# For each module that no longer exists: where each of its pickled names is now.
_MOVED = {
    "ottava._fp8_weight": {"_rebuild": "ottava._weights.fp8_weight._rebuild"},
    "ottava._nn.base": {"normal": "ottava._nn.gemm_module.normal", "_lost": "ottava._nn.module._lost"},
    "ottava._parallel": {"TensorParallel": "ottava._blocks.comm.TensorParallel"},
    "ottava._records": {
        "Activation": "ottava._core.specs.Activation",
        "Heads": "ottava._core.specs.Heads",
        "Cast": "ottava._core.legacy._FirstCast",
    },
}


class _FirstCast:
    """Builds a `Cast` from the fields that it had in the first release, in which the block was 0, 1 or 2."""

    def __new__(cls, dtype: Any, limit: float, epsilon: float, power_of_two: bool, block: int, *state: Any) -> Any:
        return Cast(QuantFormat(dtype, (None, BLOCK_1D, BLOCK_2D)[block], power_of_two), limit, epsilon, *state)


def upgraded_module_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the pickled attributes of one of Ottava's modules under the names that they have now."""
    if "_ranks" in state:
        return state
    state = {name: value for name, value in state.items() if name != "_edition"}
    group, size, sequence = state.pop("_parallel", (None, 1, False))
    return state | {"_ranks": (group, size, sequence), "_is_sharded": size > 1}


def install() -> None:
    """Registers a stand-in for each old module, in which the unpickler finds the new objects."""
    for name in _MOVED:
        sys.modules[name] = module = types.ModuleType(name)
        vars(module)["__getattr__"] = partial(_find, name)


def _find(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, new_name = _MOVED[module][name].rpartition(".")
    return getattr(importlib.import_module(home), new_name)
