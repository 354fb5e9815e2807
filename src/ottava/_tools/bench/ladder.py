"""Checks every rung on one work, and then times those that pass."""

import gc
import math
from collections.abc import Callable

import torch

from ottava._core.host.memory import is_out_of_memory
from ottava._tools.bench import meters
from ottava._tools.bench.reference import BF16_LIMIT, FP4_LIMIT, FP8_LIMIT, Reference
from ottava._tools.bench.results import BASELINE, Ladder, Result
from ottava._tools.bench.rungs import Rung, rungs
from ottava._tools.bench.settings import BenchError, Settings, Work
from ottava._tools.bench.stack import Stack

# Enough to compile, and to give delayed scaling a history, so that the step that is checked is the one that is timed.
_WARM_UP_STEPS = 3


def climb(
    work: Work, settings: Settings, device: torch.device, *, count_launches: bool, doing: Callable[[str], None]
) -> Ladder:
    """Nothing can be timed in this process after a call with `count_launches`. `doing` is told of each stage."""
    gc.collect()  # The layers of an earlier work.
    if {"compile", "torchao"} & set(settings.peers):
        torch.compiler.reset()  # After a few shapes, it would stop compiling and run the layer eagerly.
    doing("running the baseline in FP32")
    reference = _reference(work, device)
    ladder, stacks = Ladder(work, {}), {}
    for rung in rungs(settings, device, bool(work.experts)):
        doing(f"checking {rung.name}")
        result = ladder.results[rung.name] = Result(rung.fp8)
        if rung.obstacle:
            result.status, result.reason = rung.obstacle
            continue
        try:
            stacks[rung.name] = _checked(rung, work, reference, result)
        except Exception as error:  # One rung's trouble must not cost the others their figures.
            result.fail(_describe(error))
            reference.inputs.x.grad = None

    for number in range(1, settings.rounds + 1):
        doing(f"round {number} of {settings.rounds}")
        for name in list(stacks):  # The rungs take turns, so that a drift in the clock touches them alike.
            result = ladder.results[name]
            try:
                result.rounds_ms.append(meters.milliseconds(stacks[name], reference.inputs, settings.seconds))
            except Exception as error:
                result.fail(_describe(error))
                del stacks[name]

    if count_launches and meters.is_gpu(device):
        doing("counting launches")
        for name, stack in stacks.items():
            result = ladder.results[name]
            try:
                result.forward_launches, result.launches, result.busy_ms = meters.launches(stack, reference.inputs)
            except RuntimeError as error:  # Some systems do not allow profiling. The times still stand.
                result.reason = f"launches are not counted: {error}"
    return ladder


class _TooFarOff(Exception):
    """A rung's result is not the baseline's."""


def _checked(rung: Rung, work: Work, reference: Reference, result: Result) -> Stack:
    """Builds a rung, and records its error and its memory."""
    device = reference.inputs.x.device
    floor = meters.allocated(device) if meters.is_gpu(device) else None
    stack = rung.build(work)
    stack.load(reference.weights)
    for _ in range(_WARM_UP_STEPS):
        stack.step(reference.inputs)
    error, where = reference.compare(stack)
    if not math.isfinite(error):
        raise _TooFarOff(f"the error in {where} is not finite")
    result.error, limit = error, FP4_LIMIT if rung.fp4 else FP8_LIMIT if rung.fp8 else BF16_LIMIT
    # The baseline is the standard. Its own rounding can pass the limit: on a CPU, LayerNorm sums gradients in BF16.
    if error > limit and rung.name != BASELINE:
        raise _TooFarOff(f"{where} is off by {error:.3f}, and the limit is {limit}")
    if floor is not None:
        result.kept_bytes, result.peak_bytes = meters.memory(stack, reference.inputs, floor)
    return stack


def _reference(work: Work, device: torch.device) -> Reference:
    try:
        return Reference(work, device)
    except (RuntimeError, MemoryError) as error:
        raise BenchError(f"cannot run the baseline in FP32: {_describe(error).splitlines()[0]}") from error


def _describe(error: Exception) -> str:
    if is_out_of_memory(error):
        return "out of memory: use a smaller --batch, --sequence or model"
    return str(error) if isinstance(error, _TooFarOff) else f"{type(error).__name__}: {str(error).strip()}"
