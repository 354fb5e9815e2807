"""The report of a state dict, ours or Transformer Engine's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ottava._core.formats import E4M3
from ottava._report import advice
from ottava._report.delayed import Slot, gradient_format, merge_groups, slots_of
from ottava._report.measure import amax_of, not_finite
from ottava._report.records import FORMATS, ROLES, UNKNOWN, Evidence, Row, headroom, layer_name
from ottava._report.result import Report
from ottava._report.stored import stored_row
from ottava._scaling import extra_state
from ottava._scaling.delayed import slot_counts
from ottava._scaling.extra_state import SavedScales
from ottava._weights.fp8_weight import Fp8Weight
from ottava._weights.stored import SCALES, saved_weight

_EXTRA_STATE = "_extra_state"
_PARAMETER = re.compile(r"(weight|bias)\d*$")
_NO_SCALES = "no scales were saved: high precision, current scaling and block scaling have none"


def report_saved(state: Mapping[str, Any], ordered: bool = True, ran: str = "") -> Report:
    """Raises ValueError if `state` is damaged or has no layers.

    Unless it is `ordered` as the model was, its names are sorted. `ran` describes the run, if that is known.
    """
    state = _flattened(state)
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    scales, parameters = {}, {}
    for key in state if ordered else sorted(state, key=_model_order):
        module, _, name = key.rpartition(".")
        if name == _EXTRA_STATE:
            scales[module] = _decoded(state, key)
            modules.setdefault(module, {})
        elif _PARAMETER.search(name) and isinstance(state[key], Tensor) and state[key].is_floating_point():
            stored = saved_weight(state, key, torch.float32)
            parameters[key] = state[key] if stored is None else stored
            if "weight" in name and state[key].ndim in ((2, 3) if name.startswith("fc") else (2,)):
                modules[module][name] = parameters[key]

    scales = {module: _one_for_each_gemm(saved, modules[module]) for module, saved in scales.items()}
    gemms = {module: _gemms(weights, scales.get(module)) for module, weights in modules.items()}
    slots = {module: slots_of(scales.get(module), len(gemms[module])) for module in modules}
    grad_format = gradient_format(s for own in slots.values() for (_, role), s in own.items() if role == "grad")
    evidence: list[Evidence] = []
    for module, own in gemms.items():
        for index, (gemm, weights) in enumerate(own.items()):
            used: dict[str, Slot] = {
                role: slots[module][index, role] for role in ROLES if (index, role) in slots[module]
            }
            evidence += _examine(layer_name(module, gemm), weights, used, grad_format, ran)
    if not evidence:
        raise ValueError("It has no weight matrices and no FP8 scales.")
    lines = (
        *advice.on_not_finite(None, not_finite(parameters.items())),
        *advice.on_ranges(advice.in_likely_order(evidence)),
    )
    return Report(tuple(item.row for item in evidence), None, lines)


def _flattened(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of nested dicts, since training scripts save a state dict inside a dict of their own."""
    flat, visited, pending = {}, set(), [("", state)]
    while pending:
        prefix, nested = pending.pop(0)
        for key, value in nested.items():
            if not isinstance(key, str):
                continue
            if hasattr(value, "inverse_scales"):  # One of Transformer Engine's FP8 weights.
                flat[prefix + key], flat[prefix + key + SCALES] = value.codes, value.inverse_scales
            elif not isinstance(value, Mapping) or key.endswith(_EXTRA_STATE):
                flat[prefix + key] = value
            elif id(value) not in visited:  # A pickle can hold a dict that holds itself.
                visited.add(id(value))
                pending.append((f"{prefix}{key}.", value))
    return flat


def _model_order(key: str) -> list[tuple[bool, int, str]]:
    """Returns a sort key that puts layer 2 ahead of layer 10, and attention ahead of the MLP."""
    return [("att" not in part, len(part) if part.isdecimal() else 0, part) for part in key.split(".")]


def _decoded(state: Mapping[str, Any], key: str) -> SavedScales | None:
    try:
        return extra_state.decode(state[key])
    except ValueError as error:
        raise ValueError(f"{error} Its key is {key}.") from error


def _one_for_each_gemm(scales: SavedScales | None, weights: Mapping[str, Tensor]) -> SavedScales | None:
    """Returns a module's scales. Those of `Experts`, which has some for each expert, are merged."""
    first = weights.get("fc1_weight")
    if scales is None or first is None or first.ndim != 3:
        return scales
    fits = (len(scales.scale_fwd), len(scales.scale_bwd)) == slot_counts(2 * len(first))
    return merge_groups(scales, len(first)) if fits else scales


def _gemms(weights: Mapping[str, Tensor], scales: SavedScales | None) -> dict[str, list[Tensor]]:
    """Returns the weights of each GEMM, by its name within the module."""
    count = 0 if scales is None else max(1, len(scales.scale_fwd) // 3)
    if "fc1_weight" in weights or (count == 2 and not weights):
        return {gemm: [w for name, w in weights.items() if name.startswith(gemm)] for gemm in ("fc1", "fc2")}
    if count > 1:  # Transformer Engine's grouped layers, and its attention.
        return {f"gemm{i}": [weights[f"weight{i}"]] if f"weight{i}" in weights else [] for i in range(count)}
    return {"": list(weights.values())}


def _examine(
    layer: str, weights: list[Tensor], slots: Mapping[str, Slot], grad_format: torch.dtype, ran: str
) -> Iterator[Evidence]:
    for role in ROLES:
        slot, dtype = slots.get(role), grad_format if role == "grad" else E4M3
        if role == "weight" and weights and isinstance(weights[0], Fp8Weight):
            yield Evidence(stored_row(layer, weights[0], "stored in FP8"))
        elif slot is not None:
            scaled = slot.scale is not None
            row = Row(
                layer=layer,
                tensor=role,
                precision=FORMATS[dtype] if scaled else UNKNOWN,
                why="delayed scales were saved" if scaled else "amaxes were saved, but no scale that is in force",
                scale=slot.scale,
                amax_history=slot.history,
                headroom=headroom(slot.history[-1], slot.scale, dtype) if slot.history else None,
            )
            yield Evidence(row, dtype, scaled)
        elif role == "weight" and weights:
            why = f"no scales were saved, in a run in {ran}" if ran else _NO_SCALES
            yield Evidence(Row(layer=layer, tensor=role, precision=UNKNOWN, why=why, amax_history=amax_of(weights)))
