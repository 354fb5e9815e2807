"""The delayed-scaling update, for all modules in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._core.fallback import warn_once
from ottava._core.specs import ScaleUpdate
from ottava._kernels.scales import update_scales_kernel
from ottava._ops import reference
from ottava._ops.cuda import tables
from ottava._runtime.launch import Const, Options

_CHUNK = Const(1024)


def update_scales(states: Sequence[tuple[Tensor, Tensor]], update: ScaleUpdate) -> Tensor:
    key = tuple((scale.data_ptr(), history.data_ptr(), *history.shape) for scale, history in states)

    def rows() -> list[tuple[int, ...]]:
        return [(scale + 4 * i, history + 4 * i, n, length) for scale, history, length, n in key for i in range(n)]

    if (table := tables.on_device(key, rows, states[0][0].device)) is None:
        warn_once("This graph updates FP8 scales slowly. Run the same step once before capturing it.")
        return reference.update_scales(states, update)
    before = table.new_empty(len(table), dtype=torch.float32)
    update_scales_kernel(table.get_device(), len(table), Options(), table, before, update, _CHUNK)
    return before
