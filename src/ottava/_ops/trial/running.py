"""Runs the checks of one family, and compares the kernels on a device with the reference on the CPU."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ottava._core.operands import Operand, Outputs
from ottava._ops.reference.quantize import dequantize
from ottava._ops.trial import cases
from ottava._ops.trial.inputs import Inputs
from ottava._runtime import hardware, trials
from ottava._runtime.trials import PASSED, Family, Outcome

# A trial takes its chip to have this few SMs, so that small operands reach the kernels and loops of large ones.
NUM_SMS = 2
# How far a result may be from its reference: the whole by its norm, and one element relative to the largest.
# Two correct results can round to neighbouring values, which in E4M3 differ by up to an eighth.
_LIMITS, _FP8_LIMITS = (0.015, 0.04), (0.05, 0.15)
# Where under `_ops.cuda` and `_ops.reference` a family's operations are, if not at the top.
_MODULES = {"attention": ".attention", "grouped": ".grouped", "grouped Gluon": ".grouped", "optimizer": ".optimizer"}


def try_family(
    family: Family, device: torch.device, fp8: bool, gluon: bool, announce: Callable[[Outcome], None]
) -> Outcome:
    """Runs the family's checks until one fails. `announce` gets the outcome that holds if a step never returns."""
    step = "importing the kernels"
    try:
        announce(Outcome("failed", step))
        importlib.import_module("ottava._runtime.launch").GLUON = gluon  # type: ignore[attr-defined]
        trials.on_trial = family
        part = _MODULES.get(family, "")
        kernels, reference = (importlib.import_module(f"ottava._ops.{name}{part}") for name in ("cuda", "reference"))
        for name, case in cases.of(family, hardware.chip(device.index).capability, fp8).items():
            step = f"the check of {name}"
            announce(Outcome("failed", step))
            with torch.no_grad():
                compare(case(kernels, Inputs(device)), case(reference, Inputs(torch.device("cpu"))))
    except Exception as error:  # A compiler can raise anything.
        is_the_machines = isinstance(error, MemoryError | OSError | torch.OutOfMemoryError) or any(
            words in str(error) for words in ("out of memory", "ALLOC_FAILED", "No space left")
        )
        return Outcome("untried" if is_the_machines else "failed", f"{step} raised {describe(error)}")
    return PASSED


def compare(found: Any, expected: Any) -> None:
    """Raises `ArithmeticError` unless every tensor in `found` is close to its counterpart. Bytes must be equal."""
    for number, ((ours, is_fp8), (reference, _)) in enumerate(zip(_values(found), _values(expected), strict=True), 1):
        if ours.shape != reference.shape:
            raise ArithmeticError(f"result {number} has shape {list(ours.shape)}, not {list(reference.shape)}")
        if reference.dtype == torch.uint8:
            if wrong := int((ours.cpu() != reference).sum()):
                raise ArithmeticError(f"result {number} is off by {wrong} bytes from its reference")
            continue
        error = ours.cpu().double() - reference
        distances = error.norm() / reference.norm(), error.abs().max() / reference.abs().max()
        for distance, limit in zip(distances, _FP8_LIMITS if is_fp8 else _LIMITS, strict=True):
            if not distance <= limit:
                raise ArithmeticError(f"result {number} is off by {distance:.3g} from its reference")


def _values(result: Any) -> Iterator[tuple[Tensor, bool]]:
    """Yields the numbers that each part of a result stands for, and whether they were rounded to FP8."""
    if isinstance(result, Tensor):
        yield result if result.dtype == torch.uint8 else result.float(), False
    elif isinstance(result, Operand):
        yield dequantize(result), result.scales is not None
    elif isinstance(result, Outputs):
        yield from _values((result.rowwise, result.columnwise, None if result.sums is None else result.sums.sum(0)))
    elif result is not None:
        for part in result:
            yield from _values(part)


def describe(error: BaseException) -> str:
    """Returns one short line about an error. Triton's errors start with source code, and wrap their cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"
