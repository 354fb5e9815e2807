"""A run from its first step, or its checkpoint, to its last."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

import ottava
from ottava._core.host.memory import is_out_of_memory
from ottava._core.version import __version__
from ottava._tools.train import folder, machine, results
from ottava._tools.train.checkpoint import Checkpoint, damaged
from ottava._tools.train.data import Data
from ottava._tools.train.graph import EAGER_STEPS
from ottava._tools.train.history import History
from ottava._tools.train.ranks import Ranks
from ottava._tools.train.settings import Precision, Settings, TrainError
from ottava._tools.train.stop import StopRequest
from ottava._tools.train.trainer import Trainer

# The host waits for the GPU once in this many steps, to read their losses.
_STEPS_PER_READ = 20


class Run:
    """Trains, validates and saves, in a folder that `open_run` has claimed. Every rank makes the same calls."""

    def __init__(
        self, settings: Settings, data: Data, out: Path, device: torch.device, graph: bool, ranks: Ranks
    ) -> None:
        self.settings, self.data, self.out, self.device, self.graph = settings, data, out, device, graph
        self.ranks = ranks
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        self.history = History()
        self._trainer = Trainer(settings, device, graph=graph, ranks=ranks)
        self._validation_batches = data.validation_batches()
        self.parameters = sum(parameter.numel() for parameter in self._trainer.model.parameters())

    def restore(self, saved: Checkpoint) -> None:
        try:
            self._trainer.load_state(saved.tensors, saved.history.step)
        except (KeyError, ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise damaged(self.out / folder.CHECKPOINT, error) from error
        self.history = saved.history

    @property
    def fp8_hardware(self) -> bool:
        """Whether FP8 was asked for and the device has tensor cores for it."""
        asked = self.settings.precision is Precision.FP8
        return asked and self.device.type == "cuda" and bool(ottava.is_fp8_available())

    def train(self, stop: StopRequest, save_every: float, show: Callable[[History], None]) -> None:
        """Trains to the last step, or until a stop is requested. Either way the run is saved."""
        history, last_saved = self.history, time.monotonic()
        # Steps up to here compile kernels and capture the graph, so they are not timed.
        warm = history.step + (EAGER_STEPS + 1 if self.device.type == "cuda" else 1)
        with stop.tolerating():
            self._validate_if_due(stop)
            show(history)
            while history.step < self.settings.steps and not stop.agreed():
                if self.ranks.max(time.monotonic() - last_saved >= save_every):  # Each has a clock of its own.
                    self._save()
                    last_saved = time.monotonic()
                self._advance(stop, timed=history.step >= warm)
                self._validate_if_due(stop)
                show(history)
        self._save()
        self._plot()

    def _advance(self, stop: StopRequest, *, timed: bool) -> None:
        """Queue some steps, then wait for them and record their losses."""
        history, settings = self.history, self.settings
        count = _STEPS_PER_READ if timed and self.device.type == "cuda" else 1
        to_validation = settings.validate_every - history.step % settings.validate_every
        started, pending = time.perf_counter(), []
        for step in range(history.step, min(history.step + min(count, to_validation), settings.steps)):
            pending.append(self._trainer.step(step, self.data.batch(step)))
            if stop.agreed():
                break
        losses, gradient_norms = torch.stack(pending).cpu().unbind(1)
        losses_of_all = self.ranks.sum(losses)
        with self.ranks.together():
            for loss, gradient_norm in zip(losses_of_all, gradient_norms.tolist(), strict=True):
                history.train_loss.append(loss)
                self._require_finite("loss", loss)
                self._require_finite("gradient norm", gradient_norm)
        if timed:
            history.timed_seconds += time.perf_counter() - started
            history.timed_tokens += len(pending) * settings.batch * settings.sequence
        history.peak_memory_bytes = self.ranks.max(max(history.peak_memory_bytes, machine.peak_memory(self.device)))

    def _validate_if_due(self, stop: StopRequest) -> None:
        step = self.history.step
        due = step == self.settings.steps or (step > 0 and step % self.settings.validate_every == 0)
        if not due or step in self.history.validation_loss:
            return
        sums = []
        for batch in self._validation_batches:
            if stop.agreed():
                return  # It is still due when the run resumes.
            sums.append(self._trainer.validation_loss(batch) * len(batch))
        loss = math.fsum(self.ranks.sum(torch.stack(sums))) / sum(map(len, self._validation_batches))
        with self.ranks.together():
            self._require_finite("validation loss", loss)
        self.history.validation_loss[step] = loss

    def _require_finite(self, what: str, value: float) -> None:
        """Stops without saving, which keeps the last good checkpoint."""
        if not math.isfinite(value):
            raise TrainError(f"the {what} is {value} at step {self.history.step}: start again with a lower --lr")

    def _plot(self) -> None:
        with self.ranks.together():
            if self.ranks.first and results.can_plot():
                folder.write_atomically(
                    self.out / folder.PLOT, lambda path: results.write_plot(path, self.settings, self.history)
                )

    def _save(self) -> None:
        state = self._trainer.state()
        with self.ranks.together():
            if self.ranks.first:
                self._write(Checkpoint(self.settings, self.data.files, self.data.sha256, self.history, state))

    def _write(self, saved: Checkpoint) -> None:
        # The checkpoint goes first: the other files can be made again from it.
        folder.write_atomically(self.out / folder.CHECKPOINT, saved.write)
        context = {
            "data": {"files": list(self.data.files), "sha256": self.data.sha256},
            "parameters": self.parameters,
            "device": self.device_name,
            "fp8_hardware": self.fp8_hardware,
            "graph": self.graph,
            "ranks": self.ranks.size,
            "parallel": self.ranks.parallel,
            "versions": {"ottava": __version__, "torch": str(torch.__version__)},
            "validation_tokens": sum(map(len, self._validation_batches)) * self.settings.sequence,
        }
        folder.write_atomically(
            self.out / folder.METRICS, lambda path: results.write_metrics(path, self.settings, self.history, context)
        )
