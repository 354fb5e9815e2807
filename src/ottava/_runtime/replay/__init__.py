"""Launch replay: record the launches and allocations of a function once, and then repeat them without running it.

A small layer is bound by the host, because working out each launch in Python takes longer than the GPU takes to run it.
But that work depends only on the kinds and shapes of the inputs. A recording keeps its outcome, with every address
replaced by a place in an input or an allocation. Unlike a CUDA graph, it owns no memory and takes new tensors each
time.

    recording.py      `replay`, which finds a recording, or makes one, and plays it
    recorder.py       Watches a run
    memory.py         Packs a run's allocations into a few
    launch_graph.py   Sends launches that are in a row as one CUDA graph
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ottava._runtime.replay.memory import Views


class PassResult(NamedTuple):
    """What a recorded function returns."""

    outputs: Sequence[Any]  # Tensors, each with memory of its own, or None.
    saved: Sequence[Tensor] = ()  # Tensors that are kept for later, and that a replay may bundle into one allocation.
    note: Any = None  # Plain data, which a replay returns as it was recorded.
    views: Views | None = None  # If `saved` has been bundled, this gives the original tensors back from it.
