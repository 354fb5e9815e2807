"""`ottava train`, killed again and again."""

import json
import random
import signal
import sys
from pathlib import Path

import pytest
import torch

from harness import training
from ottava._tools.train import folder
from ottava._tools.train.checkpoint import Checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")]

# Far more steps than the kills let it reach.
OPTIONS = (
    "--device cpu --hidden 16 --layers 1 --heads 2 --batch 4 --sequence 8 --steps 500 --dropout 0.1 "
    "--validate-every 3 --validation-batches 2 --precision fp8 --recipe delayed"
)
SAVED = Path("run", folder.CHECKPOINT)


def moments(draw, step):
    """Anywhere in Ottava's code, on any line that claims the folder or replaces a file, and inside a write."""
    return [
        (training.kill_at_line, draw.randint(1, 30_000), training.PACKAGE),
        (training.kill_at_line, draw.randint(1, 90), folder.__file__),
        (training.kill_at_line, draw.randint(1, 30_000), training.PACKAGE),
        (training.before_step, step + draw.randint(1, 3), training.kill_at_byte, draw.randint(1000, 100_000)),
    ]


def test_killed_at_twenty_random_moments_it_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw, steps, histories, half_written = random.Random(0), [0], [], 0
    for number in range(20):
        moment = moments(draw, steps[-1])[number % 4]
        ended = training.alone(f"{OPTIONS} --out run --resume --save-every 0", moment)
        assert ended.status == -signal.SIGKILL, ended.output
        half_written += any(path.stat().st_size for path in Path("run").glob(".ottava-*.partial/*"))
        if steps[-1] or SAVED.exists():
            histories.append(Checkpoint.read(SAVED).history)
            steps.append(histories[-1].step)
        if (metrics := Path("run", folder.METRICS)).exists():
            assert json.loads(metrics.read_text())["step"] <= steps[-1]
    assert steps == sorted(steps)
    assert len(set(steps)) >= 10
    assert half_written >= 5

    stop = training.signal_in_step, steps[-1] + 4, signal.SIGTERM
    for options in ("--resume --out run --device cpu", f"{OPTIONS} --out unbroken"):
        assert training.alone(options, stop).status == 143
    resumed, unbroken = Checkpoint.read(SAVED), Checkpoint.read(Path("unbroken", folder.CHECKPOINT))
    for history in (*histories, resumed.history):
        assert history.train_loss == unbroken.history.train_loss[: history.step]
    assert resumed.history.validation_loss == unbroken.history.validation_loss
    torch.testing.assert_close(resumed.tensors, unbroken.tensors, rtol=0, atol=0)
    assert {path.name for path in Path("run").iterdir()} == {folder.CHECKPOINT, folder.METRICS}
