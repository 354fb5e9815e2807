"""Named streams of random numbers, for dropout under tensor parallelism."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def _generator() -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device()]


class CudaRNGStatesTracker:
    """Named streams of random numbers on the current GPU, or on the CPU if there is none."""

    def __init__(self) -> None:
        self._states: dict[str, Tensor] = {}

    def reset(self) -> None:
        self._states = {}

    def get_states(self) -> dict[str, Tensor]:
        return dict(self._states)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self._states:
            raise ValueError(f"There is a stream named {name!r} already")
        self._states[name] = torch.Generator(_generator().device).manual_seed(seed).get_state()

    @contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws from this stream, and leaves the default one where it is."""
        if name not in self._states:
            raise ValueError(f"There is no stream named {name!r}. Call add(name, seed) first")
        generator = _generator()
        outer = generator.get_state()
        generator.set_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = generator.get_state()
            generator.set_state(outer)
