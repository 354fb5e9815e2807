"""The delayed-scaling update, for all modules in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.specs import ScaleUpdate
from ottava._kernels.scales import update_scales_kernel
from ottava._ops import reference
from ottava._runtime import hardware
from ottava._runtime.launch import Const, Options

_CHUNK = Const(1024)
_MOST_TABLES = 1024

# A table depends only on its key, so none can go stale. Those that a CUDA graph reads are kept for good.
_tables: dict[tuple[tuple[int, ...], ...], Tensor] = {}
_captured: dict[int, Tensor] = {}


def update_scales(states: Sequence[tuple[Tensor, Tensor]], update: ScaleUpdate) -> Tensor:
    device = states[0][0].device
    key = tuple((scale.data_ptr(), history.data_ptr(), *history.shape) for scale, history in states)
    table, capturing = _tables.get(key), hardware.is_capturing(device)
    if table is None:
        if capturing:  # The copy from the host cannot be captured.
            warn_once("This graph updates FP8 scales slowly. Run the same step once before capturing it.")
            return reference.update_scales(states, update)
        if len(_tables) == _MOST_TABLES:
            del _tables[next(iter(_tables))]
        rows = [(scale + 4 * i, history + 4 * i, n, length) for scale, history, length, n in key for i in range(n)]
        table = _tables[key] = torch.tensor(rows, dtype=torch.int64, device=device)
    if capturing:
        _captured[id(table)] = table
    before = table.new_empty(len(table), dtype=torch.float32)
    update_scales_kernel(table.get_device(), len(table), Options(), table, before, update, _CHUNK)
    return before
