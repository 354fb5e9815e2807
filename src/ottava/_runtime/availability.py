"""Whether the current GPU has a precision. Each function returns a bool, or with `return_reason`, `(bool, why not)`."""

import torch

from ottava._runtime import hardware

Answer = bool | tuple[bool, str]


def _answer(reason: str, return_reason: bool) -> Answer:
    return (not reason, reason) if return_reason else not reason


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _current_support() -> hardware.Support:
    if not torch.cuda.is_available():
        return hardware.Support(*["PyTorch finds no GPU"] * 3)
    return hardware.support(_current_gpu())


def is_fp8_available(return_reason: bool = False) -> Answer:
    """Returns whether `autocast` runs on FP8 tensor cores."""
    return _answer(_current_support().no_fp8, return_reason)


def _microscaling_problem() -> str:
    return _current_support().no_kernels or hardware.microscaled_gemm_problem(_current_gpu())


def is_fp8_block_scaling_available(return_reason: bool = False) -> Answer:
    """Returns whether block scaling runs on tensor cores: Hopper's own, or Blackwell's for MXFP8."""
    reason = _current_support().no_block_scaling
    return _answer(reason if reason and _microscaling_problem() else "", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> Answer:
    """Returns whether MXFP8 runs on tensor cores. Where it does not, it is emulated."""
    return _answer(_microscaling_problem(), return_reason)


def is_nvfp4_available(return_reason: bool = False) -> Answer:
    """Returns whether NVFP4 runs on tensor cores. Where it does not, it is emulated."""
    return _answer(_microscaling_problem(), return_reason)


def is_bf16_available(return_reason: bool = False) -> Answer:
    native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return _answer("" if native else "there is no GPU of compute capability 8.0 or more", return_reason)
