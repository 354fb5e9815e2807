"""From the options to a run that is ready to train: a new one, or a resumed one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ottava._train import folder, machine
from ottava._train.checkpoint import Checkpoint
from ottava._train.data import Arithmetic, Data, Text
from ottava._train.run import Run
from ottava._train.settings import Settings, TrainError


@contextmanager
def open_run(
    given: Mapping[str, Any],
    files: Sequence[Path],
    *,
    out: Path | None,
    resume: bool,
    device_name: str | None,
    graph: bool | None,
    note: Callable[[str], None],
) -> Iterator[Run]:
    """Start or resume a run. `given` holds only those fields of `Settings` that the user set."""
    device = machine.select_device(device_name)
    if graph and device.type != "cuda":
        raise TrainError("--graph needs a GPU")
    graph = device.type == "cuda" if graph is None else graph
    with _plain_errors(), ExitStack() as stack:
        if resume and out is None:
            out = folder.latest()
        if resume and out is not None and (out / folder.CHECKPOINT).exists():
            stack.enter_context(folder.claimed(out))
            run = _resumed(given, files, out, device, graph, note)
        else:
            # Check the options and the files first, so that a mistake leaves no folder behind.
            settings = Settings.new(given, gpu=device.type == "cuda")
            machine.require_memory(device, settings.least_memory_bytes)
            data = _data(settings, files, note)
            out = stack.enter_context(folder.claimed(out))
            folder.require_unused(out)
            if resume:
                note(f"{out} has no checkpoint to resume from, so this run starts at step 0.")
            run = Run(settings, data, out, device, graph)
        yield run


def _resumed(
    given: Mapping[str, Any],
    files: Sequence[Path],
    out: Path,
    device: torch.device,
    graph: bool,
    note: Callable[[str], None],
) -> Run:
    saved = Checkpoint.read(out / folder.CHECKPOINT)
    settings = saved.settings.resumed(given)
    if settings.steps < saved.history.step:
        raise TrainError(f"the run in {out} has done {saved.history.step} steps, more than --steps {settings.steps}")
    machine.require_memory(device, settings.least_memory_bytes)
    data = _data(settings, files or [Path(file) for file in saved.files], note)
    if data.sha256 != saved.sha256:
        raise TrainError(f"the run in {out} was trained on other data: give it the same files, in the same order")
    run = Run(settings, data, out, device, graph)
    run.restore(saved)
    note(f"Resuming {out} at step {saved.history.step} of {settings.steps}.")
    return run


def _data(settings: Settings, files: Sequence[Path], note: Callable[[str], None]) -> Data:
    return Text(settings, files, note) if files else Arithmetic(settings)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise TrainError(f"cannot use {error.filename}: {error.strerror}") from error
    except (RuntimeError, MemoryError) as error:
        if not machine.is_out_of_memory(error):
            raise
        raise TrainError(
            "out of memory: use a smaller --batch, --sequence or model, or in FP8 --memory lean"
        ) from error
