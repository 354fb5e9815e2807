"""A chain makes the launches that it is asked for, whether one by one or from a graph."""

import ctypes
import random
import struct
from collections import OrderedDict

import pytest
import torch

import ottava
from harness.posing import IdleDriver

launch_graph = pytest.importorskip("ottava._runtime.replay.launch_graph")
driver = launch_graph.driver


class NotingDriver(IdleDriver):
    """For kernels whose one argument is a pointer. A graph is a list of what its nodes were given."""

    def __init__(self):
        super().__init__()
        self.pointers, self.graphs, self.replays, self.capturing = [], {}, 0, 0

    def cuLaunchKernelEx(self, config, function, table, extra):
        self.pointers.append(ctypes.c_uint64.from_address(table[0]).value)

    def cuStreamIsCapturing(self, stream, status):
        status._obj.value = self.capturing

    def cuGraphCreate(self, graph, flags):
        graph._obj.value = max(self.graphs, default=0) + 1
        self.graphs[graph._obj.value] = {}

    def cuGraphAddKernelNode_v2(self, node, graph, after, count, parameters):
        node._obj.value = len(self.graphs[graph.value]) + 1
        assert (after._obj.value if count.value else 0) == node._obj.value - 1
        self.cuGraphExecKernelNodeSetParams_v2(graph, node._obj, parameters)

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        executable._obj.value = graph.value

    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, parameters):
        table = ctypes.c_uint64.from_address(struct.unpack_from("Q", parameters, 40)[0])
        self.graphs[executable.value][node.value] = ctypes.c_uint64.from_address(table.value).value

    def cuGraphLaunch(self, executable, stream):
        self.pointers += self.graphs[executable.value].values()
        self.replays += 1

    def cuGraphDestroy(self, graph):
        del self.graphs[graph.value]


@pytest.fixture
def cuda(monkeypatch):
    noting = NotingDriver()
    monkeypatch.setattr(driver, "library", lambda: noting)
    monkeypatch.setattr(driver, "_context", driver._context.__wrapped__)
    monkeypatch.setattr(launch_graph, "_places", OrderedDict())
    return noting


def run(cuda, calls):
    """Launch i takes address i, plus 8."""
    function = driver.Function(0, "kernel", b"", 32, 0, [driver.POINTER])
    launches = launch_graph.LaunchGraph([function.bind(1, [0], [], [(0, source, 8)]) for source in range(4)])
    for addresses in calls:
        cuda.pointers.clear()
        launches(addresses, 0, True)
        assert cuda.pointers == [address + 8 for address in addresses]


def test_any_order_of_addresses(cuda, monkeypatch):
    monkeypatch.setattr(launch_graph, "_MOST_PLACES", 2)
    draw = random.Random(0)
    run(cuda, ([draw.choice([16, 16, 16, 32, 48]) for _ in range(4)] for _ in range(300)))
    assert 20 < cuda.replays < 300
    assert len(cuda.graphs) <= 2


@pytest.mark.parametrize(
    ("addresses", "replays"),
    [(lambda n: [16, 32, 48, 64], 7), (lambda n: [16 + n % 2, 32, 48, n], 4), (lambda n: [16, n, n, n], 0)],
)
def test_graphs_serve_addresses_that_mostly_come_back(cuda, addresses, replays):
    run(cuda, map(addresses, range(10)))
    assert cuda.replays == replays


def test_an_update_that_is_interrupted(cuda, monkeypatch):
    function = driver.Function(0, "kernel", b"", 32, 0, [driver.POINTER])
    launches, update = (
        launch_graph.LaunchGraph([function.bind(1, [0], [], [(0, i, 0)]) for i in range(4)]),
        driver.Graph.update,
    )
    for _ in range(5):
        launches([16, 32, 48, 64], 0, True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(driver.Graph, "update", lambda *arguments: update(*arguments) or 1 / 0)
        launches([16, 32, 99, 64], 0, True)
    launches([16, 32, 48, 64], 0, True)
    assert cuda.pointers[-4:] == [16, 32, 48, 64]


def test_a_stream_that_is_being_captured_gets_plain_launches(cuda):
    cuda.capturing = 1
    run(cuda, [[16, 32, 48, 64]] * 6)
    assert not cuda.graphs


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, ottava.recipe.DelayedScaling(amax_history_len=2)])
def test_training_from_graphs(device, monkeypatch, recipe):
    """The small tensors that are kept move the addresses of some launches at every step."""

    def train(shortest):
        monkeypatch.setattr("ottava._runtime.replay.recording._recordings", {})
        monkeypatch.setattr(launch_graph, "SHORTEST", shortest)
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(ottava.TransformerLayer(512, 1024, 4, params_dtype=x.dtype) for _ in range(2)))
        optimizer, kept = torch.optim.SGD(layers.parameters(), 0.1), []
        for _ in range(20):
            with ottava.autocast(recipe is not None, recipe=recipe):
                loss = layers(torch.randn_like(x)).float().square().mean()
            loss.backward()
            optimizer.step()
            kept += [loss.detach(), layers[0].layernorm_mlp.fc1_bias.grad]
            optimizer.zero_grad()
        return kept, layers.state_dict()

    x, calls = torch.empty(128, 32, 512, device=device, dtype=torch.bfloat16), []
    for name in ("launch", "update"):
        method = getattr(driver.Graph, name)
        monkeypatch.setattr(driver.Graph, name, lambda *a, name=name, method=method: calls.append(name) or method(*a))
    expected = train(shortest=100)
    assert not calls
    torch.testing.assert_close(train(shortest=3), expected, rtol=0, atol=0)
    assert set(calls) == {"launch", "update"}
