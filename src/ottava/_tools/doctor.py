"""What `ottava doctor` finds out: the versions, what runs on each device, and what to do about anything missing."""

import ctypes
import importlib
import os
import platform
import sys
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

import ottava
from ottava._core.fallback import FallbackWarning
from ottava._runtime import driver as cuda
from ottava._runtime import hardware, trials
from ottava._runtime.packs import installed
from ottava._tools.train import results

_PYTORCH = "https://pytorch.org/get-started/locally/"
_TRIAL_TOKENS, _TRIAL_WIDTH = 2048, 1024  # Enough tiles that Hopper takes Ottava's GEMM and not cuBLAS's.
_FP8_LIMIT, _BF16_LIMIT = 0.15, 0.02  # Relative distances from FP32. Rounding alone gives under half of each.


class Driver(NamedTuple):
    cuda: tuple[int, int]  # The newest CUDA that it runs.
    version: str  # Empty if it is not known.


class Findings(NamedTuple):
    title: str
    facts: dict[str, str]
    failure: str = ""


def find_driver() -> Driver | None:
    number = ctypes.c_int()
    try:
        if cuda.library().cuDriverGetVersion(ctypes.byref(number)):
            return None
    except OSError:
        return None
    return Driver((number.value // 1000, number.value % 1000 // 10), _driver_version())


def _driver_version() -> str:
    """Only the management library knows it, and a container may have the driver without that."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return ""
    text = ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode(errors="replace")


def versions(driver: Driver | None) -> dict[str, str]:
    return {
        "Python": platform.python_version(),
        "Ottava": ottava.__version__,
        "PyTorch": str(torch.__version__),
        "CUDA": torch.version.cuda or "none in this PyTorch",
        "cuDNN": _cudnn_version(),
        "Driver": f"{driver.version or 'present'}, for CUDA up to {_dotted(driver.cuda)}" if driver else "not found",
        "Triton": _triton_version(),
    }


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _cudnn_version() -> str:
    try:
        number = torch.backends.cudnn.version() if torch.version.cuda else None
    except RuntimeError as error:  # It is not the one that PyTorch was built with, or it does not serve the GPU.
        return f"unusable: {error}"
    return _dotted((number // 10000, number // 100 % 100, number % 100)) if number else "none in this PyTorch"


def _triton_version() -> str:
    try:
        return importlib.import_module("triton").__version__
    except Exception as error:  # A broken install can raise anything.
        absent = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return "not installed" if absent else f"unusable: {_describe(error)}"


def packs() -> dict[str, str]:
    """Those that a run would look in. Each GPU's findings say which of them it uses."""
    lines = []
    for found in installed.search():
        try:
            problem = found.problem()
        except Exception:  # `versions` reports it.
            problem = "Triton is broken"
        if problem or found.pack is None:
            lines.append(f"{found.path}: passed over, because {problem}")
        else:
            lines.append(f"{found.path}: {installed.architectures(found.pack)}; {found.pack.model}")
    return {"Kernel packs": "\n".join(lines) or "none, so kernels compile on first use"}


def devices() -> list[torch.device]:
    """Every GPU, or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)] or [torch.device("cpu")]


def examine(device: torch.device) -> Findings:
    if device.type == "cpu":
        return Findings("CPU", {"Runs": "plain PyTorch with exact FP8 rounding", "Why": "PyTorch finds no GPU"})
    title = f"GPU {device.index}"
    facts: dict[str, str] = {}
    try:
        gpu = torch.cuda.get_device_properties(device.index)
        title += f": {gpu.name}"
        facts |= {"Memory": f"{gpu.total_memory / 2**30:.1f} GiB", "Capability": f"{gpu.major}.{gpu.minor}"}
        outcomes = hardware.try_again(device) if hardware.possible_support(device).kernels else {}
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # The findings say it.
            support = hardware.support(device)
            microscaling = hardware.microscaled_gemm_problem(device)
        facts |= _support_facts(support, microscaling)
        if outcomes:
            facts["Kernels"] = "\n".join(_outcome_line(*item) for item in outcomes.items())
        if support.kernels:
            if (gpu.major, gpu.minor) == (9, 0):
                facts["GEMM kernel"] = _hopper_gemm(support)
            if found := installed.search():
                used = [str(pack.path) for pack in found if not pack.problem(10 * gpu.major + gpu.minor)]
                facts["Packs in use"] = "\n".join(used) or "none suits this GPU, so kernels compile on first use"
            fp8 = not support.no_fp8
            trial(device, fp8)
            facts["Trial"] = f"passed: a Linear, forward and backward, in {'FP8' if fp8 else 'BF16'}"
    except Exception as error:  # Whatever went wrong is what the user came to see.
        return Findings(title, facts, _describe(error))
    unproven = [family for family, outcome in outcomes.items() if outcome != trials.PASSED]
    return Findings(title, facts, f"the {' and '.join(unproven)} kernels did not pass" if unproven else "")


def _outcome_line(family: str, outcome: trials.Outcome) -> str:
    return f"{family}: {outcome.verdict}" + (outcome.reason and f", because {outcome.reason}")


def _support_facts(support: hardware.Support, no_microscaling: str) -> dict[str, str]:
    if support.no_kernels:
        return {"Runs": "plain PyTorch, without FP8", "Why": support.no_kernels}
    formats = {"MXFP8, NVFP4": f"multiplied in BF16: {no_microscaling}" if no_microscaling else "yes"}
    if support.no_fp8:
        return {"Runs": "fused BF16 kernels, without FP8", "Why": support.no_fp8} | formats
    blocks = f"current scaling runs instead: {support.no_block_scaling}" if no_microscaling else "yes, through MXFP8"
    return {
        "Runs": "fused kernels on FP8 tensor cores",
        "Why": "the GPU has compute capability 8.9 or more, and Triton is usable",
        "Block scaling": blocks if support.no_block_scaling else "yes",
    } | formats


def _hopper_gemm(support: hardware.Support) -> str:
    return f"plain Triton, because {support.no_gluon}" if support.no_gluon else "Gluon, with its epilogue overlapped"


def trial(device: torch.device, fp8: bool, tokens: int = _TRIAL_TOKENS, width: int = _TRIAL_WIDTH) -> None:
    """Runs a `Linear` forward and backward, and raises unless the results are close to PyTorch's in FP32."""
    layer = ottava.Linear(width, width, params_dtype=torch.bfloat16, device=device)
    x, grad = (torch.randn(tokens, width, dtype=torch.bfloat16, device=device) for _ in range(2))
    leaves = [x.requires_grad_(), *layer.parameters()]
    with ottava.autocast(enabled=fp8):
        y = layer(x)
    found = y, *torch.autograd.grad(y, leaves, grad)

    copies = [leaf.detach().float().requires_grad_() for leaf in leaves]
    exact = F.linear(*copies)
    expected = exact, *torch.autograd.grad(exact, copies, grad.float())
    names = "output", "input's gradient", "weight's gradient", "bias's gradient"
    for name, ours, theirs in zip(names, found, expected, strict=True):
        distance = ((ours - theirs).norm() / theirs.norm()).item()
        if not distance <= (_FP8_LIMIT if fp8 else _BF16_LIMIT):
            raise ArithmeticError(f"the {name} of a Linear is off by {distance:.3f} from PyTorch's")


def advice(driver: Driver | None) -> list[str]:
    lines = [_gpu_advice(driver), _triton_advice()]
    if not results.can_plot():
        lines.append("matplotlib is not installed. For plots and charts: pip install matplotlib")
    return [line for line in lines if line]


def _gpu_advice(driver: Driver | None) -> str:
    if torch.version.cuda is None:
        build = "for AMD GPUs" if torch.version.hip else "for the CPU only"
        also = "" if driver else " and NVIDIA's driver"
        return f"This PyTorch is built {build}. To use an NVIDIA GPU, install a CUDA build ({_PYTORCH}){also}."
    built = tuple(map(int, torch.version.cuda.split(".")[:2]))
    if torch.cuda.is_available():
        hopper = any(_capability(device) == 90 for device in devices())
        if hopper and built < (12, 9):
            return f"For block scaling, install a PyTorch built for CUDA 12.9 or later ({_PYTORCH})."
        return ""
    if driver is None:
        return "There is no NVIDIA driver. To use a GPU, install one; in Docker, also pass --gpus all."
    if driver.cuda[0] < built[0]:
        return (
            f"The driver runs CUDA up to {_dotted(driver.cuda)}, and this PyTorch needs {built[0]}.0. "
            f"Update the driver, or install a PyTorch built for CUDA {driver.cuda[0]} ({_PYTORCH})."
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f'CUDA_VISIBLE_DEVICES is "{visible}", and PyTorch finds no GPU. Unset it, or name a GPU in it.'
    return "There is a driver, but PyTorch finds no GPU. See what nvidia-smi says; in Docker, pass --gpus all."


def _capability(device: torch.device) -> int | None:
    try:
        return hardware.chip(device.index).capability
    except RuntimeError:  # `examine` reports it.
        return None


def _triton_advice() -> str:
    try:
        problem = hardware.triton_problem()
    except Exception:  # `versions` reports it.
        problem = "Triton is broken"
    fix = f"On Linux, PyTorch's CUDA build brings the Triton that suits it: reinstall that ({_PYTORCH})."
    return problem and f"{problem}, so no GPU runs the kernels. {fix}"


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"
