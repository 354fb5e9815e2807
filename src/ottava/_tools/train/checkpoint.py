"""A run in one safetensors file: tensors and JSON, so that reading it cannot run code."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ottava._io.files import naming_if_too_large, require_content
from ottava._tools.train.history import History
from ottava._tools.train.settings import Settings, TrainError

_FORMAT = "ottava-train"
_VERSION = "1"
_TRAIN_LOSS = "history.train_loss"


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    files: Sequence[str]
    sha256: str | None
    history: History
    tensors: Mapping[str, Tensor]

    def write(self, path: Path) -> None:
        history = asdict(self.history)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        tensors[_TRAIN_LOSS] = torch.tensor(history.pop("train_loss"), dtype=torch.float32)
        metadata = {
            "format": _FORMAT,
            "format_version": _VERSION,
            "settings": json.dumps(asdict(self.settings)),
            "data": json.dumps({"files": list(self.files), "sha256": self.sha256}),
            "history": json.dumps(history),
        }
        metadata["crc32"] = _checksum(metadata, tensors)
        try:
            save_file(tensors, path, metadata)
        except SafetensorError as error:  # How it reports a full disk.
            raise OSError(str(error)) from error

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            require_content(path)
            with naming_if_too_large(path), safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise TrainError(f"{path} was not written by ottava train")
                if (version := metadata.get("format_version")) != _VERSION:
                    raise TrainError(
                        f"{path} has format version {version}, and this Ottava reads version {_VERSION}: upgrade Ottava"
                    )
                names = file.keys()
                tensors = {name: file.get_tensor(name) for name in names}
        except OSError as error:
            raise TrainError(f"cannot read {path}: {error.strerror or error}") from error
        except SafetensorError as error:
            raise damaged(path, error) from error
        except ValueError as error:
            raise TrainError(str(error)) from error
        try:
            return cls._parse(metadata, tensors)
        except (TrainError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise damaged(path, error) from error

    @classmethod
    def _parse(cls, metadata: Mapping[str, str], tensors: dict[str, Tensor]) -> "Checkpoint":
        if metadata["crc32"] != _checksum(metadata, tensors):
            raise ValueError("its checksum does not match its contents")
        data, measured = json.loads(metadata["data"]), json.loads(metadata["history"])
        history = History(
            train_loss=[float(loss) for loss in tensors.pop(_TRAIN_LOSS).tolist()],
            validation_loss={int(step): float(loss) for step, loss in measured["validation_loss"].items()},
            timed_tokens=int(measured["timed_tokens"]),
            timed_seconds=float(measured["timed_seconds"]),
            peak_memory_bytes=int(measured["peak_memory_bytes"]),
        )
        settings = Settings.from_plain(json.loads(metadata["settings"]))
        return cls(settings, [str(file) for file in data["files"]], data["sha256"], history, tensors)


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """safetensors has none of its own, and a damaged weight would train on as if nothing were wrong."""
    crc = zlib.crc32("".join(metadata[name] for name in ("settings", "data", "history")).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def damaged(path: Path, cause: Exception) -> TrainError:
    reason = f"bad or missing entry {cause}" if isinstance(cause, KeyError) else " ".join(str(cause).split())
    return TrainError(f"{path} is damaged: {reason[:200]}")
