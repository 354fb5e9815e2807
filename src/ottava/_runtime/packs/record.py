"""The instances that a run used, one line of JSON for each, in the file that `OTTAVA_RECORD_KERNELS` names."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ottava._runtime.packs import archive
from ottava._runtime.packs.instances import Instance, PackError, Toolchain, toolchain

_FORMAT = 1
# Triton evaluates a descriptor's layout as Python, so only one call with literal arguments may pass.
_LAYOUT = r"NVMMASharedLayout\((?:\w+=(?:\d+|True|False|None|\[\])(?:, )?)*\)"
_KIND = re.compile(rf"=[\w .-]*|\*?\w+(?::16)?|tensordesc<\w+\[\d+(?:, \d+)*\](?:,{_LAYOUT})?>", re.ASCII)
_FIELD = re.compile(r"[A-Za-z]\w*", re.ASCII)


def note(instance: Instance) -> None:
    if name := os.environ.get("OTTAVA_RECORD_KERNELS"):
        line = json.dumps({"format": _FORMAT, **toolchain()._asdict(), **instance._asdict()}) + "\n"
        try:
            with open(name, "ab", buffering=0) as file:  # One write at the end of the file, so that ranks can share it.
                file.write(line.encode())
        except OSError as error:
            error.add_note("This is the file that OTTAVA_RECORD_KERNELS names.")
            raise


def read(path: Path) -> list[Instance]:
    try:
        return [_instance(number, line) for number, line in enumerate(archive.read_bytes(path).splitlines(), 1)]
    except PackError as error:
        raise PackError(f"the record {path} is refused, because {error}") from error


def _instance(number: int, line: bytes) -> Instance:
    try:
        fields = json.loads(line)
        if fields["format"] != _FORMAT:
            raise PackError(f"it has format {fields['format']}, and this version of Ottava reads format {_FORMAT}")
        if difference := Toolchain(*(fields[name] for name in Toolchain._fields)).difference(toolchain()):
            raise PackError(f"{difference}: remove it, and record the run again")
        instance = Instance(*(fields[name] for name in Instance._fields))
        if list(map(type, instance)) != [str, int, dict, list]:
            raise TypeError("a field has the wrong type")
        if not all(isinstance(value, int) for value in instance.options.values()) or not _is_kind(instance.kinds):
            raise ValueError("an option or an argument is of no known kind")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise PackError(f"line {number} is not a kernel ({type(error).__name__}: {error})") from error
    return instance


def _is_kind(kind: Any) -> bool:
    if isinstance(kind, dict):
        return all(map(_FIELD.fullmatch, kind)) and all(map(_is_kind, kind.values()))
    if isinstance(kind, list):
        return all(map(_is_kind, kind))
    return bool(_KIND.fullmatch(kind)) if isinstance(kind, str) else kind is None or isinstance(kind, int)
