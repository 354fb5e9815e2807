import pytest


@pytest.fixture(params=["gluon", "triton"])
def language(request, monkeypatch):
    """The tile kernels have one source, which is compiled as either."""
    launch = pytest.importorskip("ottava._kernels.launch")
    if request.param == "gluon" and not launch.GLUON:
        pytest.skip("this Triton release does not take the Gluon kernels")
    monkeypatch.setattr(launch, "GLUON", request.param == "gluon")
