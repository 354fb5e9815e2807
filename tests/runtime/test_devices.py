"""Work runs on its tensors' device and that device's current stream, whichever device is current."""

import contextlib
import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.modules import BF16, assert_equal, scaling_state
from harness.subjects import every_kind, every_recipe, on_device, region_for, step


def train(model, mode, device, **call):
    """Enough steps to record a recording and to play it."""
    x = torch.randn(48, 2, 128, generator=torch.Generator().manual_seed(2)).to(device, BF16)
    steps = [step(model, size * x, mode, **call) for size in (1, 2, 1, 3)]
    return [{name: tensor.cpu() for name, tensor in found.items()} for found in (*steps, scaling_state(model))]


def options_for(kind):
    """A window takes attention to Ottava's own kernels."""
    return {} if kind.startswith("converted") else {"window_size": (20, 0)}


@pytest.mark.gpu
@every_recipe
@every_kind
def test_a_model_on_the_second_gpu_trains_while_the_first_is_current(kind, mode, device):
    if torch.cuda.device_count() < 2 or torch.cuda.get_device_name(0) != torch.cuda.get_device_name(1):
        pytest.skip("needs two GPUs of one kind")
    model, second = on_device(kind, mode, device), torch.device("cuda", 1)
    expected = train(copy.deepcopy(model), mode, device, **options_for(kind))
    model.to(second)
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_allocated(0)
    assert_equal(train(model, mode, second, **options_for(kind)), expected)
    assert torch.cuda.current_device() == 0
    assert torch.cuda.max_memory_allocated(0) == before


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["delayed", "block"])
def test_a_new_thread_and_stream_on_a_device_that_seems_not_to_be_current(mode, device, monkeypatch):
    """The stream is held up, so a launch on any other would read its input before that is made."""

    def late(model, x, mode):
        with region_for(model, mode, device):
            torch.cuda._sleep(10**7)
            return model(x * 1)

    def elsewhere():
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return train(model, mode, device, run=late)

    model = on_device("layer", mode, device)
    expected = train(copy.deepcopy(model), mode, device)
    monkeypatch.setattr("ottava._core.torch_internals.current_device", lambda: 1)
    with ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(elsewhere).result(), expected)


@pytest.mark.parametrize("status", [0, 700], ids=["succeeds", "fails"])
def test_a_launch_on_another_device_enters_its_context_and_always_leaves_it(status, ragged, monkeypatch):
    from harness.posing import IdleDriver

    class Driver(IdleDriver):
        def cuCtxPushCurrent_v2(self, context):
            contexts.append(context)

        def cuCtxPopCurrent_v2(self, _):
            contexts.pop()

        def cuLaunchKernelEx(self, *_):
            launched_in.append(contexts[-1])
            return status

    contexts, launched_in, driver = ["context 0"], [], ragged.launch.driver
    monkeypatch.setattr(driver, "library", Driver)
    monkeypatch.setattr(driver, "_context", lambda device: f"context {device}")
    function = driver.Function(1, "kernel", b"", 32, 0, [driver.POINTER])
    with pytest.raises(RuntimeError, match="error 700") if status else contextlib.nullcontext():
        function.launch(1, [0], [], stream=0, is_current=False)
    assert (launched_in, contexts) == (["context 1"], ["context 0"])


TRAINING = """
import torch
import ottava

layer = ottava.Linear(128, 128, params_dtype=torch.bfloat16)
with ottava.autocast():
    y = layer(torch.ones(16, 128).to(layer.weight))
y.sum().backward()
assert layer.fp8 == (not y.is_cuda or ottava.is_fp8_available())
assert (layer.weight.grad == 16).all()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_kernels_compile_and_run_with_no_cuda_toolkit_or_c_compiler(tmp_path):
    folders = dict.fromkeys(("PATH", "CUDA_HOME", "OTTAVA_CACHE_DIR", "TRITON_CACHE_DIR"), str(tmp_path))
    compiler = {"CC": str(tmp_path / "absent")}
    subprocess.run([sys.executable, "-c", TRAINING], env=os.environ | folders | compiler, check=True, timeout=120)
    assert any((tmp_path / "compiled").iterdir())
