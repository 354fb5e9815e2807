"""Ottava's format: a safetensors blob whose metadata holds a name, a version and a checksum."""

import json
import zlib

import safetensors.torch

from .errors import ExtraStateError, parsing
from .scales import SavedScales, checked_scales

FORMAT = "ottava.scales"
VERSION = 1

_LENGTH_BYTES = 8  # A safetensors blob opens with the length of its JSON header.


def is_native(blob: bytes) -> bool:
    """Returns whether `blob` is in this format. The low bytes cannot tell, as they can equal a pickle's signature."""
    return blob[4 : _LENGTH_BYTES + 1] == b"\0\0\0\0{"


def write_native(scales: SavedScales) -> bytes:
    """Serializes CPU scales. The header is built here because safetensors does not promise an order for metadata."""
    entries, data = {}, b""
    for name, tensor in scales._asdict().items():
        start = len(data)
        data += tensor.numpy().astype("<f4").tobytes()
        entries[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, len(data)]}
    metadata = {"format": FORMAT, "version": str(VERSION), "crc32": _checksum(data)}
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header + data


def read_native(blob: bytes) -> SavedScales:
    """Reads what `write_native` wrote."""
    with parsing("safetensors data"):
        data_start = _LENGTH_BYTES + int.from_bytes(blob[:_LENGTH_BYTES], "little")
        metadata = json.loads(blob[_LENGTH_BYTES:data_start]).get("__metadata__", {})
        if metadata.get("format") != FORMAT:
            raise ExtraStateError("is safetensors data that Ottava did not write")
        version = int(metadata["version"])
        if version > VERSION:
            raise ExtraStateError(f"has format version {version}, newer than {VERSION}: upgrade Ottava to load it")
        if version < 1:
            raise ExtraStateError(f"is damaged: there is no format version {version}")
        if metadata["crc32"] != _checksum(blob[data_start:]):
            raise ExtraStateError("is damaged: its checksum does not match its data")
        return checked_scales(safetensors.torch.load(blob))


def _checksum(data: bytes) -> str:
    # A fixed width keeps the blob's size a function of the shapes, which loading in place relies on.
    return f"{zlib.crc32(data):08x}"
