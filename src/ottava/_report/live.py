"""`report`: gather what a model's scaling state and its latest monitor know."""

import glob
import math
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from ottava._convert.modules import Converted
from ottava._core.formats import E4M3
from ottava._nn.fusion import latest_decision
from ottava._nn.scaled import Scaled
from ottava._report import advice, precision, speed
from ottava._report.delayed import Slot, gradient_format, merge_groups, slots_of
from ottava._report.layers import Gemm, gemms_of, running_modules, scaled_modules
from ottava._report.measure import amax_of, not_finite
from ottava._report.records import (
    FORMATS,
    HIGH,
    ROLES,
    UNKNOWN,
    Evidence,
    ExpertLoad,
    LayerPath,
    NonFinite,
    Row,
    Sighting,
    headroom,
    layer_name,
)
from ottava._report.result import Report
from ottava._report.stored import stored_row
from ottava._report.tally import Tally
from ottava._report.watching import seen_of
from ottava._runtime import hardware
from ottava._scaling.plan import Role
from ottava._scaling.quantizers import casts_of
from ottava._weights.fp8_weight import Fp8Weight

_NO_LAYERS = (
    "This model has no layer that can run in FP8. Build it from Ottava's modules, or call ottava.convert on it."
)


@torch.no_grad()
def report(model: nn.Module) -> Report:
    """Returns, for each layer and tensor, the precision that ran and why, its scale and amax history, and advice.

    It adds what the latest `monitor` counted. Print the result, or use its `to_dict` and `plot`. It waits for the GPU.
    """
    modules = running_modules(model)
    found = [pair for name, module in modules.items() for pair in _examine(name, module)]
    evidence = [item for item, _ in found]
    born = {id(item): tally.born for item, tally in found if tally is not None}
    in_order = sorted(advice.in_likely_order(evidence), key=lambda item: born.get(id(item), math.inf))
    sighting = _first_sighting(scaled_modules(model))
    works = [
        speed.Work(layer_name(name, gemm.name), gemm, latest, _exclusion(name, module))
        for name, module in modules.items()
        if (latest := module._scaling.latest) is not None
        for gemm in gemms_of(module)
    ]
    lines = [
        *advice.on_not_finite(sighting, not_finite(model.named_parameters())),
        *advice.on_ranges(in_order),
        *speed.advise(works),
        *([] if modules else [_NO_LAYERS]),
    ]
    rows, first = tuple(item.row for item in evidence), sighting.first if sighting else None
    return Report(rows, first, tuple(lines), tuple(_paths(model)), tuple(_loads(modules)))


def _paths(model: nn.Module) -> Iterator[LayerPath]:
    for name, module in model.named_modules():
        if (decision := latest_decision(module)) is not None:
            path = decision.path.name.lower().replace("_", " ")
            yield LayerPath(layer=layer_name(name, ""), path=path, why=decision.reason)


def _loads(modules: Mapping[str, Scaled]) -> Iterator[ExpertLoad]:
    for name, module in modules.items():
        if (rows := module._scaling.group_rows) is not None:
            yield ExpertLoad(layer=layer_name(name, ""), tokens=tuple(rows.tolist()))


def _examine(name: str, module: Scaled) -> Iterator[tuple[Evidence, Tally | None]]:
    state, gemms, seen = module._scaling, gemms_of(module), seen_of(module)
    latest = state.latest
    recipe = latest.recipe if latest else None
    # Validation in high precision leaves the delayed scales in force. Training in it, or another recipe, does not.
    in_force = recipe.delayed() if recipe else not any(scales.is_stale for scales in state.both_scales())
    saved = state.save() if in_force else None
    slots = slots_of(merge_groups(saved, state.groups) if saved and state.groups else saved, len(gemms))
    grad_format = gradient_format(slot for (_, role), slot in slots.items() if role == "grad")
    has_blocks = latest is None or precision.is_emulated(latest) or not hardware.support(latest.device).no_block_scaling
    is_frozen = not any(parameter.requires_grad for parameter in module.parameters())
    for index, gemm in enumerate(gemms):
        layer, why = layer_name(name, gemm.name), precision.why(latest, gemm)
        for role in ROLES:
            tally, slot = seen.tallies.get((index, role)), slots.get((index, role))
            if role == "weight" and (stored := [weight for weight in gemm.weights if isinstance(weight, Fp8Weight)]):
                for owner, weight in zip(gemm.owners or [gemm.name], stored, strict=False):  # Each has its own scale.
                    yield (
                        Evidence(stored_row(layer_name(name, owner), weight, precision.why_stored(latest, weight))),
                        tally,
                    )
                continue
            if role == "grad" and is_frozen and (seen.tallies or slots) and tally is slot is None:
                yield Evidence(Row(layer=layer, tensor=role, precision=UNKNOWN, why=precision.UNREACHED)), None
                continue
            cast = getattr(casts_of(recipe), role) if recipe else None
            dtype = cast.format.dtype if cast else grad_format if role == "grad" else E4M3
            rounding = tally.rounding() if tally else None
            history = _history(slot, tally, seen.latest is latest) or _weight_now(gemm, role)
            scale = slot.scale if slot else rounding.scale if rounding and cast and cast.format.per_tensor else None
            room = headroom(history[-1], scale, dtype) if history else None
            row = Row(
                layer=layer,
                tensor=role,
                precision=FORMATS[dtype] if cast else HIGH if latest else UNKNOWN,
                why=why,
                scale=scale,
                amax_history=history,
                headroom=rounding.least_headroom if rounding else room,
                saturated=rounding.saturated if rounding else None,
                flushed=rounding.flushed if rounding else None,
            )
            delayed = slot is not None and slot.scale is not None
            yield Evidence(row, dtype, delayed, recipe, rounding, _exclusion(name, module), has_blocks), tally


def _history(slot: Slot | None, tally: Tally | None, up_to_date: bool) -> tuple[float, ...]:
    kept, watched = slot.history if slot else (), tally.amax_history() if tally else ()
    return watched if not kept or (up_to_date and len(watched) >= len(kept)) else kept


def _weight_now(gemm: Gemm, role: Role) -> tuple[float, ...]:
    return amax_of(gemm.weights) if role == "weight" else ()


def _exclusion(name: str, module: Scaled) -> str | None:
    return glob.escape(name) if isinstance(module, Converted) and name else None


def _first_sighting(modules: Mapping[str, Scaled]) -> Sighting | None:
    names: dict[Tally, tuple[str, str]] = {}
    for name, module in modules.items():
        for (index, tensor), tally in seen_of(module).tallies.items():
            names[tally] = layer_name(name, "" if index is None else gemms_of(module)[index].name), tensor
    events = {tally: event for tally in names if (event := tally.first_not_finite()) is not None}
    if not events:
        return None
    first = min(events, key=events.__getitem__)
    (layer, tensor), (_, place, call) = names[first], events[first]
    before = next((names[tally] for tally in names if (tally.trail, tally.place) == (first.trail, place)), None)
    where = NonFinite(layer=layer, tensor=tensor, phase="backward" if tensor == "grad" else "forward")
    return Sighting(where, call, before, first.half)
