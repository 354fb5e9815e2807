"""Make several launches in a row with one call to the driver, if their addresses are those of the time before.

PyTorch's allocator gives most tensors the same place at every step. So a chain keeps a CUDA graph for each place that
its first launch comes back to, and patches the nodes whose addresses have moved. The graphs own no tensors.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from operator import ne
from typing import Any

from ottava._kernels import driver

SHORTEST = 3  # A graph costs the host as much as two launches.
_MOST_PLACES = 1024
_RETURNS = 3  # A graph is slow to build, so a place must have come back this often.


class _Place:
    """Each list has the addresses of every launch: at the latest call, and as the graph has them."""

    def __init__(self, latest: list[Any]) -> None:
        self.latest, self.held, self.returns = latest, latest, 0
        self.graph: driver.Graph | None = None


_places: OrderedDict[tuple["Chain", Any], _Place] = OrderedDict()  # The least recently used is first.
_lock = threading.Lock()


class Chain:
    def __init__(self, launches: Sequence[driver.Bound]) -> None:
        self._launches = launches

    def __call__(self, addresses: list[int], stream: int, is_current: bool) -> None:
        if not (is_current and driver.takes_graphs(stream) and self._from_graph(addresses, stream)):
            for launch in self._launches:
                launch(addresses, stream, is_current)

    def _from_graph(self, addresses: list[int], stream: int) -> bool:
        now = [launch.pick(addresses) for launch in self._launches]
        with _lock:
            place = _places.get(key := (self, now[0]))
            if place is None:
                _places[key] = _Place(now)
                forget(_MOST_PLACES)
                return False
            _places.move_to_end(key)
            before, place.latest = place.latest, now
            if place.graph is None or now != place.held:
                if 2 * sum(map(ne, now, before)) > len(now):
                    return False
                place.returns += 1
                if place.returns < _RETURNS:
                    return False
                self._prepare(place, addresses)
            assert place.graph is not None
            place.graph.launch(stream)
        return True

    def _prepare(self, place: _Place, addresses: list[int]) -> None:
        held, place.held = place.held, [None] * len(place.held)  # Unknown, should this be interrupted.
        for index, launch in enumerate(self._launches):
            if place.graph is None or place.latest[index] != held[index]:
                launch.fill(addresses)
                if place.graph is not None:
                    place.graph.update(index, launch)
        place.graph, place.held = place.graph or driver.Graph(self._launches), place.latest


def forget(keep: int = 0) -> None:
    """Free graphs here and never from the garbage collector, which may run while a stream is being captured."""
    while len(_places) > keep:
        if (graph := _places.popitem(last=False)[1].graph) is not None:
            graph.destroy()
