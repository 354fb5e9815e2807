"""What Transformer Engine's submodules have and Ottava's own API does not: other ways to ask the same questions."""

from typing import cast

import torch

from ottava import _availability
from ottava._nn.base import GemmModule as TransformerEngineBaseModule
from ottava._nn.checkpoint import settings_in_force
from ottava._scaling.region import get_default_recipe as get_default_fp8_recipe
from ottava._scaling.storage import current_storage
from ottava.recipe import Recipe

__all__ = [
    "FP8GlobalStateManager",
    "TransformerEngineBaseModule",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "get_cudnn_version",
    "get_default_fp8_recipe",
    "get_device_compute_capability",
    "is_bf16_compatible",
]

Support = tuple[bool, str]  # Whether the current GPU runs it, and why not.


def check_fp8_support() -> Support:
    return cast(Support, _availability.is_fp8_available(return_reason=True))


def check_fp8_block_scaling_support() -> Support:
    return cast(Support, _availability.is_fp8_block_scaling_available(return_reason=True))


def check_mxfp8_support() -> Support:
    return cast(Support, _availability.is_mxfp8_available(return_reason=True))


def check_nvfp4_support() -> Support:
    return cast(Support, _availability.is_nvfp4_available(return_reason=True))


def is_bf16_compatible() -> bool:
    return bool(_availability.is_bf16_available())


def get_device_compute_capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability()


def get_cudnn_version() -> tuple[int, int, int]:
    """Major, minor and patch. They are zeros if PyTorch has no cuDNN."""
    number = torch.backends.cudnn.version() or 0
    return number // 10000, number // 100 % 100, number % 100


class FP8GlobalStateManager:
    """Questions about the GPU and this thread's `autocast`. Ottava has no global state to manage."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        return settings_in_force().recipe is not None

    @staticmethod
    def is_fp8_calibration() -> bool:
        return settings_in_force().calibrating is not None

    @staticmethod
    def with_fp8_parameters() -> bool:
        return current_storage() is not None

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """The default recipe, unless FP8 is enabled."""
        return settings_in_force().recipe or get_default_fp8_recipe()
