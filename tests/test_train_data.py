"""The batches of `ottava train`."""

import numpy as np
import pytest
import torch

from ottava._train.data import Arithmetic, Text
from ottava._train.settings import Settings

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
    data = text(tmp_path, content[:100], content[100:])
    assert set(rows(map(data.batch, range(200)))) == {content[start : start + 9] for start in range(225 - 8)}
    assert rows(data.validation_batches()) == [content[225:234], content[233:242], content[241:250]]


def test_the_shortest_text_has_one_window_for_each(tmp_path):
    data = text(tmp_path, b"123456789abcdefghi")
    assert set(rows([data.batch(0)])) == {b"123456789"}
    assert rows(data.validation_batches()) == [b"abcdefghi"]


def test_a_limited_validation_spans_the_held_out_text_and_ignores_the_seed(tmp_path):
    content = bytes(2250) + bytes(range(250))
    for seed in (0, 1):
        batches = text(tmp_path, content, batch=2, validation_batches=2, seed=seed).validation_batches()
        assert [batch[:, 0].tolist() for batch in batches] == [[0, 56], [120, 184]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1", "gb18030"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_bytes_reach_the_model_unchanged(tmp_path, encoding, newline):
    content = PROSE.replace("\n", newline).encode(encoding)
    data = text(tmp_path, content, batch=128)
    assert data.description.startswith(f"{len(content):,} bytes")
    assert all(row in content for row in rows([data.batch(0), *data.validation_batches()]))


def test_an_empty_file_among_others_is_skipped_aloud(tmp_path):
    notes = []
    data = text(tmp_path, PROSE.encode(), b"", note=notes.append)
    assert notes == [f"Skipping {tmp_path / '1.txt'}, which is empty."]
    assert data.sha256 == text(tmp_path, PROSE.encode()).sha256
