"""CUDA graphs on a CPU. A capture records its operators and has no effect. A replay runs them on the same memory."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ottava._core import torch_internals
from ottava._graphs import capture
from ottava._runtime import hardware


def graph_of(function):
    """A graph of one call, and the result that its replays fill."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with hardware.capture(graph, stream):
        result = function()
    return graph, result


def _tensors(tree):
    return [leaf for leaf in torch_internals.flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


class Graph:
    def __init__(self):
        self.calls = []

    def reset(self):
        self.calls = None

    @torch.no_grad()
    def replay(self):
        for operator, (args, kwargs, results) in self.calls:
            for result, fresh in zip(_tensors(results), _tensors(operator(*args, **kwargs)), strict=True):
                if result.data_ptr() != fresh.data_ptr():
                    result.copy_(fresh)


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.overwritten = graph, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} would wait for the GPU"
        self.overwritten += [(x.data, x.clone()) for x in _tensors(torch_internals.written_by(operator, args, kwargs))]
        results = operator(*args, **kwargs)
        if not operator.is_view:
            self.graph.calls.append((operator, torch_internals.map_tensors(lambda x: x.data, (args, kwargs, results))))
        return results


def pose(monkeypatch):
    """Let `make_graphed_callables` take modules that are on the CPU."""
    recorders, fork_rng = [], torch.random.fork_rng

    @contextlib.contextmanager
    def recording(graph, stream, pool=None):
        recorders.append(recorder := _Recorder(graph))
        try:
            with recorder:
                yield
        finally:
            recorders.pop()
        for tensor, value in reversed(recorder.overwritten):
            tensor.copy_(value.detach())

    def nothing(*_):
        return None

    for name in ("Stream", "graph_pool_handle", "synchronize", "current_device"):
        monkeypatch.setattr(torch.cuda, name, nothing)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(recorders))
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices, **options: fork_rng([], **options))
    monkeypatch.setattr(hardware, "is_capturing", lambda device: bool(recorders))
    monkeypatch.setattr(hardware, "capture", recording)
    monkeypatch.setattr("ottava._graphs.make._require_gpu", nothing)
    monkeypatch.setattr(capture, "_require_on_gpu", nothing)
