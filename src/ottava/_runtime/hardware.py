"""What each device can run."""

import functools
import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ottava._core import torch_internals
from ottava._core.fallback import warn_once, warning_afresh
from ottava._runtime import trials

BLACKWELL = 100  # Its lowest compute capability.
_OLDEST_TRITON = (3, 6)
_simulated: list["Chip"] = []
_outcomes: dict[int, trials.Outcomes] = {}  # Those of this process, by compute capability.
_INSTEAD = {
    "16-bit": "Plain PyTorch runs in place of all kernels, without FP8",
    "FP8": "The 16-bit kernels run in their place",
    "Gluon": "Plain Triton kernels run in their place, which are slower and take more memory",
    "attention": "Attention runs in plain PyTorch, which holds all its scores in memory unless it is dense",
}
_INSTEAD_ON_DEMAND = {
    "grouped": "Experts run one by one in plain PyTorch",
    "grouped Gluon": "The GEMMs of experts, and those that add to main_grad, run in other kernels",
    "optimizer": "FusedAdam updates tensors one by one in plain PyTorch",
    "microscaling": "MXFP8 and NVFP4 run in plain PyTorch",
    "main_grad": "FP8 weight gradients reach main_grad without PyTorch's scaled_addmm_",
}


class Chip(NamedTuple):
    """The facts about a GPU on which the choice of kernels and tiles depends."""

    capability: int  # 90 for compute capability 9.0
    num_sms: int


class Support(NamedTuple):
    """What runs on a device. Each `no_...` field is the reason that a feature is missing, or empty if it is there."""

    no_kernels: str = ""
    no_fp8: str = ""
    no_block_scaling: str = ""
    no_gluon: str = ""
    no_attention: str = ""

    @property
    def kernels(self) -> bool:
        return not self.no_kernels


@functools.cache
def chip(index: int) -> Chip:
    """Returns the facts about the GPU with this index."""
    if _simulated:
        return _simulated[-1]
    properties = torch.cuda.get_device_properties(index)
    return Chip(10 * properties.major + properties.minor, properties.multi_processor_count)


@contextmanager
def simulating(simulated: Chip) -> Iterator[None]:
    """Takes every device for this chip, in every thread. Warnings about it are given afresh, and then forgotten."""
    _simulated.append(simulated)
    _forget_devices()
    try:
        with warning_afresh():
            yield
    finally:
        _simulated.pop()
        _forget_devices()


def _forget_devices() -> None:
    chip.cache_clear()
    support.cache_clear()


def default_device() -> torch.device:
    """Returns PyTorch's default device if one is set, or else the GPU if there is one."""
    chosen = torch.get_default_device()
    if chosen.type == "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def is_capturing(device: torch.device) -> bool:
    """Returns whether work for this device is being captured in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any = None) -> Iterator[None]:
    """Runs `torch.cuda.graph` without the garbage collector, because freeing an older graph would end the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, pool, stream):
            yield
    finally:
        if collecting:
            gc.enable()


@functools.cache
def triton_problem() -> str:
    """Returns why Triton cannot be used, or an empty string if it can."""
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TRITON:
        return f"Triton {version} is older than {'.'.join(map(str, _OLDEST_TRITON))}"
    return ""


@functools.cache
def support(device: torch.device) -> Support:
    """Returns what runs on a device. The first call for a GPU may wait for the trials of its kernels."""
    possible = possible_support(device)
    if _simulated or possible.no_kernels:
        return possible
    kernels, fp8, gluon, attention = _trial_problems(device.index)
    if kernels:
        return Support(kernels, kernels, kernels)
    return Support("", possible.no_fp8 or fp8, fp8 or possible.no_block_scaling, gluon, attention)


def try_again(device: torch.device) -> trials.Outcomes:
    """Runs the trials for a GPU whatever is known of it, and returns their outcomes, which `support` then follows."""
    capability = chip(device.index).capability
    _outcomes[capability] = trials.outcomes(device.index, capability, again=True)
    if _outcomes[capability]["16-bit"] != trials.PASSED:
        return _outcomes[capability]
    _outcome_on_demand.cache_clear()
    found = dict(_outcomes[capability])
    gluon = found.get("Gluon") == trials.PASSED
    applies = {
        "grouped Gluon": gluon and capability == 90,
        "main_grad": capability >= 89 and has_scaled_addmm(),
        "Blackwell": capability >= BLACKWELL,
    }
    for family in trials.ON_DEMAND:
        if applies.get(family, True):
            found |= trials.outcomes(device.index, capability, True, family, gluon)
    return found


