import pytest
import torch


@pytest.fixture(params=["reference", "kernels"])
def either_device(request):
    """The CPU, which runs the reference, and then a device that runs the kernels."""
    return torch.device("cpu") if request.param == "reference" else request.getfixturevalue("kernel_device")


@pytest.fixture(autouse=True)
def new_memory_holds(monkeypatch):
    """Fills the floats that attention allocates with NaN, so that what no kernel wrote shows, or with another value."""
    originals = {name: getattr(torch.Tensor, name) for name in ("new_empty", "new_empty_strided")}

    def fill_with(value):
        for name, allocate in originals.items():

            def filled(*args, allocate=allocate, **kwargs):
                tensor = allocate(*args, **kwargs)
                return tensor.fill_(value) if tensor.is_floating_point() else tensor

            monkeypatch.setattr(torch.Tensor, name, filled)

    fill_with(torch.nan)
    return fill_with
