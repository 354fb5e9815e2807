"""The batches of `ottava train`."""

import bz2
import gzip
import io
import lzma
import os
import random
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import DATA
from ottava._tools.train.data import Arithmetic, Text
from ottava._tools.train.settings import Settings, TrainError

PROSE = "Über allen Gipfeln\nist Ruh, à bientôt\n" * 20


def settings(**given):
    return Settings.new({"sequence": 8, "batch": 16, **given}, gpu=False)


def text(folder, *contents, note=pytest.fail, **given):
    files = [folder / f"{number}.txt" for number in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content)
    return Text(settings(**given), files, note)


def rows(batches):
    return [bytes(row) for row in torch.cat(list(batches)).tolist()]


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    data, again = Arithmetic(settings()), Arithmetic(settings(hidden=128, precision="fp32", steps=7))
    first = data.batch(0)
    assert torch.equal(data.batch(5), again.batch(5))
    assert torch.equal(first, again.batch(0))
    assert not torch.equal(first, data.batch(1))
    assert not torch.equal(first, Arithmetic(settings(seed=1)).batch(0))


def test_arithmetic_rows_have_one_stride_and_validation_rows_are_unseen():
    data = Arithmetic(settings())
    training, validation = set(rows(map(data.batch, range(600)))), set(rows(data.validation_batches()))
    assert not training & validation
    strides = {tuple(set(np.diff(np.frombuffer(row, np.uint8)).tolist())) for row in training | validation}
    assert strides == {(1,), (2,), (3,), (4,)}


def test_training_takes_every_window_before_the_last_tenth_and_validation_tiles_that_tenth(tmp_path):
    content = bytes(range(250))
    data = text(tmp_path, content[:100], content[100:], note=print)
    assert set(rows(map(data.batch, range(200)))) == {content[start : start + 9] for start in range(225 - 8)}
    assert rows(data.validation_batches()) == [content[225:234], content[233:242], content[241:250]]


def test_the_shortest_text_has_one_window_for_each(tmp_path):
    data = text(tmp_path, b"123456789abcdefghi")
    assert set(rows([data.batch(0)])) == {b"123456789"}
    assert rows(data.validation_batches()) == [b"abcdefghi"]


def test_a_limited_validation_spans_the_held_out_text_and_ignores_the_seed(tmp_path):
    content = bytes(2250) + bytes(range(250))
    for seed in (0, 1):
        batches = text(tmp_path, content, batch=2, validation_batches=2, seed=seed, note=print).validation_batches()
        assert [batch[:, 0].tolist() for batch in batches] == [[0, 56], [120, 184]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1", "gb18030"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_bytes_reach_the_model_unchanged(tmp_path, encoding, newline):
    content = PROSE.replace("\n", newline).encode(encoding)
    data = text(tmp_path, content, batch=128)
    assert data.description.startswith(f"{len(content):,} bytes")
    assert all(row in content for row in rows([data.batch(0), *data.validation_batches()]))


@pytest.mark.parametrize(
    ("prose", "encoding"),
    [
        *(
            ("吾輩は猫である。\u3000名前はまだ無い。\n", name)
            for name in ("utf-16-le", "utf-16-be", "iso2022_jp", "shift_jis")
        ),
        *(("счастливые семьи похожи\n", name) for name in ("utf-16-le", "utf-32-be", "koi8-r")),
        ("Four bytes a letter\n", "utf-32-le"),
        ("BZh, PK and PAR1 start other files\n", "ascii"),
        ("\x1b[31mred\x1b[0m\tb\bbold\f\n", "ascii"),
        ("Documents that a zero byte separates.\0", "ascii"),
        ("version https://git-lfs.github.com/spec/v1 is how a pointer starts\n", "ascii"),
    ],
)
def test_unusual_text_gets_no_note(tmp_path, prose, encoding):
    content = (prose * 1000).encode(encoding)
    assert text(tmp_path, content).description.startswith(f"{len(content):,} bytes")


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("book.txt", content)
    return buffer.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("book.txt")).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "Zstandard": lambda content: bytes.fromhex("28b52ffd0458210000626f6f6b635c09e8"),  # What zstd makes of "book".
    "zip": zipped,
}


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_compressed_file_is_refused_whatever_its_name(tmp_path, name):
    with pytest.raises(TrainError, match=rf"1.txt is compressed \({name}\)"):
        text(tmp_path, PROSE.encode(), COMPRESSORS[name](PROSE.encode()))


BINARY = {
    "random": random.Random(0).randbytes(5000),
    "zeros": bytes(5000),
    "floats": np.random.default_rng(0).normal(size=5000).astype(np.float32).tobytes(),
    "tokens": (np.random.default_rng(0).zipf(1.2, 5000) % 50_000).astype(np.uint16).tobytes(),
    "tar": tarred(PROSE.encode() * 100),
    "pdf": b"%PDF-1.4\n" + PROSE.encode(),
    "checkpoint": (DATA / "train_v1_fp8.safetensors").read_bytes(),
}


@pytest.mark.parametrize("name", BINARY)
def test_a_file_that_is_not_text_gets_a_note(tmp_path, name):
    notes = []
    text(tmp_path, PROSE.encode(), BINARY[name], BINARY[name], note=notes.append)
    (line,) = notes
    assert line.startswith(f"Training on the raw bytes of {tmp_path / '1.txt'}, which is ")
    assert line.endswith("not text, and 1 more like it.")


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
def test_a_pipe_is_read_until_there_is_no_room(tmp_path):
    def piped(room):
        reader, writer = os.pipe()
        with open(reader, "rb"):
            with open(writer, "wb") as file:
                file.write(PROSE.encode())
            return Text(settings(), [Path(f"/dev/fd/{reader}")], pytest.fail, room)

    assert piped(len(PROSE.encode())).sha256 == text(tmp_path, PROSE.encode()).sha256
    with pytest.raises(TrainError, match=r"/dev/fd/\d+ is too large for memory"):
        piped(len(PROSE.encode()) - 1)


def test_an_empty_file_among_others_is_skipped_aloud(tmp_path):
    notes = []
    data = text(tmp_path, PROSE.encode(), b"", note=notes.append)
    assert notes == [f"Skipping {tmp_path / '1.txt'}, which is empty."]
    assert data.sha256 == text(tmp_path, PROSE.encode()).sha256
