"""Under `torch.compile` the modules break the graph and give their eager results."""

import copy

import pytest
import torch
from modules.running import MODULES, assert_equal, build, noise_like, region, scaling_state, step


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_many_modules_give_their_eager_results_and_none_is_traced():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for kind in MODULES * 2:  # More than the compiler's limit of variants for one function.
        module, x = build(kind), torch.randn(5, 2, 64)
        compiled = copy.deepcopy(module)
        compiled.compile(backend=backend)
        for size in (1, 3):
            assert_equal(step(compiled, size * x, "delayed"), step(module, size * x, "delayed"))
        assert_equal(scaling_state(compiled), scaling_state(module))
    assert not graphs


@pytest.mark.parametrize("inside", [False, True], ids=["region outside", "region inside"])
def test_a_compiled_function_trains_as_the_eager_one(inside):
    fp8 = region("delayed")

    def run(layer, x):
        if not inside:
            return layer(2 * x) * 2
        with fp8:
            y = layer(2 * x)
        return y * 2

    layer, x, results = build("TransformerLayer"), torch.randn(5, 2, 64), []
    for function in (run, torch.compile(run, backend="aot_eager")):
        model = copy.deepcopy(layer)
        for size in (1, 3, 2):
            with torch.enable_grad() if inside else fp8:
                y = function(model, size * x)
            y.backward(noise_like(y))
        assert model.layernorm_mlp.fp8
        results.append((y, [p.grad for p in model.parameters()], scaling_state(model)))
    assert_equal(*results)
