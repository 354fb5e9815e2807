import importlib

import pytest


@pytest.fixture
def ragged(kernel_device):
    """`harness.ragged`, which needs Triton to have been set up."""
    return importlib.import_module("harness.ragged")


@pytest.fixture
def launches(ragged, monkeypatch):
    """The names of the kernels that the CPU has launched, as it poses as a GPU on which they do nothing."""
    ragged.pose_idly(monkeypatch)
    monkeypatch.setattr("ottava._ops.fused.repeat", lambda run, *_: (run(), None))  # A tape's would not be noted.
    return ragged.note_launches(monkeypatch)
