"""`ottava train` in the test's own process, and what it leaves in its folder."""

import json
from pathlib import Path

from typer.testing import CliRunner

from ottava._tools.cli import app
from ottava._tools.train import folder, results

SMALL = "--device cpu --hidden 16 --layers 1 --heads 2 --batch 4 --sequence 8 --steps 6 --validation-batches 2"
BASELINE = f"{SMALL} --baseline"
PROSE = b"The quick brown fox jumps over the lazy dog.\n" * 20
SAVED = Path("run", folder.CHECKPOINT)


def enter_workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(results, "can_plot", lambda: False)  # A plot takes longer than these runs.
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    Path("prose.txt").write_bytes(PROSE)


def train(options, *verbatim, status=0):
    result = CliRunner().invoke(app, ["train", *options.split(), *verbatim], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def error(options, *verbatim):
    """The line that a refused command prints, which must be all that it prints."""
    (line,) = train(options, *verbatim, status=1).splitlines()
    assert line.startswith("error: ")
    return line


def metrics(out="run"):
    return json.loads(Path(out, folder.METRICS).read_text())


def losses(out="run"):
    return metrics(out)["train"], metrics(out)["validation"]


def contents(out="run"):
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}
