"""What was measured, the figures that follow from it, and the JSON file."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from ottava._core.host.file_kinds import read_head
from ottava._tools.bench.settings import Work

BASELINE, TOP = "baseline", "layer-fp8"


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    NOT_INSTALLED = "not installed"
    UNAVAILABLE = "unavailable"


@dataclass
class Result:
    """One rung on one work. None means not measured."""

    fp8: bool
    status: Status = Status.OK
    reason: str = ""
    error: float | None = None
    rounds_ms: list[float] = field(default_factory=list)
    forward_launches: int | None = None
    launches: int | None = None
    busy_ms: float | None = None
    kept_bytes: int | None = None
    peak_bytes: int | None = None

    def fail(self, reason: str) -> None:
        self.status, self.reason, self.rounds_ms = Status.FAILED, reason, []
        self.kept_bytes = self.peak_bytes = None


class Ladder(NamedTuple):
    work: Work
    results: dict[str, Result]

    @property
    def failed(self) -> bool:
        return any(result.status is Status.FAILED for result in self.results.values())

    @property
    def times(self) -> dict[str, float]:
        """The median round, in milliseconds, of each rung that was timed."""
        return {name: statistics.median(result.rounds_ms) for name, result in self.results.items() if result.rounds_ms}

    def figures(self, name: str) -> dict[str, Any]:
        """A rung's result, with all that follows from its time."""
        result, times = self.results[name], self.times
        ms = times.get(name)
        return asdict(result) | {
            "ms": ms,
            "spread": ms and (max(result.rounds_ms) - min(result.rounds_ms)) / ms,
            "speedup": times[BASELINE] / ms if ms and BASELINE in times else None,
            "tokens_per_second": ms and 1e3 * self.work.tokens / ms,
            "tflops": ms and self.work.flops / ms / 1e9,
        }

    @property
    def fp8_gain(self) -> float | None:
        """The time of the fastest BF16 rung over that of `TransformerLayer` in FP8."""
        times = self.times
        bf16 = [ms for name, ms in times.items() if not self.results[name].fp8]
        return min(bf16) / times[TOP] if bf16 and TOP in times else None


def fp8_pays_from(ladders: Sequence[Ladder]) -> int | None:
    """The least width at which FP8 gains, as it does at every greater one where it was timed."""
    width = None
    for ladder in sorted(ladders, key=lambda ladder: -ladder.work.hidden):
        if (gain := ladder.fp8_gain) is not None:
            if gain <= 1:
                break
            width = ladder.work.hidden
    return width


def is_our_json(path: Path) -> bool:
    """Returns whether `write_json` wrote this file."""
    if not path.is_file():
        return False
    head = read_head(path)
    return b'"format_version"' in head and b'"fp8_pays_from"' in head


def write_json(path: Path, context: Mapping[str, object], ladders: Sequence[Ladder]) -> None:
    works = [
        {
            "sizes": asdict(ladder.work),
            "flops": ladder.work.flops,
            "fp8_gain": ladder.fp8_gain,
            "rungs": {name: ladder.figures(name) for name in ladder.results},
        }
        for ladder in ladders
    ]
    report = {"format_version": 1, **context, "fp8_pays_from": fp8_pays_from(ladders), "works": works}
    path.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")
