"""Reads a state dict from disk without running code from it."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ottava._core.formats import E4M3
from ottava._core.host import file_kinds, memory
from ottava._core.sizes import ceil_div
from ottava._weights.stored import SCALES

_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FOLDER = 0x10  # Among the attributes of a zip member.
_FRAMED = "Unsupported operand 149"  # How `torch.load` refuses the frames that pickles have from protocol 4 on.
_TE = "transformer_engine.pytorch"
_TE_E4M3 = 7  # In Transformer Engine's enumeration of dtypes.


def read_state_dict(path: Path) -> dict[str, Any]:
    """Raises FileNotFoundError, or ValueError if the file is not a sound state dict or is too large for memory."""
    if path.is_dir():
        found = next((path / name for name in _IN_A_FOLDER if (path / name).exists()), None)
        if found is None:
            raise FileNotFoundError(f"{path} has none of {', '.join(_IN_A_FOLDER)}")
        path = found
    if not path.name.endswith(".index.json"):
        return _read_file(path)
    require_content(path)
    with naming_if_too_large(path):
        shards = _shards(path)
    return {key: value for shard in shards for key, value in _read_file(shard).items()}


def require_content(path: Path) -> None:
    """Raises ValueError if the file is empty or is a Git LFS pointer."""
    if problem := file_kinds.without_content(file_kinds.read_head(path)):
        raise ValueError(f"{path} {problem}")


@contextmanager
def naming_if_too_large(path: Path) -> Iterator[None]:
    """Turns running out of memory into a ValueError that names the file which is being read."""
    try:
        yield
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        size = f": it has {memory.in_words(path.stat().st_size)}" if path.is_file() else ""
        raise ValueError(f"{path} is too large for memory{size}") from error


def _require_room(path: Path) -> None:
    if path.stat().st_size > memory.free_bytes():
        raise MemoryError


def _shards(index: Path) -> list[Path]:
    _require_room(index)
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        inside = all(Path(name).name == name for name in names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is damaged: it has no map from weights to files") from error
    if not inside:
        raise ValueError(f"{index} names a file outside its folder")
    return [index.parent / name for name in names]


def _read_file(path: Path) -> dict[str, Any]:
    require_content(path)
    with naming_if_too_large(path):
        return _load(path)


def _load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[5:] == b"\0\0\0{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)  # It maps the file, which may then exceed the free memory.
        _require_room(path)
        _check_sums(path)
        with torch.serialization.safe_globals(_STAND_INS):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle or archive can raise almost anything.
        if memory.is_out_of_memory(error):
            raise
        reason = " ".join(str(error).rpartition("WeightsUnpickler error:")[2].split())[:160]
        if reason.startswith(_FRAMED):
            raise ValueError(
                f"{path} appears to have a pickle_protocol above 3, which PyTorch cannot read safely. Save it again "
                "with the default protocol, or with safetensors"
            ) from error
        raise ValueError(f"{path} is damaged, or holds more than tensors: {reason!r}") from error
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise ValueError(f"{path} holds a {type(state).__name__} that is not a state dict")
    for key, value in list(state.items()):
        if isinstance(value, _TeWeight):
            state[key], state[key + SCALES] = value
    return state


def _check_sums(path: Path) -> None:
    """Checks the checksums that `torch.save` writes, unless it is told not to, and that `torch.load` never reads."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.external_attr & _FOLDER and member.file_size for member in archive.infolist()):
                raise ValueError("a part with data is marked as a folder")  # `torch.load` would leave it unread.
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"the checksum of {damaged} does not match")


class _TeWeight(NamedTuple):
    codes: Tensor
    inverse_scales: Tensor


class _Ignored:
    """Stands for an object that only Transformer Engine has use for."""

    def __setstate__(self, state: object) -> None:
        pass


def _codes(data: Tensor, fp8_dtype: int, shape: tuple[int, ...]) -> Tensor:
    if fp8_dtype != _TE_E4M3:
        raise ValueError("a weight is not E4M3")
    return data.view(E4M3).reshape(shape)


def _te_tensor(data: Tensor, fp8_dtype: int, scale: Tensor, dtype: Any, shape: tuple[int, ...], *_: Any) -> _TeWeight:
    return _TeWeight(_codes(data, fp8_dtype, shape), scale.reshape(1))


def _te_blocks(shape: tuple[int, ...], data: Tensor, scales: Tensor, *others: Any) -> _TeWeight:
    _, _, fp8_dtype, _, _, is_2d, *_ = others
    if not is_2d:
        raise ValueError("a weight is scaled by 1x128 blocks")
    return _TeWeight(_codes(data, fp8_dtype, shape), scales[:, : ceil_div(shape[1], 128)].contiguous())


def _te_dtype(number: int) -> int:
    return number


# What `torch.load` may build beyond tensors: TE 1.x's `_extra_state`, and the weights of `quantized_model_init`.
_STAND_INS: list[Any] = [
    io.BytesIO,
    (_te_tensor, f"{_TE}.tensor.float8_tensor._make_float8_tensor_in_reduce_ex"),
    (_te_blocks, f"{_TE}.tensor.float8_blockwise_tensor._make_float8_blockwise_tensor_in_reduce_ex"),
    (_Ignored, f"{_TE}.tensor.float8_blockwise_tensor.Float8BlockQuantizer"),
    (_te_dtype, f"{_TE}.constants.DType"),
]
