"""What Transformer Engine's submodules have and Ottava's own API does not: queries and initializers."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import cast

import torch

from ottava._core import torch_internals
from ottava._nn.checkpoint import settings_in_force
from ottava._nn.gemm_module import GemmModule as TransformerEngineBaseModule
from ottava._runtime import availability
from ottava._scaling.model_init import current_storage
from ottava._scaling.region import get_default_recipe as get_default_fp8_recipe
from ottava._weights.fp8_weight import Fp8Weight as QuantizedTensor
from ottava.recipe import Recipe
from ottava.recipe import _Range as _FormatHelper  # The pickles in Megatron's checkpoints name it.

__all__ = [
    "FP8GlobalStateManager",
    "QuantizedTensor",
    "TransformerEngineBaseModule",
    "_FormatHelper",
    "activation_recompute_forward",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "get_cudnn_version",
    "get_default_fp8_recipe",
    "get_device_compute_capability",
    "init_method_normal",
    "is_bf16_compatible",
    "prepare_te_modules_for_fsdp",
    "scaled_init_method_normal",
]

Support = tuple[bool, str]  # Whether the current GPU runs it, and why not.


def prepare_te_modules_for_fsdp(fsdp_root: torch.nn.Module) -> None:
    """Raises unless FSDP manages the model. Transformer Engine's modules must be told that, but Ottava's can see it."""
    if not any(map(torch_internals.is_fully_sharded, fsdp_root.modules())):
        raise ValueError("Wrap the model in FullyShardedDataParallel, or call fully_shard on it, first")


def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> AbstractContextManager[None]:
    """Returns the context for either pass of a trainer's own checkpoint.

    It has nothing to do, because a recompute finds its original by itself. See `_scaling/recompute.py`.
    """
    return nullcontext()


def check_fp8_support() -> Support:
    return cast(Support, availability.is_fp8_available(return_reason=True))


def check_fp8_block_scaling_support() -> Support:
    return cast(Support, availability.is_fp8_block_scaling_available(return_reason=True))


def check_mxfp8_support() -> Support:
    return cast(Support, availability.is_mxfp8_available(return_reason=True))


def check_nvfp4_support() -> Support:
    return cast(Support, availability.is_nvfp4_available(return_reason=True))


def is_bf16_compatible() -> bool:
    return bool(availability.is_bf16_available())


def get_device_compute_capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability()


def get_cudnn_version() -> tuple[int, int, int]:
    """Returns cuDNN's major, minor and patch version, or zeros if PyTorch has no cuDNN."""
    number = torch.backends.cudnn.version() or 0
    return number // 10000, number // 100 % 100, number % 100


def init_method_normal(sigma: float) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns an `init_method` that fills a weight from a normal distribution with mean 0 and deviation `sigma`."""
    return partial(torch.nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns `init_method_normal` with `sigma / sqrt(2 * num_layers)`, for the layers that add to the residual."""
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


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
        """Returns the region's recipe if FP8 is enabled, and otherwise the default one."""
        return settings_in_force().recipe or get_default_fp8_recipe()
