import pytest


@pytest.fixture(params=["twin", "kernels"])
def either_device(request):
    """The CPU, which runs the twins, and then a device that runs the kernels."""
    torch = pytest.importorskip("torch")
    return torch.device("cpu") if request.param == "twin" else request.getfixturevalue("kernel_device")
