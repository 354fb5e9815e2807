"""`ottava bench` on layers of experts, and its presets."""

import json

import pytest
from typer.testing import CliRunner

from ottava._tools.bench.settings import Preset, Work
from ottava._tools.cli import app

SMALL = "bench --device cpu --preset moe30b --hidden 32 --ffn 48 --batch 2 --sequence 16 --rounds 1 --seconds 0"


def test_every_rung_computes_the_same_experts(tmp_path):
    options = [
        *SMALL.split(),
        "--experts",
        "6",
        "--top-k",
        "2",
        "--layers",
        "2",
        "--peers",
        "torchao",
        "--out",
        str(tmp_path),
    ]
    result = CliRunner().invoke(app, options, catch_exceptions=False)
    assert result.exit_code == 0 and "2 of 6 experts" in result.output, result.output
    (work,) = json.loads((tmp_path / "bench.json").read_text())["works"]
    assert work["flops"] == 6 * 32 * 2 * 2 * 3 * 32 * 48 and work["rungs"].pop("torchao")["status"] == "unavailable"
    assert [0.03 < rung["error"] < 0.3 for rung in work["rungs"].values()] == [False, False, True, True]


@pytest.mark.parametrize(
    ("options", "words"), [("--experts 4", "--top-k must be from 1 to"), ("--experts 0", "--experts must")]
)
def test_bad_sizes(options, words):
    result = CliRunner().invoke(app, f"{SMALL} {options}".split())
    assert result.exit_code == 1 and words in result.output


@pytest.mark.parametrize(
    ("preset", "sizes"),
    [
        ("tutorial", (4096, 16384, 32, 32, 2048, 8, 1, "gpt", 0, 0)),
        ("llama8b", (4096, 14336, 32, 8, 4096, 4, 1, "llama", 0, 0)),
        ("gpt2048", (2048, 8192, 16, 16, 256, 32, 12, "gpt", 0, 0)),
        ("gpt768", (768, 3072, 12, 12, 256, 32, 4, "gpt", 0, 0)),
        ("moe30b", (2048, 768, 16, 16, 4096, 4, 1, "gpt", 128, 8)),
    ],
)
def test_presets(preset, sizes):
    assert tuple(vars(Work.new(Preset(preset), {})).values()) == sizes