def problem_on_demand(family: trials.Family, device: torch.device) -> str:
    """Returns why a family that is tried on demand cannot run on a device, or an empty string. A GPU gets a warning.

    The first call for a GPU may wait for the trial.
    """
    problem = support(device).no_kernels
    if device.type != "cuda" or _simulated:
        return problem
    if not problem and (outcome := _outcome_on_demand(family, device)) != trials.PASSED:
        problem = f"the {family} kernels have not passed their trial ({outcome.reason})"
    if problem:
        warn_once(f"{_INSTEAD_ON_DEMAND[family]}, which is slow, because {problem}. Run `ottava doctor` for more.")
    return problem


def adds_fp8_products(device: torch.device) -> bool:
    """Returns whether cuBLAS can add an FP8 product to a matrix in place. The first call may wait for the trial."""
    return has_scaled_addmm() and not problem_on_demand("main_grad", device)


def run_main_grad_trial(device: torch.device) -> None:
    """Runs any due trial of the FP8 GEMMs that add to `main_grad`. A forward pass does so while the GPU has memory."""
    if device.type != "cuda" or _simulated or support(device).no_fp8:
        return
    cublas_adds = has_scaled_addmm() and _outcome_on_demand("main_grad", device) == trials.PASSED
    if not cublas_adds and chip(device.index).capability == 90 and not support(device).no_gluon:
        _outcome_on_demand("grouped Gluon", device)


def cublas_has_blocks() -> bool:
    """Returns whether PyTorch's cuBLAS is recent enough for block-scaled GEMMs."""
    return torch.version.cuda is None or tuple(map(int, torch.version.cuda.split(".")[:2])) >= (12, 9)


def has_scaled_addmm() -> bool:
    """Returns whether PyTorch has an FP8 GEMM that adds to a matrix."""
    return hasattr(torch.nn.functional, "scaled_addmm_")


def microscaled_gemm_problem(device: torch.device) -> str:
    """Returns why a device's tensor cores cannot multiply MXFP8 or NVFP4, or an empty string.

    The first call for a Blackwell GPU may wait for the trials.
    """
    if problem := support(device).no_kernels:
        return problem
    if (capability := chip(device.index).capability) < BLACKWELL:
        return f"the GPU has compute capability {capability / 10}, and these formats need 10.0"
    if device.type != "cuda" or _simulated:
        return ""
    if problem := problem_on_demand("microscaling", device):
        return problem
    outcome = _outcome_on_demand("Blackwell", device)
    return "" if outcome == trials.PASSED else f"Blackwell's GEMM has not passed its trial ({outcome.reason})"


@functools.cache
def _outcome_on_demand(family: trials.Family, device: torch.device) -> trials.Outcome:
    capability, gluon = chip(device.index).capability, not support(device).no_gluon
    return trials.outcomes(device.index, capability, alone=family, gluon=gluon).get(family, trials.PASSED)


@torch_internals.constant_under_dynamo
def _trial_problems(index: int) -> tuple[str, ...]:
    """Returns, for each family of kernels, why it may not be used or else nothing. Each problem gets a warning."""
    capability, problems = chip(index).capability, dict.fromkeys(_INSTEAD, "")
    if capability not in _outcomes:
        _outcomes[capability] = trials.outcomes(index, capability)
    where = f"under Triton {importlib.import_module('triton').__version__} on sm_{capability}"
    found = _outcomes[capability]
    for family, (verdict, reason) in found.items():
        if verdict == "failed":
            problems[family] = f"the {family} kernels failed their trial {where}"
            warn_once(
                f"The {family} kernels failed their trial {where}: {reason}. {_INSTEAD[family]}. "
                "`ottava doctor` tries them again."
            )
    if reason := next((outcome.reason for outcome in found.values() if outcome.verdict == "untried"), ""):
        # This may befall one rank alone, which must keep the precision and so the collectives of the others.
        if found.get("Gluon") != trials.PASSED:
            problems["Gluon"] = problems["Gluon"] or f"the Gluon kernels could not be tried {where}"
        warn_once(
            f"Some kernels could not be tried {where}: {reason}. They run unchecked, but Gluon is used only once it "
            "has passed. Run `ottava doctor` while the GPU is free."
        )
    return tuple(problems.values())


def possible_support(device: torch.device) -> Support:
    """Returns what the device and the installed versions allow, before any trial."""
    if not _simulated and (device.type != "cuda" or torch.version.cuda is None):
        reason = f"the {device.type} device is not an NVIDIA GPU"
        return Support(reason, reason, reason)
    capability = chip(device.index).capability
    has = f"the GPU has compute capability {capability / 10}"
    if reason := (f"{has}, and the kernels need 8.0" if capability < 80 else triton_problem()):
        return Support(reason, reason, reason)
    if capability < 89:
        reason = f"{has}, and FP8 tensor cores need 8.9"
        return Support("", reason, reason)
    if capability != 90:
        return Support(no_block_scaling=f"{has}, and block-scaled GEMMs need 9.0")
    if not cublas_has_blocks():
        return Support(no_block_scaling=f"PyTorch has CUDA {torch.version.cuda}, and block-scaled GEMMs need 12.9")
    return Support()
