"""Batches of bytes, `[batch, sequence + 1]` in uint8: a row holds the inputs and, one place on, the targets."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ottava._tools.train import corpus
from ottava._tools.train.settings import Settings, TrainError

_STRIDES = 4
_HELD_OUT = 10  # One part in this many.


class Data(ABC):
    """Numbered training and validation rows. Subclasses say what the rows are."""

    files: Sequence[str] = ()
    sha256: str | None = None
    description: str

    def __init__(self, settings: Settings, training_rows: int, validation_rows: int) -> None:
        self._settings = settings
        self._training_count, self._validation_count = training_rows, validation_rows

    @abstractmethod
    def _training_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]: ...

    @abstractmethod
    def _validation_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]: ...

    def batch(self, step: int) -> Tensor:
        """A function of the seed and the step alone, so a checkpoint needs no position in the data."""
        # A bit generator's raw output is fixed across NumPy versions, which `Generator.integers` is not.
        draws = np.random.PCG64([self._settings.seed, step]).random_raw(self._settings.batch)
        return torch.from_numpy(self._training_rows((draws % np.uint64(self._training_count)).astype(np.int64)))

    def validation_batches(self) -> Sequence[Tensor]:
        """Evenly spread over the held-out rows, and the same for every seed, so that runs compare row for row."""
        count = min(self._validation_count, self._settings.validation_batches * self._settings.batch)
        numbers = np.arange(count, dtype=np.int64) * self._validation_count // count
        return torch.from_numpy(self._validation_rows(numbers)).split(self._settings.batch)


class Text(Data):
    """Windows on the joined bytes of files. The last tenth is held out. `corpus.read` explains the arguments."""

    def __init__(
        self,
        settings: Settings,
        files: Sequence[Path],
        note: Callable[[str], None],
        room: int = sys.maxsize,
        trained_on: str | None = None,
    ) -> None:
        text, self.sha256, notes = corpus.read(files, room, trained_on)
        window = settings.sequence + 1
        what = corpus.name(files)
        if not text:
            raise TrainError(f"{what} is empty")
        if len(text) < 2 * window:
            raise TrainError(
                f"{what} is too short: it has {len(text)} bytes, and --sequence {settings.sequence} "
                f"needs at least {2 * window}"
            )
        for line in notes:
            note(line)
        split = len(text) - max(window, len(text) // _HELD_OUT)
        array = np.frombuffer(text, dtype=np.uint8)
        self._training = np.lib.stride_tricks.sliding_window_view(array[:split], window)
        self._validation = np.lib.stride_tricks.sliding_window_view(array[split:], window)[:: settings.sequence]
        super().__init__(settings, len(self._training), len(self._validation))
        self.files = [str(file.absolute()) for file in files]
        self.description = f"{len(text):,} bytes from {files[0] if len(files) == 1 else f'{len(files)} files'}"

    def _training_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        return self._training[numbers]

    def _validation_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        return self._validation[numbers]


class Arithmetic(Data):
    """Sequences modulo 256, each with one first value and one stride. A tenth of those pairs is held out."""

    description = "arithmetic sequences"

    def __init__(self, settings: Settings) -> None:
        pairs = np.arange(256 * _STRIDES, dtype=np.int64)
        held_out = pairs % _HELD_OUT == 0
        self._training, self._validation = pairs[~held_out], pairs[held_out]
        super().__init__(settings, len(self._training), len(self._validation))

    def _training_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        return self._sequences(self._training[numbers])

    def _validation_rows(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        return self._sequences(self._validation[numbers])

    def _sequences(self, pairs: NDArray[np.int64]) -> NDArray[np.uint8]:
        first, stride = pairs[:, None] % 256, pairs[:, None] // 256 + 1
        return ((first + stride * np.arange(self._settings.sequence + 1)) % 256).astype(np.uint8)
