"""What a reader must know to judge a run's figures: the device, the versions, and what is not as on an FP8 GPU."""

import importlib.util
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ottava._runtime import hardware
from ottava._tools.bench.settings import Settings
from ottava.compat import _SITE


def te_is_ottava() -> bool:
    """Returns whether `import transformer_engine` would give Ottava."""
    origin = getattr(importlib.util.find_spec("transformer_engine"), "origin", None)
    return origin is not None and Path(origin).resolve().parent == _SITE


def title(settings: Settings, device: torch.device) -> str:
    where = "the CPU, with FP8 emulated" if device.type == "cpu" else torch.cuda.get_device_name(device)
    return f"Forward and backward on {where}; {settings.recipe} scaling, {settings.memory} memory"


def caveats(device: torch.device, sweep: bool) -> list[str]:
    if device.type == "cpu":
        return ["On the CPU, FP8 is emulated, so it is slower than BF16. Launches and memory are not counted."]
    reason = hardware.support(device).no_kernels
    lines = [f"Ottava's modules run as plain PyTorch, because {reason}."] if reason else []
    if sweep:
        lines.append("A sweep does not count launches, because the profiler would slow the later widths.")
    return lines


def record(settings: Settings, device: torch.device) -> dict[str, Any]:
    """For the JSON file. A package has a version here only if the run has imported it."""
    packages = ("ottava", "torch", "triton", "transformer_engine", "torchao")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    if te_is_ottava():
        del versions["transformer_engine"]
    return {
        "device": "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device),
        "fp8_emulated": device.type == "cpu",
        "versions": {name: str(v) for name, v in (versions | {"cuda": torch.version.cuda}).items() if v},
        "settings": asdict(settings),
    }
