"""The metrics file and the loss plot."""

import importlib.util
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from ottava._tools.train.history import History
from ottava._tools.train.settings import Precision, Settings


def title(settings: Settings) -> str:
    if settings.precision is Precision.FP8:
        return f"FP8 ({settings.recipe} scaling, {settings.memory} memory)"
    return settings.precision.upper() + (" (PyTorch baseline)" if settings.baseline else "")


def write_metrics(path: Path, settings: Settings, history: History, context: Mapping[str, object]) -> None:
    metrics = {
        "format_version": 1,
        "settings": asdict(settings),
        **context,
        "step": history.step,
        "final_validation_loss": history.validation_loss.get(settings.steps),
        "tokens_per_second": history.tokens_per_second,
        "peak_memory_bytes": history.peak_memory_bytes or None,
        "validation": {"step": list(history.validation_loss), "loss": list(history.validation_loss.values())},
        "train": {"step": list(range(1, history.step + 1)), "loss": history.train_loss},
    }
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in metrics.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def write_plot(path: Path, settings: Settings, history: History) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, history.step + 1), history.train_loss, linewidth=0.8, alpha=0.7, label="training")
    axes.plot(list(history.validation_loss), list(history.validation_loss.values()), "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss (nats per byte)", title=title(settings))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
