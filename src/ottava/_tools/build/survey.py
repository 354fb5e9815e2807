"""The instances that training a GPT launches on an architecture, found by running the model itself."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

import ottava
from ottava._runtime import hardware
from ottava._runtime.hardware import Chip
from ottava._runtime.packs.instances import Instance
from ottava._scaling import quantizers, region
from ottava._tools.build.dry_run import dry_run
from ottava._tools.train.settings import Precision, Settings
from ottava.models import GPT, GPTConfig

_LONGEST = 4096  # More tokens than this make a batch.


class Size(NamedTuple):
    num_sms: int
    batch: int
    sequence: int


class Survey(NamedTuple):
    instances: dict[str, Instance]  # By key.
    notes: list[str]  # What the run would warn of.


def sizes(settings: Settings) -> list[Size]:
    """Enough cases to meet every choice that depends on the number of tokens or of SMs.

    Such a choice compares the tokens with a constant or with a weight's height, or the tiles with the SMs.
    """
    tallest = max(settings.ffn, 3 * settings.hidden, _LONGEST)
    ladder = [*(1 << power for power in range(tallest.bit_length())), tallest + _LONGEST]
    cases = [(132, tokens) for tokens in ladder]
    cases += [(1 << power, 256) for power in range(12)]
    cases += [(num_sms, tokens) for num_sms in (1, 2048) for tokens in (8, 16, 32, 64)]  # The GEMM for few rows.
    return [Size(num_sms, -(-tokens // _LONGEST), min(tokens, _LONGEST)) for num_sms, tokens in cases]


def survey(settings: Settings, weights: Sequence[torch.dtype], capability: int, cases: Iterable[Size]) -> Survey:
    from ottava._runtime import launch

    with warnings.catch_warnings(record=True) as caught, hardware.simulating(Chip(capability, 1)):
        warnings.simplefilter("always")
        asked = getattr(ottava.recipe, settings.recipe.class_name)() if settings.precision is Precision.FP8 else None
        recipe = quantizers.runnable(region.Settings(asked), torch.device("cuda", 0))
        notes = [str(warning.message) for warning in caught]
        cases = list(cases)
        with launch.listing() as launches, dry_run(), torch.random.fork_rng([]):
            for dtype in weights:
                model = _model(settings, max(size.sequence for size in cases), dtype)
                for size in cases:
                    with hardware.simulating(Chip(capability, size.num_sms)):
                        _train(model, settings, recipe, size)
    return Survey({instance.key: instance for instance in launches}, notes)


def _model(settings: Settings, sequence: int, dtype: torch.dtype) -> GPT:
    """Every layer launches the same kernels, so one is enough."""
    sizes = {name: getattr(settings, name) for name in ("hidden", "heads", "ffn", "dropout")}
    return GPT(GPTConfig(layers=1, sequence=sequence, **sizes), device="cpu", dtype=dtype)


def _train(model: GPT, settings: Settings, recipe: Any, size: Size) -> None:
    """A first step, a later step and a validation."""
    tokens = torch.empty(size.batch, size.sequence, dtype=torch.int64, device="cpu")
    mixed = model.head.weight.dtype == torch.float32 and settings.precision is not Precision.FP32
    memory: Any = settings.memory.value
    for cold, training in ((True, True), (False, True), (False, False)):
        _set_scales(model, cold)
        model.train(training).zero_grad()
        with torch.set_grad_enabled(training):
            with (
                torch.autocast("cpu", torch.bfloat16, enabled=mixed, cache_enabled=False),
                ottava.autocast(recipe is not None, recipe=recipe, memory=memory),
            ):
                logits = model(tokens)
            if training:
                logits.backward(torch.empty_like(logits))


def _set_scales(model: GPT, cold: bool) -> None:
    """No amax is computed here, so the scales cannot tell for themselves whether they have a history."""
    for module in model.modules():
        for name, scales in getattr(module, "fp8_meta", {}).items():
            if name in ("scaling_fwd", "scaling_bwd"):
                scales.assume_warm(not cold)
