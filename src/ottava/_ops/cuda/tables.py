"""Tables of addresses, which are copied to the device once. A kernel reads one in place of many arguments."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._core.sizes import ALIGNMENT
from ottava._runtime import hardware

_MOST_TABLES = 1024

# A table depends only on its key, so none can go stale. Those that a CUDA graph reads are kept for good.
_tables: dict[Hashable, Tensor] = {}
_captured: dict[int, Tensor] = {}


def on_device(key: Hashable, rows: Callable[[], Sequence[Any]], device: torch.device) -> Tensor | None:
    """Returns `rows()` in int64 on the device, or None if it is new and a capture keeps it from being copied."""
    table, capturing = _tables.get((key, device)), hardware.is_capturing(device)
    if table is None:
        if capturing:
            return None
        if len(_tables) == _MOST_TABLES:
            del _tables[next(iter(_tables))]
        table = _tables[key, device] = torch.tensor(rows(), dtype=torch.int64, device=device)
    if capturing:
        _captured[id(table)] = table
    return table


def offsets(parts: Sequence[Tensor]) -> Tensor | None:
    """Returns how many elements each part lies from the first, or None if a kernel cannot reach them in place."""
    first = parts[0]
    start, size = first.data_ptr(), first.itemsize
    distances = tuple([part.data_ptr() - start for part in parts])
    if any(distance % (ALIGNMENT * size) for distance in distances) or any(x.dtype != first.dtype for x in parts):
        return None
    return on_device((distances, size), lambda: [distance // size for distance in distances], first.device)
