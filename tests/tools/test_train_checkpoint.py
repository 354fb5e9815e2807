"""The checkpoint of `ottava train`: old ones, damaged ones, and a save that fails."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from harness import DATA
from harness.train_command import (
    BASELINE,
    SAVED,
    contents,
    enter_workplace,
    error,
    metrics,
    train,
)
from ottava._tools.train import checkpoint
from ottava._tools.train.checkpoint import Checkpoint


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    enter_workplace(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("name", "expected"), [("baseline", [2.8490, 1.8095, 1.5027]), ("fp8", [2.8476, 1.8096, 1.5032])]
)
def test_a_version_1_checkpoint_opens_and_resumes(name, expected):
    """Each file is a run on `PROSE`, stopped halfway. Never write one again: a new format adds a file of its own."""
    SAVED.parent.mkdir()
    shutil.copyfile(DATA / f"train_v1_{name}.safetensors", SAVED)
    recorded = load_file(SAVED)["history.train_loss"].tolist()
    assert "Resuming run at step 30 of 60" in train("--resume --out run --device cpu")
    assert metrics()["train"]["loss"][:30] == recorded
    assert metrics()["validation"]["loss"] == pytest.approx(expected, rel=0.02)  # CPUs differ in their rounding.


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def half_written(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train(f"{BASELINE} --out run")
    before = contents()
    monkeypatch.setattr(checkpoint, "save_file", half_written)
    assert f"cannot write {SAVED}: No space left" in train("--resume --out run --steps 7 --device cpu", status=1)
    assert contents() == before


def with_metadata(**changes):
    with safe_open(SAVED, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(SAVED).items()}
    save_file(tensors, SAVED, {**metadata, **changes})


def without_tensor(name):
    saved = Checkpoint.read(SAVED)
    del saved.tensors[name]
    saved.write(Path("changed"))
    Path("changed").replace(SAVED)


def flip_a_bit():
    content = bytearray(SAVED.read_bytes())
    content[-1000] ^= 1
    SAVED.write_bytes(content)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


DAMAGE = {
    "empty": (lambda: SAVED.write_bytes(b""), "is empty"),
    "cut": (lambda: SAVED.write_bytes(SAVED.read_bytes()[:-1]), "is damaged"),
    "bit": (flip_a_bit, "checksum does not match"),
    "settings": (lambda: with_metadata(settings="{}"), "checksum does not match"),
    "pickle": (lambda: torch.save(Payload(), SAVED), "is damaged"),
    "foreign": (lambda: save_file({"x": torch.ones(1)}, SAVED), "not written by ottava train"),
    "newer": (lambda: with_metadata(format_version="2"), "version 2, and this Ottava reads version 1: upgrade"),
    "weight": (lambda: without_tensor("model.head.weight"), "head.weight"),
    "moment": (lambda: without_tensor("exp_avg.head.weight"), "exp_avg.head.weight"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_gets_one_line_and_is_left_alone(damage):
    spoil, message = DAMAGE[damage]
    train(f"{BASELINE} --out run")
    spoil()
    before = contents()
    assert message in error("--resume --out run --device cpu")
    assert contents() == before
    assert not Path("ran").exists()
