"""Makes several launches in a row with one call to the driver, if their addresses are those of the time before.

PyTorch's allocator gives most tensors the same place at every step. So a CUDA graph is kept for each place that the
first launch comes back to, and the nodes whose addresses have moved are patched. The graphs own no tensors.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from ottava._runtime import driver

Addresses = tuple[int, ...]
SHORTEST = 3  # A graph costs the host as much as two launches.
_MOST_PLACES = 1024
_RETURNS = 3  # A graph is slow to build, so a place must have come back this often.


class _Place:
    """The state of a graph for one set of addresses of its first launch."""

    def __init__(self, latest: Addresses) -> None:
        self.latest, self.returns = latest, 0  # The addresses of all the launches at the latest call.
        self.held: Addresses | None = None  # Those that the graph has, if they are known.
        self.graph: driver.Graph | None = None


_places: OrderedDict[tuple["LaunchGraph", Any], _Place] = OrderedDict()  # The least recently used is first.
_lock = threading.Lock()


class LaunchGraph:
    """Launches in a row, which go out as one CUDA graph where that pays and otherwise one by one."""

    def __init__(self, launches: Sequence[driver.Bound]) -> None:
        sources = sorted({source for launch in launches for source in launch.sources})
        self._launches, self._pick = launches, _picker(sources)
        self._own = [_picker([sources.index(source) for source in launch.sources]) for launch in launches]

    def __call__(self, addresses: list[int], stream: int, is_current: bool) -> None:
        if not (is_current and driver.takes_graphs(stream) and self._from_graph(addresses, stream)):
            for launch in self._launches:
                launch(addresses, stream, is_current)

    def _from_graph(self, addresses: list[int], stream: int) -> bool:
        """Launches the graph if these addresses have come back often enough, and returns whether it did."""
        now = self._pick(addresses)
        with _lock:
            place = _places.get(key := (self, self._own[0](now)))
            if place is None:
                _places[key] = _Place(now)
                forget(_MOST_PLACES)
                return False
            _places.move_to_end(key)
            before, place.latest = place.latest, now
            if now != place.held:
                if 2 * len(self._moved(before, now)) > len(self._launches):
                    return False
                place.returns += 1
                if place.returns < _RETURNS:
                    return False
                self._prepare(place, addresses)
            assert place.graph is not None
            place.graph.launch(stream)
        return True

    def _moved(self, before: Addresses | None, now: Addresses) -> list[int]:
        return [index for index, own in enumerate(self._own) if before is None or own(before) != own(now)]

    def _prepare(self, place: _Place, addresses: list[int]) -> None:
        held, place.held = place.held, None  # If this is interrupted, every node is patched next time.
        for index in self._moved(held, place.latest):
            self._launches[index].fill(addresses)
            if place.graph is not None:
                place.graph.update(index, self._launches[index])
        place.graph, place.held = place.graph or driver.Graph(self._launches), place.latest


def _picker(indices: list[int]) -> Callable[[Sequence[int]], Addresses]:
    return itemgetter(*indices, indices[0])  # With a single index it would not give a tuple.


def forget(keep: int = 0) -> None:
    """Frees all but `keep` graphs.

    The garbage collector must not, because it may run while a stream is being captured.
    """
    while len(_places) > keep:
        if (graph := _places.popitem(last=False)[1].graph) is not None:
            graph.destroy()
