"""The checks that a trial runs pass with sound kernels, reach every kernel, and see a wrong result."""

from typing import get_args

import pytest
import torch

from ottava._core.operands import OutputSpec
from ottava._ops import reference
from ottava._ops.trial import cases, running
from ottava._runtime import hardware, trials
from ottava._runtime.hardware import Chip

launch = pytest.importorskip("ottava._runtime.launch")
ragged = pytest.importorskip("harness.ragged")

FAMILIES, CPU = get_args(trials.Family), torch.device("cpu")


@pytest.fixture(autouse=True)
def _undo_what_a_trial_sets(monkeypatch):
    monkeypatch.setattr(launch, "GLUON", True)
    monkeypatch.setattr(trials, "on_trial", None)


def try_family(family, device, gluon=None):
    gluon = family in ("Gluon", *trials.ON_DEMAND) if gluon is None else gluon
    return running.try_family(family, device, not hardware.support(device).no_fp8, gluon, lambda outcome: None)


@pytest.mark.parametrize("family", FAMILIES)
def test_sound_kernels_pass(family, kernel_device, monkeypatch):
    chip = Chip(hardware.chip(0).capability, running.NUM_SMS)
    monkeypatch.setattr(hardware, "chip", lambda index: chip)
    assert try_family(family, kernel_device) == trials.PASSED


def test_the_checks_launch_every_kernel_and_gluon_only_if_allowed(monkeypatch):
    ragged.pose_idly(monkeypatch, running.NUM_SMS)
    monkeypatch.setattr(running, "compare", lambda *_: None)
    launched, call = [], launch.Kernel.__call__

    def note(kernel, device, programs, options, *arguments):
        launched.append((family, kernel.name, options.gluon))
        call(kernel, device, programs, options, *arguments)

    monkeypatch.setattr(launch.Kernel, "__call__", note)
    for family in FAMILIES:
        assert try_family(family, CPU) == trials.PASSED
    assert {name for _, name, _ in launched} == set(ragged.all_kernels())
    assert any(gluon for *_, gluon in launched)
    launched.clear()
    for family in FAMILIES:
        assert try_family(family, CPU, gluon=False) == trials.PASSED
    assert not any(gluon for *_, gluon in launched)


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_that_write_nothing_fail(family, monkeypatch):
    ragged.pose_idly(monkeypatch, running.NUM_SMS)
    verdict, reason = try_family(family, CPU)
    assert verdict == "failed"
    assert "ArithmeticError" in reason


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (RuntimeError("ptxas fatal: Value 'sm_130a' is not defined"), "failed"),
        (torch.OutOfMemoryError("the GPU is full"), "untried"),
        (RuntimeError("CUDA error 2 while loading a kernel: out of memory"), "untried"),
        (PermissionError("Triton's cache is read-only"), "untried"),
    ],
)
def test_only_the_kernels_own_errors_are_failures(error, verdict, monkeypatch):
    def load(*_):
        raise error

    ragged.pose_idly(monkeypatch, running.NUM_SMS)
    monkeypatch.setattr(launch.Kernel, "_load", load)
    reason = f"the check of casts in BF16 raised {type(error).__name__}: {error}"
    assert try_family("16-bit", CPU) == (verdict, reason)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("damage", ["scaled", "one element", "nan"])
def test_a_wrong_result_is_seen(fp8, damage):
    x = cases.Inputs(CPU).noise(131, 272)
    wrong = x * 1.1 if damage == "scaled" else x.clone()
    wrong[130, 271] += {"scaled": 0, "one element": 2, "nan": torch.nan}[damage]
    found, expected = (reference.cast(y, y.dtype, OutputSpec(cases.Inputs(CPU).delayed(fp8))) for y in (wrong, x))
    running.compare(expected, expected)
    with pytest.raises(ArithmeticError, match="result 1 is off by"):
        running.compare(found, expected)
