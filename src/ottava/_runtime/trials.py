"""Whether each family of kernels works under this Triton and on this chip, found by one trial and then remembered.

A trial runs in a process of its own, `python -m ottava._ops.trial`. A compiler that aborts, or a kernel that faults or
hangs, therefore cannot harm the caller. Nor can a trial touch its random state, modes or CUDA graph capture.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch

from ottava._runtime.packs import files
from ottava._runtime.packs.instances import compiler_variables, digest, toolchain

Family = Literal[
    "16-bit",
    "FP8",
    "Gluon",
    "attention",
    "grouped",
    "grouped Gluon",
    "optimizer",
    "main_grad",
    "microscaling",
    "Blackwell",
]
Verdict = Literal["passed", "failed", "untried"]

# The Triton releases and compute capabilities under which the GPU tests have run, each with the families that still
# need a trial there, because those tests have not covered them.
TESTED: dict[tuple[str, int], tuple[Family, ...]] = {
    ("3.6.0", 90): ("main_grad", "Blackwell"),
    ("3.9.0", 90): ("main_grad", "Blackwell"),
}
# The families that are each tried at their own first use, so that only those who need one wait for it.
ON_DEMAND: tuple[Family, ...] = ("grouped", "grouped Gluon", "optimizer", "main_grad", "microscaling", "Blackwell")
SWITCH = "OTTAVA_TRIALS"
REPORT_PREFIX = "ottava trial: "  # It marks the lines of a trial's output that are meant for this module.
_SECONDS = 300  # A family compiles in well under a minute, so one that takes this long has hung.
_STOPPED_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")


class Outcome(NamedTuple):
    """The result of a trial. "untried" means that the trial could not run, which says nothing about the kernels."""

    verdict: Verdict
    reason: str = ""


Outcomes = dict[Family, Outcome]
PASSED = Outcome("passed")
on_trial: Family | None = None  # In the process of a trial, the family that is being tried.


def may_run(family: Family) -> bool:
    """Returns whether this family's kernels may run. In a trial, no other family may stand in for the one on trial."""
    return on_trial in (None, family)


def outcomes(
    index: int, capability: int, again: bool = False, alone: Family | None = None, gluon: bool = False
) -> Outcomes:
    """Returns the outcome of each family that was tried for this GPU, running the trials if they are due.

    With `again`, they run whatever is known already. Of the processes that share a cache, one runs them while the
    others wait. `alone` names a family that is tried `ON_DEMAND`, and `gluon` says whether its kernels will run beside
    Gluon's. Without `alone`, all the other families are meant.
    """
    if not again and _is_switched_off():
        return {}
    entry = _entry(capability, alone, gluon)
    uncovered = TESTED.get((toolchain().triton, capability))
    is_tested = uncovered is not None and alone not in uncovered
    if not again and ((known := _read(entry)) or is_tested):
        return known
    with files.locked(entry.with_suffix(".lock")):
        if not again and (known := _read(entry)):
            return known
        found = (
            {alone: run(alone, index, capability, capability >= 89, gluon)} if alone else _try_each(index, capability)
        )
        if all(outcome.verdict != "untried" for outcome in found.values()):
            _write(entry, found)
        return found


def _is_switched_off() -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {value!r}")
    return value == "0"


def _try_each(index: int, capability: int) -> Outcomes:
    """Tries the families in turn, leaving out those that cannot run without one that has not passed."""
    found: Outcomes = {"16-bit": run("16-bit", index, capability, False)}
    if found["16-bit"] == PASSED:
        if capability >= 89:
            found["FP8"] = run("FP8", index, capability, True)
        found["Gluon"] = run("Gluon", index, capability, found.get("FP8") == PASSED, True)
        found["attention"] = run("attention", index, capability, found.get("FP8") == PASSED)
    return found


def run(family: Family, index: int, capability: int, fp8: bool, gluon: bool = False) -> Outcome:
    """Tries one family in a new process. Without `fp8`, its checks that need FP8 are left out."""
    if not sys.executable or getattr(sys, "frozen", False):
        return Outcome("untried", "this program has no Python interpreter to start")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), SWITCH: "0"}
    environment.pop("OTTAVA_RECORD_KERNELS", None)
    command = [*_program(), family, str(index), str(capability), str(int(fp8)), str(int(gluon))]
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired as error:
        return _cut_short(_last_report(error.stdout or b""), f"did not end in {_SECONDS} seconds")
    except OSError as error:
        return Outcome("untried", f"no process could be started ({error})")
    last = _last_report(done.stdout)
    if done.returncode == 0:
        return last
    if any(-done.returncode == getattr(signal, name, None) for name in _STOPPED_FROM_OUTSIDE):
        return Outcome("untried", f"the trial was stopped by signal {-done.returncode}")
    words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return _cut_short(last, f"ended its process with status {done.returncode}" + (words and f" ({words})"))


def _program() -> list[str]:
    return [sys.executable, "-P", "-m", "ottava._ops.trial"]  # -P keeps the working folder's files from being imported.


def _last_report(output: bytes) -> Outcome:
    """Returns a trial's last report. Before each step it reports the verdict that holds if it gets no further."""
    lines = [line for line in output.decode(errors="replace").splitlines() if line.startswith(REPORT_PREFIX)]
    return Outcome(*json.loads(lines[-1].removeprefix(REPORT_PREFIX))) if lines else Outcome("untried", "starting up")


def _cut_short(last: Outcome, how: str) -> Outcome:
    return last if last == PASSED else Outcome(last.verdict, f"{last.reason} {how}")


def _entry(capability: int, alone: Family | None, gluon: bool) -> Path:
    name = digest([toolchain(), str(torch.__version__), capability, compiler_variables(), alone, gluon])
    return files.cache_folder() / f"{name}.trials"


def _read(entry: Path) -> Outcomes:
    """Returns what is remembered. A missing or damaged entry gives nothing, so that the trials run again."""
    try:
        known = {family: Outcome(*fields) for family, fields in json.loads(entry.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
    is_sound = not known.keys().isdisjoint(("16-bit", *ON_DEMAND)) and all(
        family in get_args(Family) and verdict in ("passed", "failed") and isinstance(reason, str)
        for family, (verdict, reason) in known.items()
    )
    return known if is_sound else {}


def _write(entry: Path, found: Outcomes) -> None:
    # If the cache cannot be written, the first kernel that is compiled warns of it.
    with suppress(OSError):
        files.write_atomically(entry, json.dumps(found).encode())
