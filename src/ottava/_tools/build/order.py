"""From the command's options to the instances that go into a pack."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ottava._core.host.memory import is_out_of_memory
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip
from ottava._runtime.packs import record
from ottava._runtime.packs.instances import Instance, PackError
from ottava._tools.build import architectures, survey
from ottava._tools.train.settings import Precision, Settings, TrainError


class Weights(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"


_DTYPES = {Weights.FP32: torch.float32, Weights.BF16: torch.bfloat16}
Note = Callable[[str], None]


class Order(NamedTuple):
    model: str  # In words.
    instances: list[Instance]


def for_model(given: Mapping[str, Any], weights: Sequence[Weights], arch: str | None, note: Note) -> Order:
    """`given` holds options of `ottava train`. No `weights` means FP32, as that command has."""
    _require_triton()
    try:
        settings = Settings.new(given, gpu=True)
    except TrainError as error:
        raise PackError(str(error)) from error
    possible = [Weights.FP32] if settings.precision is Precision.FP32 else list(Weights)
    if not set(weights) <= set(possible):
        raise PackError("--precision fp32 needs --weights fp32")
    weights = [kind for kind in possible if kind in (weights or [Weights.FP32])]

    def instances(capability: int) -> list[Instance]:
        try:
            found = survey.survey(settings, [_DTYPES[kind] for kind in weights], capability, survey.sizes(settings))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise PackError("a model of these sizes has a tensor larger than this machine's memory") from error
            raise
        for line in found.notes:
            note(f"sm_{capability}: {line}")
        return list(found.instances.values())

    return _order(_describe(settings, weights), architectures.choose(arch), instances, note)


def for_records(paths: Sequence[Path], arch: str | None, note: Note) -> Order:
    _require_triton()
    recorded = list({instance.key: instance for path in paths for instance in record.read(path)}.values())
    choice = architectures.choose(arch, [instance.capability for instance in recorded])

    def instances(capability: int) -> list[Instance]:
        if not (found := [instance for instance in recorded if instance.capability == capability]):
            note(f"sm_{capability} is skipped: the record has no kernels for it.")
        return found

    return _order("a recorded run", choice, instances, note)


def _order(model: str, choice: architectures.Choice, instances: Callable[[int], list[Instance]], note: Note) -> Order:
    note(f"Building for {', '.join(f'sm_{c}' for c in choice.capabilities)} ({choice.source}): {model}.")
    found = []
    for capability in choice.capabilities:
        with hardware.simulating(Chip(capability, 1)):
            reason = hardware.support(torch.device("cuda", 0)).no_kernels
        if reason:
            note(f"sm_{capability} is skipped: it runs plain PyTorch and needs no kernels, because {reason}.")
        else:
            found += instances(capability)
    return Order(model, found)


def _require_triton() -> None:
    if problem := hardware.triton_problem():
        raise PackError(f"{problem}, and building needs it. On Linux, PyTorch's CUDA build brings it")


def _describe(settings: Settings, weights: Sequence[Weights]) -> str:
    parts = [f"GPT of width {settings.hidden}", f"{settings.heads} heads", f"MLP {settings.ffn}"]
    if settings.dropout:
        parts.append("dropout")
    if settings.precision is Precision.FP8:
        parts += [f"{settings.recipe} scaling", f"{settings.memory} memory"]
    else:
        parts.append(settings.precision.upper())
    return ", ".join([*parts, f"{' and '.join(map(str.upper, weights))} weights"])
