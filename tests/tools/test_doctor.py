"""`ottava doctor`, on machines that are posed by stand-ins."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import ottava
from ottava._runtime import driver, hardware, trials
from ottava._runtime.packs import archive, installed
from ottava._runtime.packs.instances import Compiled, Toolchain
from ottava._tools import doctor as checkup
from ottava._tools.cli import app
from ottava._tools.doctor import Driver
from ottava._tools.train import results

DRIVER = Driver((13, 0), "580.65.06")
FP8, BF16, PLAIN = "fused kernels on FP8 tensor cores", "fused BF16 kernels, without FP8", "plain PyTorch, without FP8"


@pytest.fixture(autouse=True)
def plain_output(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_packs(monkeypatch, tmp_path):
    monkeypatch.delenv("OTTAVA_KERNELS", raising=False)
    monkeypatch.setenv("OTTAVA_CACHE_DIR", str(tmp_path))


@pytest.fixture
def machine(monkeypatch):
    """Pose as a machine with GPUs of these capabilities. Returns the list of trials that are then run."""

    def pose(*capabilities, cuda="13.0", driver=DRIVER, triton="3.6.0", gluon=True):
        def properties(index):
            major, minor = divmod(capabilities[index], 10)
            return SimpleNamespace(
                name=f"[b]Chip {index}", major=major, minor=minor, total_memory=80 * 2**30, multi_processor_count=100
            )

        tried = []
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91902)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        for name in ("chip", "triton_problem", "support"):
            monkeypatch.setattr(hardware, name, getattr(hardware, name).__wrapped__)
        monkeypatch.setitem(sys.modules, "triton", triton and SimpleNamespace(__version__=triton))
        failing = {} if gluon else {"Gluon": trials.Outcome("failed", "it is [b]wrong")}
        monkeypatch.setattr(trials, "run", lambda family, *_: failing.get(family, trials.PASSED))
        monkeypatch.setattr(trials, "toolchain", lambda: Toolchain("1.0", "digest", triton))
        monkeypatch.setattr(hardware, "_outcomes", {})
        monkeypatch.setattr(results, "can_plot", lambda: True)
        monkeypatch.setattr(checkup, "find_driver", lambda: driver)
        monkeypatch.setattr(checkup, "trial", lambda device, fp8: tried.append((device.index, fp8)))
        return tried

    return pose


def doctor(status=0):
    """The output as `{heading: {label: text}}`, with the advice as one text under "To do"."""
    result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    sections = {}
    for section in result.output.split("\n\n"):
        heading, _, body = section.partition("\n")
        facts = re.findall(r"^  (\S.*?)  +(.*(?:\n   .*)*)", body, re.MULTILINE)
        sections[heading] = body if heading == "To do" else dict(facts)
    return sections


def test_a_healthy_machine(machine):
    tried = machine(90)
    assert doctor() == {
        "Versions": {
            "Python": platform.python_version(),
            "Ottava": ottava.__version__,
            "PyTorch": torch.__version__,
            "CUDA": "13.0",
            "cuDNN": "9.19.2",
            "Driver": "580.65.06, for CUDA up to 13.0",
            "Triton": "3.6.0",
            "Kernel packs": "none, so kernels compile on first use",
        },
        "GPU 0: [b]Chip 0": {
            "Memory": "80.0 GiB",
            "Capability": "9.0",
            "Runs": FP8,
            "Why": "the GPU has compute capability 8.9 or more, and Triton is usable",
            "Block scaling": "yes",
            "MXFP8, NVFP4": "multiplied in BF16: the GPU has compute capability 9.0, and these formats need 10.0",
            "Kernels": f"\n{'':17}".join(
                f"{name}: passed"
                for name in ("16-bit", "FP8", "Gluon", "attention", *trials.ON_DEMAND)
                if name != "Blackwell" and (name != "main_grad" or hardware.has_scaled_addmm())
            ),
            "GEMM kernel": "Gluon, with its epilogue overlapped",
            "Trial": "passed: a Linear, forward and backward, in FP8",
        },
    }
    assert tried == [(0, True)]


@pytest.mark.parametrize(
    ("capability", "triton", "runs", "why", "due"),
    [
        (120, "3.6.0", FP8, "8.9 or more", [(0, True)]),
        (100, "3.8.0", FP8, "8.9 or more", [(0, True)]),
        (89, "3.6.0", FP8, "8.9 or more", [(0, True)]),
        (87, "3.6.0", BF16, "capability 8.7, and FP8 tensor cores need 8.9", [(0, False)]),
        (86, "3.6.0", BF16, "capability 8.6, and FP8 tensor cores need 8.9", [(0, False)]),
        (80, "3.6.0", BF16, "capability 8.0, and FP8 tensor cores need 8.9", [(0, False)]),
        (75, "3.6.0", PLAIN, "capability 7.5, and the kernels need 8.0", []),
        (90, "3.5.1", PLAIN, "Triton 3.5.1 is older than 3.6", []),
        (90, None, PLAIN, "Triton cannot be imported", []),
    ],
)
def test_each_kind_of_gpu(machine, capability, triton, runs, why, due):
    tried = machine(capability, triton=triton)
    found = doctor()
    gpu = found["GPU 0: [b]Chip 0"]
    assert (gpu["Capability"], gpu["Runs"], tried) == (str(capability / 10), runs, due)
    assert why in gpu["Why"]
    assert ("Trial" in gpu) == bool(due)
    assert ("block-scaled GEMMs need 9.0" in gpu.get("Block scaling", "")) == (capability == 89)
    assert (gpu.get("MXFP8, NVFP4") == "yes") == (capability >= 100)
    assert "GEMM kernel" not in gpu
    assert found["Versions"]["Triton"] == (triton or "not installed")
    assert ("To do" in found) == (why in found.get("To do", "")) == ("Triton" in why)


@pytest.mark.parametrize(
    ("posed", "visible", "advice"),
    [
        ({"cuda": None}, None, "built for the CPU only. To use an NVIDIA GPU, install a CUDA build"),
        ({"cuda": None, "driver": None}, None, "and NVIDIA's driver"),
        ({"driver": None}, None, "There is no NVIDIA driver"),
        ({"driver": Driver((12, 4), "")}, None, "runs CUDA up to 12.4, and this PyTorch needs 13.0"),
        ({}, "[red]\x1b", r'CUDA_VISIBLE_DEVICES is "[red]\x1b"'),
        ({"cuda": "12.9", "driver": Driver((12, 4), "")}, None, "See what nvidia-smi says"),
    ],
)
def test_no_gpu(machine, monkeypatch, posed, visible, advice):
    tried = machine(**posed)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = doctor()
    assert found["CPU"]["Runs"] == "plain PyTorch with exact FP8 rounding"
    (line,) = found["To do"].splitlines()
    assert advice in line
    assert tried == []


def test_it_says_which_packs_each_gpu_uses(machine, monkeypatch, tmp_path):
    def install(triton):
        code = {"key": Compiled("a_kernel", 90, b"code", 128, 0, [])}
        return installed.install(archive.encode(archive.Pack(ours._replace(triton=triton), "[b]GPT", False, code))).path

    machine(90, 80)
    ours = Toolchain("1.0", "digest", "3.6.0")
    monkeypatch.setattr(installed, "toolchain", lambda: ours)
    good, old, absent = install("3.6.0"), install("3.5.0"), tmp_path / "absent.pack"
    monkeypatch.setenv("OTTAVA_KERNELS", str(absent))
    found = doctor()
    assert {line.strip() for line in found["Versions"]["Kernel packs"].splitlines()} == {
        f"{good}: sm_90; [b]GPT",
        f"{old}: passed over, because it is for Triton 3.5.0, and this is 3.6.0",
        f"{absent}: passed over, because it cannot be read (No such file or directory)",
    }
    assert found["GPU 0: [b]Chip 0"]["Packs in use"] == str(good)
    assert found["GPU 1: [b]Chip 1"]["Packs in use"].startswith("none suits this GPU")


def test_an_amd_gpu(machine, monkeypatch):
    machine(94, cuda=None, driver=None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    found = doctor()
    assert found["GPU 0: [b]Chip 0"]["Runs"] == PLAIN
    assert "built for AMD GPUs" in found["To do"]


def test_hopper_with_a_failed_gluon_trial_an_old_cuda_and_no_matplotlib(machine, monkeypatch):
    machine(90, cuda="12.8", triton="3.7.0", gluon=False)
    monkeypatch.setattr(results, "can_plot", lambda: False)
    found = doctor(status=1)
    gpu = found["GPU 0: [b]Chip 0"]
    assert re.fullmatch(r"plain Triton, .* Triton 3\.7\.0 on sm_90", gpu["GEMM kernel"])
    assert "Gluon: failed, because it is [b]wrong" in gpu["Kernels"]
    assert gpu["Trial"] == "FAILED: the Gluon kernels did not pass"
    assert "PyTorch has CUDA 12.8" in gpu["Block scaling"]
    assert "CUDA 12.9 or later" in found["To do"]
    assert "pip install matplotlib" in found["To do"]


def test_a_failed_trial_is_shown_whole_and_the_other_gpus_are_still_tried(machine, monkeypatch):
    def trial(device, fp8):
        if device.index == 0:
            raise RuntimeError("ptxas [/fatal]\nat line 3")

    machine(90, 80)
    monkeypatch.setattr(checkup, "trial", trial)
    found = doctor(status=1)
    first, second = found["GPU 0: [b]Chip 0"], found["GPU 1: [b]Chip 1"]
    assert [line.strip() for line in first["Trial"].splitlines()] == [
        "FAILED: RuntimeError: ptxas [/fatal]",
        "at line 3",
    ]
    assert (first["Runs"], second["Runs"]) == (FP8, BF16)
    assert second["Trial"] == "passed: a Linear, forward and backward, in BF16"


def test_broken_libraries_are_reported(machine, monkeypatch, tmp_path):
    def cudnn_version():
        raise RuntimeError("cuDNN version incompatibility")

    machine(90)
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so is cut short')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton")
    monkeypatch.setattr(torch.backends.cudnn, "version", cudnn_version)
    found = doctor(status=1)
    assert found["Versions"]["cuDNN"] == "unusable: cuDNN version incompatibility"
    assert found["Versions"]["Triton"] == "unusable: OSError: libtriton.so is cut short"
    assert "Triton is broken" in found["To do"]


def test_the_driver_is_asked_for_its_versions(monkeypatch):
    def absent(*_):
        raise OSError("cannot open shared object file")

    def cuda_version(pointer):
        pointer._obj.value = 12080
        return 0

    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlSystemGetDriverVersion=lambda text, size: setattr(text, "value", b"570.1"),
        nvmlShutdown=lambda: 0,
    )
    monkeypatch.setattr(driver, "library", lambda: SimpleNamespace(cuDriverGetVersion=cuda_version))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    assert checkup.find_driver() == Driver((12, 8), "570.1")
    monkeypatch.setattr(ctypes, "CDLL", absent)
    assert checkup.find_driver() == Driver((12, 8), "")
    monkeypatch.setattr(driver, "library", absent)
    assert checkup.find_driver() is None


@pytest.mark.parametrize("fp8", [False, True])
def test_the_trial_launches_kernels(kernel_device, monkeypatch, fp8):
    from ottava._runtime.launch import Kernel

    if hardware.support(kernel_device).no_fp8 if fp8 else hardware.support(kernel_device).no_kernels:
        pytest.skip("this GPU has no such kernels")
    launch, launched = Kernel.__call__, []
    monkeypatch.setattr(Kernel, "__call__", lambda *arguments: launched.append(1) or launch(*arguments))
    checkup.trial(kernel_device, fp8, tokens=32, width=32)
    assert launched


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_the_trial_sees_a_wrong_result(monkeypatch, factor):
    forward = ottava.Linear.forward
    monkeypatch.setattr(ottava.Linear, "forward", lambda self, x: factor * forward(self, x))
    with pytest.raises(ArithmeticError, match="the output of a Linear is off by"):
        checkup.trial(torch.device("cpu"), False, tokens=32, width=32)


@pytest.mark.slow
def test_a_process_with_no_triton_and_no_gpu():
    script = "import sys; sys.modules['triton'] = None; from ottava._tools.cli import main; main()"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script, "doctor"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Triton +not installed", done.stdout)
    assert "plain PyTorch with exact FP8 rounding" in done.stdout


@pytest.mark.gpu
def test_on_a_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "_outcomes", {})
    found = doctor()
    gpu = found[f"GPU 0: {torch.cuda.get_device_name(0)}"]
    assert gpu.get("Trial", "").startswith("passed") == hardware.support(torch.device("cuda", 0)).kernels
    assert "for CUDA up to" in found["Versions"]["Driver"]
