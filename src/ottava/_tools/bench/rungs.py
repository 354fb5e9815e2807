"""The ladder and the peers: how each is built, and what it needs."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import ottava
from ottava._runtime import hardware
from ottava._tools.bench.context import te_is_ottava
from ottava._tools.bench.layers import baseline_layer, modules_layer, transformer_layer
from ottava._tools.bench.results import BASELINE, TOP, Status
from ottava._tools.bench.settings import Settings, Work
from ottava._tools.bench.stack import Stack
from ottava._tools.train.settings import Recipe
from ottava._tools.train.trainer import fp8_region


class Rung(NamedTuple):
    name: str
    fp8: bool
    build: Callable[[Work], Stack]
    obstacle: tuple[Status, str] | None = None  # Why it cannot run here.
    fp4: bool = False  # Whether it runs NVFP4. `fp8` is then true too.


def rungs(settings: Settings, device: torch.device, experts: bool = False) -> list[Rung]:
    """The ladder from the bottom up, then the peers that were asked for."""
    fp8 = fp8_region(settings.recipe, settings.memory, device)
    stack, no_fp8 = partial(Stack, device=device), _no_fp8(settings, device)
    whole_layer, fp4 = partial(transformer_layer, ottava), settings.recipe is Recipe.NVFP4
    ladder = [
        Rung(BASELINE, False, partial(stack, new_layer=baseline_layer)),
        Rung("modules-bf16", False, partial(stack, new_layer=modules_layer)),
        Rung("modules-fp8", True, partial(stack, new_layer=modules_layer, region=fp8), no_fp8, fp4),
        Rung(TOP, True, partial(stack, new_layer=whole_layer, region=fp8, interleaved=True), no_fp8, fp4),
    ]
    no_experts = (Status.UNAVAILABLE, "torchao.float8 converts only linear layers") if experts else None
    peers = [
        Rung(
            "compile",
            False,
            partial(stack, new_layer=baseline_layer, compiled=True),
            _not_installed("triton") if device.type == "cuda" else None,
        ),
        Rung(
            "te",
            True,
            partial(_te_stack, device=device, recipe=settings.recipe),
            _no_te() or _no_tensor_cores(device),
            fp4,
        ),
        Rung(
            "torchao",
            True,
            partial(stack, new_layer=_torchao_layer, compiled=True),
            no_experts or _not_installed("torchao") or _no_tensor_cores(device) or _not_installed("triton"),
        ),
    ]
    return ladder + [peer for peer in peers if peer.name in settings.peers]


def _te_stack(work: Work, device: torch.device, recipe: Recipe) -> Stack:
    te: Any = importlib.import_module("transformer_engine.pytorch")
    chosen = getattr(importlib.import_module("transformer_engine.common.recipe"), recipe.class_name)()
    region = partial(te.autocast, enabled=True, recipe=chosen)
    return Stack(work, device, partial(transformer_layer, te), region, interleaved=True)


def _torchao_layer(work: Work, device: torch.device) -> nn.Module:
    return importlib.import_module("torchao.float8").convert_to_float8_training(baseline_layer(work, device))


def _no_fp8(settings: Settings, device: torch.device) -> tuple[Status, str] | None:
    """Where a GPU lacks a recipe Ottava runs something else, which must not be timed under that recipe's name."""
    support = hardware.support(device)
    reason = support.no_fp8
    if settings.recipe is Recipe.BLOCK:
        reason = support.no_block_scaling if hardware.microscaled_gemm_problem(device) else ""
    elif settings.recipe in (Recipe.MXFP8, Recipe.NVFP4):  # Their emulation is worth timing, and warns of itself.
        reason = support.no_kernels
    return (Status.UNAVAILABLE, reason) if reason and device.type != "cpu" else None


def _not_installed(package: str) -> tuple[Status, str] | None:
    return None if importlib.util.find_spec(package) else (Status.NOT_INSTALLED, f"Python finds no {package}")


def _no_te() -> tuple[Status, str] | None:
    """Under `ottava run` or `compat.install`, the name means Ottava, which must not be timed as its own rival."""
    if te_is_ottava():
        return Status.NOT_INSTALLED, "transformer_engine means Ottava in this process"
    return _not_installed("transformer_engine")


def _no_tensor_cores(device: torch.device) -> tuple[Status, str] | None:
    if device.type == "cuda" and hardware.chip(device.index).capability >= 89:
        return None
    return Status.UNAVAILABLE, "it needs a GPU with FP8 tensor cores"
