"""Which architectures to build for."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ottava._runtime.packs.instances import PackError

SUPPORTED = (80, 86, 89, 90, 100, 120)
VARIABLES = ("OTTAVA_CUDA_ARCHS", "NVTE_CUDA_ARCHS", "TORCH_CUDA_ARCH_LIST")
_REAL = (30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, *SUPPORTED, 87, 88, 101, 103, 107, 110, 121)
_NUMBER = re.compile(r"(?:sm_?|compute_?)?([0-9]{1,2})\.?([0-9])[af]?(?:-real|-virtual)?")
_NAMES = {  # Those of CMake, and of TORCH_CUDA_ARCH_LIST.
    "all": SUPPORTED,
    "all-major": SUPPORTED,
    "maxwell": (50, 52),
    "pascal": (60, 61),
    "volta": (70,),
    "turing": (75,),
    "ampere": (80, 86),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 120),
}


class Choice(NamedTuple):
    capabilities: list[int]
    source: str  # What chose them.


def choose(option: str | None, recorded: Sequence[int] = ()) -> Choice:
    """A record holds kernels for its own architectures only, so those are its default."""
    if option is not None:
        return Choice(parse(option, "--arch"), "--arch")
    for name in VARIABLES:
        if text := os.environ.get(name, "").strip():
            return Choice(parse(text, name), name)
    if recorded:
        return Choice(sorted(set(recorded)), "the record")
    if present := _present():
        return Choice(present, "the GPUs here")
    return Choice(list(SUPPORTED), "all that Ottava supports")


def parse(text: str, source: str) -> list[int]:
    words = [word for word in re.split(r"[;,\s]+", text) if word]
    if not words:
        raise PackError(f"{source} names no architecture")
    return sorted({capability for word in words for capability in _meaning(word, source)})


def _meaning(word: str, source: str) -> Sequence[int]:
    plain = word.lower().removesuffix("+ptx")
    if plain == "native":
        if present := _present():
            return present
        raise PackError(f"{source} says native, and there is no GPU here")
    if plain in _NAMES:
        return _NAMES[plain]
    if (match := _NUMBER.fullmatch(plain)) and (capability := int(match[1] + match[2])) in _REAL:
        return [capability]
    raise PackError(f"{source} has {word!r}, which is not an NVIDIA architecture such as 90, 9.0 or sm_90a")


def _present() -> list[int]:
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    return sorted({10 * major + minor for major, minor in map(torch.cuda.get_device_capability, range(count))})
