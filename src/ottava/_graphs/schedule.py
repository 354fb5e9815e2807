"""The order in which graphs that share a memory pool are captured, and so must be replayed."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Step(NamedTuple):
    capture: int
    is_forward: bool


class Schedule:
    """The passes of all captures in order, and which captures hold the tensors of a forward pass now.

    A capture's tensors are safe only from the passes that come between its own two.
    """

    def __init__(self, steps: Sequence[Step], modules: Sequence[int]) -> None:
        self.steps, self.modules = steps, modules  # The second has the index of each capture's module.
        self._places = {step: place for place, step in enumerate(steps)}
        self.pending: dict[int, object] = {}  # For each capture, a token of the forward pass whose tensors it holds.

    @staticmethod
    def nested(count: int) -> "Schedule":
        """Returns the schedule of one microbatch: each forward pass, and then each backward pass in reverse."""
        return Schedule.interleaved([1, -1], count, count)

    @staticmethod
    def interleaved(order: Sequence[int], layers_per_chunk: int | Sequence[int] | None, modules: int) -> "Schedule":
        """Returns a pipeline's schedule. In `order`, `c` is the next forward pass of chunk `c`, and `-c` its backward.

        The captures are numbered by chunk, then by microbatch, and then by layer.
        """
        chunks = max(order, default=0)
        microbatches = list(order).count(1)
        expected = [sign * chunk for chunk in range(1, int(chunks) + 1) for sign in (1, -1)] * microbatches
        if not order or sorted(order) != sorted(expected):
            raise ValueError(f"_order must have each of 1, -1, 2, -2 and so on equally often, not be {list(order)}")
        sizes = modules // chunks if layers_per_chunk is None else layers_per_chunk
        sizes = [sizes] * chunks if isinstance(sizes, int) else sizes
        if len(sizes) != chunks or sum(sizes) != modules:
            raise ValueError(f"{chunks} chunks of {list(sizes)} layers are not the {modules} modules that were given")
        starts, steps, done = [0, *itertools.accumulate(sizes)], [], dict.fromkeys(order, 0)
        for entry in order:
            if entry < 0 and done[entry] == done[-entry]:
                raise ValueError(f"In _order, a backward pass of chunk {-entry} comes ahead of its forward pass")
            size = sizes[abs(entry) - 1]
            first = starts[abs(entry) - 1] * microbatches + done[entry] * size
            steps += [Step(index, entry > 0) for index in range(first, first + size)[:: 1 if entry > 0 else -1]]
            done[entry] += 1
        owners = [index for span in itertools.pairwise(starts) for index in list(range(*span)) * microbatches]
        return Schedule(steps, owners)

    def note_replay(self, step: Step, token: object) -> None:
        """Notes that this pass has run, and may have reused the memory of other captures."""
        now, places = self._places[step], self._places
        safe = [index for index in self.pending if places[Step(index, True)] < now < places[Step(index, False)]]
        self.pending = {index: self.pending[index] for index in safe} | {step.capture: token}
