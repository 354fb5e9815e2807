"""Rebuilds FP32 tensors from the records of an inert pickle, without `torch.load`.

A pickled tensor is a view of a storage. Under `pickle.dumps` the storage is a nested file, which PyTorch would
load with no restriction. Under `torch.save` it is a member of the zip archive around the pickle.
"""

import io
import math
import zipfile
from typing import Any

import numpy as np
import torch

from .errors import ExtraStateError
from .unpickler import Call, Global, Reference, unpickle

_REBUILD_TENSOR = "torch._utils._rebuild_tensor_v2"
_LOAD_STORAGE = "torch.storage._load_from_bytes"
TENSOR_CALLS = frozenset({_REBUILD_TENSOR, _LOAD_STORAGE, "collections.OrderedDict"})

_NESTED_FILE_MAGIC = 0x1950A86A20F9469CFC6C


class Archive:
    """The members of a file written by `torch.save`."""

    SIGNATURE = b"PK\x03\x04"

    def __init__(self, blob: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(blob))
        self._root = self._zip.namelist()[0].partition("/")[0]
        if f"{self._root}/byteorder" in self._zip.namelist() and self.read("byteorder") != b"little":
            raise ExtraStateError("is damaged, or was saved on a big-endian machine")

    def read(self, name: str) -> bytes:
        member = self._zip.getinfo(f"{self._root}/{name}")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ExtraStateError("is a compressed archive, which torch.save does not write")
        return self._zip.read(member)


def rebuild_tensor(record: object, archive: Archive | None) -> torch.Tensor:
    """Returns the CPU tensor that `record` describes, whichever device it was saved from."""
    match record:
        case Call(name, (storage, int(offset), tuple(shape), tuple(strides), *_)) if name == _REBUILD_TENSOR:
            values = torch.from_numpy(np.frombuffer(_storage_bytes(storage, archive), "<f4").astype(np.float32))
            # as_strided checks the bounds, but would let a stride of 0 stretch a few bytes to any size.
            if len(shape) > 2 or math.prod(torch.Size(shape)) > len(values):
                raise ExtraStateError("is damaged: a tensor's shape does not fit its storage")
            return values.as_strided(shape, strides, offset)
    raise ExtraStateError("is damaged: a scale or history is not a tensor")


def _storage_bytes(storage: object, archive: Archive | None) -> bytes:
    match storage:
        case Call(name, (bytes(nested),)) if name == _LOAD_STORAGE:
            reference, data = _split_nested_file(nested)
            _, count = _describe(reference)
        case Reference() if archive is not None:
            key, count = _describe(storage)
            data = archive.read(f"data/{key}")
        case _:
            raise ExtraStateError("is damaged: a tensor has no storage")
    if len(data) != 4 * count:
        raise ExtraStateError(f"is damaged: a storage of {count} values has {len(data)} bytes")
    return data


def _split_nested_file(nested: bytes) -> tuple[Any, bytes]:
    """Returns the reference and the data of a storage in PyTorch's pre-zip format: five pickles, a count, the data."""
    stream = io.BytesIO(nested)
    magic, _version, _system, reference, _keys = (unpickle(stream, lambda _: False) for _ in range(5))
    if magic != _NESTED_FILE_MAGIC:
        raise ExtraStateError("is damaged: a storage lacks PyTorch's signature")
    stream.seek(8, io.SEEK_CUR)
    return reference, stream.read()


def _describe(reference: object) -> tuple[str, int]:
    """Returns the key and the number of values of an FP32 storage."""
    match reference:
        case Reference(("storage", Global("torch.FloatStorage"), str(key), _device, int(count), *_)):
            return key, count
    raise ExtraStateError("holds a scale or history that is not stored as torch.float32")
