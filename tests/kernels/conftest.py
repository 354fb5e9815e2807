import pytest

from ottava import _device


@pytest.fixture(params=["gluon", "triton"])
def language(request, monkeypatch):
    """The tile kernels have one source, which is compiled as either."""
    launch = pytest.importorskip("ottava._kernels.launch")
    if request.param == "gluon" and not launch.GLUON:
        pytest.skip("this Triton release does not take the Gluon kernels")
    monkeypatch.setattr(launch, "GLUON", request.param == "gluon")


@pytest.fixture
def two_processors(kernel_device, monkeypatch):
    """So that 144 columns are many."""
    chip = _device.chip(0)._replace(processors=2)
    monkeypatch.setattr(_device, "chip", lambda index: chip)
