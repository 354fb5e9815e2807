"""From the options to a run that is ready to train: a new one, or a resumed one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ottava._core.host import memory
from ottava._tools.train import folder, machine
from ottava._tools.train.checkpoint import Checkpoint
from ottava._tools.train.data import Arithmetic, Data, Text
from ottava._tools.train.ranks import Ranks, SharedError
from ottava._tools.train.run import Run
from ottava._tools.train.settings import Parallel, Settings, TrainError

Note = Callable[[str], None]

_RUNTIME_BYTES = 256 * 2**20  # Host memory for the code and workspaces that PyTorch loads during the first step.


@contextmanager
def open_run(
    given: Mapping[str, Any],
    files: Sequence[Path],
    *,
    out: Path | None,
    resume: bool,
    device_name: str | None,
    graph: bool | None,
    ranks: Ranks,
    note: Note,
) -> Iterator[Run]:
    """Start or resume a run. `given` holds only those fields of `Settings` that the user set."""
    with ranks.together():
        device = machine.select_device(device_name, ranks)
        graph = _uses_graph(graph, device, ranks)
    with machine.plain_errors(), ExitStack() as stack:
        if resume and (found := _claim_saved(out, ranks, stack)):
            run = _resumed(given, files, found, device, graph, ranks, note)
        else:
            # Check the options and the files first, so that a mistake leaves no folder behind.
            with ranks.together(), machine.plain_errors():
                settings = Settings.new(given, gpu=device.type == "cuda")
                data = _data(settings, files, _require_fit(settings, device, ranks), note)
            _require_one_run(settings, data, 0, ranks)
            out = _claim_unused(out, resume, ranks, stack)
            if resume:
                note(f"{out} has no checkpoint to resume from, so this run starts at step 0.")
            run = Run(settings, data, out, device, graph, ranks)
        yield run


def _uses_graph(asked: bool | None, device: torch.device, ranks: Ranks) -> bool:
    if asked and ranks.parallel:
        raise TrainError("--graph does not work under torchrun, where steps run eagerly: leave it out")
    if asked and device.type != "cuda":
        raise TrainError("--graph needs a GPU")
    return device.type == "cuda" and not ranks.parallel if asked is None else asked


def _claim_saved(out: Path | None, ranks: Ranks, stack: ExitStack) -> Path | None:
    """The folder to resume from, if the first rank finds a checkpoint there."""
    found = None
    with ranks.together(), machine.plain_errors():
        if ranks.first and (out := out or folder.latest()) and (out / folder.CHECKPOINT).exists():
            found = stack.enter_context(folder.claimed(out))
    return ranks.gather(found)[0]


def _claim_unused(out: Path | None, resume: bool, ranks: Ranks, stack: ExitStack) -> Path:
    with ranks.together(), machine.plain_errors():
        if ranks.first:
            out = stack.enter_context(folder.claimed(out or (folder.latest() if resume else None)))
            folder.require_unused(out)
    claimed = ranks.gather(out)[0]
    assert claimed is not None
    return claimed


def _resumed(
    given: Mapping[str, Any],
    files: Sequence[Path],
    out: Path,
    device: torch.device,
    graph: bool,
    ranks: Ranks,
    note: Note,
) -> Run:
    with ranks.together(), machine.plain_errors():
        saved = Checkpoint.read(out / folder.CHECKPOINT)
        settings, done = saved.settings.resumed(given), saved.history.step
        if settings.steps < done:
            raise TrainError(f"the run in {out} has done {done} steps, more than --steps {settings.steps}")
        room = _require_fit(settings, device, ranks)
        data = _data(settings, files or [Path(file) for file in saved.files], room, note, saved.sha256)
        if data.sha256 != saved.sha256:
            raise TrainError(f"the run in {out} was trained on other data: give it the same files, in the same order")
    _require_one_run(settings, data, done, ranks)
    run = Run(settings, data, out, device, graph, ranks)
    with ranks.together(), machine.plain_errors():
        run.restore(saved)
    note(f"Resuming {out} at step {done} of {settings.steps}.")
    return run


def _require_fit(settings: Settings, device: torch.device, ranks: Ranks) -> int:
    """Refuses settings that cannot run here. Returns the bytes of host memory that they leave for the text."""
    if settings.batch < ranks.size:
        raise TrainError(f"--batch {settings.batch} is shared among the ranks, so it cannot feed {ranks.size} of them")
    needed = settings.least_memory_of_a_rank(ranks.size, sharded=ranks.parallel is Parallel.FSDP)
    machine.require_memory(device, needed)
    free = memory.free_bytes(ranks.local_size)  # Every rank holds the whole text.
    left = free - _RUNTIME_BYTES - (needed if device.type == "cpu" else 0)
    return max(left, free // 2)  # A text that takes less than half is not what is to blame.


def _require_one_run(settings: Settings, data: Data, done: int, ranks: Ranks) -> None:
    """Each machine has its own command line and files. Ranks that differed would hang, or train on unnoticed."""
    first, *others = ranks.gather({"options": (settings, ranks.parallel), "data": data.sha256, "checkpoint": done})
    for rank, other in enumerate(others, 1):
        for what in first:
            if other[what] != first[what]:
                raise SharedError(f"ranks 0 and {rank} differ in their {what}: give every rank the same")


def _data(settings: Settings, files: Sequence[Path], room: int, note: Note, trained_on: str | None = None) -> Data:
    return Text(settings, files, note, room, trained_on) if files else Arithmetic(settings)
