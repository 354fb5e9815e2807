import pytest

from ottava._runtime import hardware


@pytest.fixture(params=["gluon", "triton"])
def language(request, monkeypatch):
    """The tile kernels have one source, which is compiled as either."""
    launch = pytest.importorskip("ottava._runtime.launch")
    if request.param == "gluon" and not launch.GLUON:
        pytest.skip("this Triton release does not take the Gluon kernels")
    monkeypatch.setattr(launch, "GLUON", request.param == "gluon")


@pytest.fixture
def two_sms(kernel_device, monkeypatch):
    """So that 144 columns are many."""
    chip = hardware.chip(0)._replace(num_sms=2)
    monkeypatch.setattr(hardware, "chip", lambda index: chip)
