"""`monitor`: show each GEMM operand to a tally as it is made."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._core.operands import Outputs
from ottava._nn.scaled import Scaled
from ottava._report.layers import Gemm, gemms_of, scaled_modules
from ottava._report.measure import is_readable, measure, measure_parameter
from ottava._report.tally import Tally, Trail
from ottava._runtime import hardware
from ottava._scaling.plan import Plan, Role, Watch
from ottava._scaling.state import LatestCall, ModuleScaling
from ottava._weights.fp8_weight import Fp8Weight
from ottava.recipe import Recipe


class Seen:
    """What the latest monitor saw of a module: tallies by GEMM and role, or by None and the name of a parameter."""

    def __init__(self, trail: Trail) -> None:
        self.tallies: dict[tuple[int | None, str], Tally] = {}
        self.latest: LatestCall | None = None
        self._trail = trail

    def tally(self, gemm: int | None, tensor: str, device: torch.device) -> Tally:
        if (gemm, tensor) not in self.tallies:
            self.tallies[gemm, tensor] = Tally(self._trail, device)
        return self.tallies[gemm, tensor]


# Kept apart from the modules, so that a copy or a pickle of a model has none of it.
_seen: weakref.WeakKeyDictionary[ModuleScaling, Seen] = weakref.WeakKeyDictionary()


def seen_of(module: Scaled) -> Seen:
    return _seen.get(module._scaling) or Seen(Trail())


@contextmanager
def monitor(model: nn.Module) -> Iterator[None]:
    """Counts the values that saturate or are flushed to zero, and watches for infinity and NaN, for `report`.

    Wrap both passes. Results do not change, and the host does not wait for the GPU. Each entry counts afresh.
    """
    modules, trail = scaled_modules(model).values(), Trail()
    if any(module._scaling.observer is not None for module in modules):
        raise RuntimeError("This model, or a part of it, is being monitored already. Leave that monitor first.")
    states = [module._scaling for module in modules]
    for module, state in zip(modules, states, strict=True):
        _seen[state] = Seen(trail)
        state.observer = partial(_observe, module, _seen[state])
    try:
        yield
    finally:
        for state in states:
            state.observer = None


class _Call(NamedTuple):
    seen: Seen
    recipe: Recipe | None
    recompute: bool


def _observe(module: Scaled, seen: Seen, plan: Plan, recompute: bool) -> Plan:
    latest = seen.latest = module._scaling.latest
    if latest is None or latest.device.type == "meta":
        return plan
    if hardware.is_capturing(latest.device):  # The graph would write to the tallies after they had been freed.
        warn_once("monitor sees nothing of what a CUDA graph runs. Monitor a few steps without the graph.")
        return plan
    # A module that ran outside every region has no record to tell its recompute by.
    call = _Call(seen, latest.recipe, recompute or torch_internals.running_node_number() is not None)
    _check_parameters(module, call)
    gemms = [
        planned._replace(watch=partial(_watch, call, index, gemm._replace(weights=()), planned.watch))
        for index, (planned, gemm) in enumerate(zip(plan.gemms, gemms_of(module), strict=True))
    ]
    return plan._replace(gemms=tuple(gemms))


@torch.no_grad()
def _check_parameters(module: Scaled, call: _Call) -> None:
    """Watches the parameters that are no GEMM operands. NaN in a bias would otherwise be blamed on the next layer."""
    if call.recompute:
        return
    for name, parameter in module.named_parameters():
        if (parameter.ndim == 1 or isinstance(parameter, Fp8Weight)) and is_readable(parameter):
            call.seen.tally(None, name, parameter.device).check(measure_parameter(parameter).finite)


@torch.no_grad()
def _watch(
    call: _Call,
    index: int,
    gemm: Gemm,
    earlier: Watch | None,
    role: Role,
    outputs: Outputs,
    again: Callable[[], Outputs],
) -> None:
    if earlier is not None:
        earlier(role, outputs, again)
    matrix = outputs.rowwise or outputs.columnwise
    if matrix is None or matrix.data.numel() == 0 or (call.recompute and role != "grad"):
        return
    rounded = matrix.scales is not None
    exact = (again() if rounded else outputs).rowwise
    assert exact is not None
    found = measure(exact.data, outputs if rounded else None)
    # Zeros that pad a width do not count as values.
    height, width = exact.data.shape
    height = min(height, gemm.outputs) if role == "weight" else height
    width = min(width, gemm.outputs if role == "grad" else gemm.inputs)
    tally = call.seen.tally(index, role, exact.data.device)
    tally.half = exact.data.dtype == torch.float16
    tally.add(found, height * width, call.recipe)
