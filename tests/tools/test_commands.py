"""What all the commands do with an output that is closed or full, and with files that they cannot use."""

import json
import os
import signal
import struct
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import ottava
from harness import DATA, training
from ottava._core.host import memory
from ottava._runtime.packs import archive, cache
from ottava._tools import doctor
from ottava._tools.cli import app
from ottava._tools.cli.terminal import as_text
from ottava._tools.train import folder
from ottava._tools.train.checkpoint import Checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, /proc and terminals")

SAVED = Path("run", folder.CHECKPOINT)
TRAIN = (
    "--device cpu --hidden 16 --layers 1 --heads 2 --batch 4 --sequence 8 --steps 6 --baseline --precision fp32 "
    "--validate-every 3 --validation-batches 1"
)
BENCH = "bench --device cpu --hidden 32 --heads 2 --layers 1 --batch 2 --sequence 8 --rounds 1 --seconds 0.001"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d7a' * 16}\nsize 12345\n".encode()
NO_SPACE = "error: cannot write to standard output: No space left on device"
COMMANDS = [
    "--help",
    "--version",
    "generate model --device cpu",
    "inspect model",
    "inspect model --json",
    "doctor",
    "kernels list",
    BENCH,
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTTAVA_CACHE_DIR", str(tmp_path / "cache"))
    Path("model").write_bytes((DATA / "train_v1_fp8.safetensors").read_bytes())


def error(command):
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def step():
    return Checkpoint.read(SAVED).history.step


# A closed or full output


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_output_gets_one_line(command):
    assert training.command(command, (training.fill_the_output,)) == (1, NO_SPACE + "\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_closed_output_ends_a_command_quietly(command):
    assert training.command(command, (training.close_the_pipe,)) == (141, "")


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [(training.close_the_pipe, 141, "Broken pipe"), (training.fill_the_output, 1, "No space left on device")],
)
def test_training_saves_when_it_loses_its_output(ranks, fault, status, reason):
    options, fault = f"{TRAIN} --out run", (training.before_step, 2, fault)
    ended = training.as_ranks(ranks, options, {0: fault}) if ranks else [training.alone(options, fault)]
    assert [each.status for each in ended] == [status] * len(ended)
    (line,) = (line for each in ended for line in each.output.splitlines() if "rror" in line)
    assert line.startswith(f"error: cannot write to standard output: {reason}. The run is saved in run. Stopped at")
    assert step() == 3  # The first step after which it prints.


def test_a_run_whose_output_was_never_open_can_be_resumed():
    assert training.alone(f"{TRAIN} --out run", (training.close_the_pipe,)).status == 141
    assert step() == 0
    for options in ("--resume --out run --device cpu", f"{TRAIN} --out unbroken"):
        assert training.alone(options).status == 0
    resumed, unbroken = (Checkpoint.read(Path(out, folder.CHECKPOINT)) for out in ("run", "unbroken"))
    torch.testing.assert_close(resumed.tensors, unbroken.tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("controlling", "status", "steps"), [(True, 129, {2}), (False, 141, {2, 3})])
def test_training_saves_when_its_terminal_vanishes(controlling, status, steps):
    assert training.alone(f"{TRAIN} --out run", (training.lose_the_terminal, 2, controlling)).status == status
    assert step() in steps


@pytest.mark.parametrize(
    ("handler", "signals", "status", "steps"),
    [
        (signal.SIG_DFL, [signal.SIGHUP, signal.SIGHUP], 129, 2),
        (signal.SIG_DFL, [signal.SIGTERM, signal.SIGHUP], 143, 2),
        (signal.SIG_DFL, [signal.SIGHUP, signal.SIGTERM], 129, 2),
        (signal.SIG_IGN, [signal.SIGHUP], 0, 6),
    ],
    ids=["twice", "after sigterm", "before sigterm", "nohup"],
)
def test_a_hangup_saves_unless_it_was_ignored(handler, signals, status, steps):
    fault = training.several, (signal.signal, signal.SIGHUP, handler), (training.signal_in_step, 2, *signals)
    assert training.alone(f"{TRAIN} --out run", fault).status == status
    assert step() == steps


def test_a_hangup_of_one_rank_saves_for_all():
    fault = (
        training.several,
        (signal.signal, signal.SIGHUP, signal.SIG_DFL),
        (training.signal_in_step, 2, signal.SIGHUP),
    )
    assert [each.status for each in training.as_ranks(2, f"{TRAIN} --out run", {1: fault})] == [129, 129]
    assert step() == 2


def test_a_benchmark_keeps_what_it_measured_when_it_loses_its_output():
    ended = training.command(f"{BENCH} --sweep 32,64", (training.before_a_benchmark, training.close_the_pipe))
    assert ended.status == 141
    assert len(json.loads(Path("runs/bench/bench.json").read_text())["works"]) == 1


def test_inspect_draws_its_plot_though_its_output_is_closed():
    pytest.importorskip("matplotlib")
    assert training.command("inspect model --plot amax.png", (training.close_the_pipe,)).status == 141
    assert Path("amax.png").read_bytes().startswith(b"\x89PNG")


def test_clearing_kernels_is_not_left_half_done_by_a_full_output():
    entry = cache.folder() / f"{'0' * 64}.pack"
    entry.parent.mkdir(parents=True)
    entry.touch()
    ended = training.command("kernels clear", (training.fill_the_output,), OTTAVA_CACHE_DIR="cache")
    assert ended == (1, NO_SPACE + "\n")
    assert not entry.exists()


# Files that cannot be used


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (POINTER, "git lfs pull"), (POINTER.replace(b"\n", b"\r\n"), "is a Git LFS pointer")],
    ids=["empty", "pointer", "pointer with crlf"],
)
@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"train {TRAIN} book.txt", "book.txt"),
        ("train --resume --out run --device cpu", SAVED),
        ("generate run", SAVED),
        ("inspect run", SAVED),
        ("inspect model.pt", "model.pt"),
        ("inspect run", "run/model.safetensors.index.json"),
        ("inspect sharded", "sharded/shard.safetensors"),
        ("kernels install my.pack", "my.pack"),
        ("kernels build --recorded record", "record"),
    ],
)
def test_a_file_without_content_is_named_as_such(command, name, content, message):
    for each in ("run", "sharded"):
        Path(each).mkdir()
    Path("sharded/model.safetensors.index.json").write_text('{"weight_map": {"weight": "shard.safetensors"}}')
    Path(name).write_bytes(content)
    line = error(command)
    assert str(name) in line
    assert message in line


@pytest.mark.parametrize(("content", "message"), [(b"", "it is empty"), (POINTER, "it is a Git LFS pointer")])
def test_a_pack_without_content_is_passed_over_with_the_reason(monkeypatch, content, message):
    Path("my.pack").write_bytes(content)
    monkeypatch.setenv("OTTAVA_KERNELS", "my.pack")
    assert message in CliRunner().invoke(app, "kernels list").stdout
    assert message in "".join(doctor.packs().values())


def test_load_checkpoint_names_a_pointer_too():
    Path("model.safetensors").write_bytes(POINTER)
    with pytest.raises(ValueError, match=r"model\.safetensors is a Git LFS pointer"):
        ottava.load_checkpoint(torch.nn.Linear(1, 1), ".")


def sparse(name, size, head=b""):
    Path(name).write_bytes(head)
    os.truncate(name, len(head) + size)


@pytest.mark.parametrize("spare", [2**29, 3 * 2**30], ids=["no room to map it", "room to map it once"])
@pytest.mark.parametrize(
    "command", ["train --resume --out run --device cpu", "generate run --device cpu", "inspect run"]
)
def test_a_checkpoint_too_large_for_memory_is_named(command, spare):
    size = 2**31
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"format": "ottava-train", "format_version": "1"}, "x": tensor}).encode()
    SAVED.parent.mkdir()
    sparse(SAVED, size, struct.pack("<Q", len(header)) + header)
    ended = training.command(command, (training.limit_memory, spare))
    assert ended.status == 1
    (line,) = ended.output.splitlines()
    assert line.startswith("error: run")
    assert "is too large for memory" in line


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors.index.json"])
def test_a_file_that_would_be_read_whole_is_refused_before_memory_runs_out(name):
    sparse(name, 2**42, b"PK\x03\x04")
    assert error(f"inspect {name}") == f"error: {name} is too large for memory: it has 4,096.0 GiB"


def test_an_oversized_pack_is_refused():
    sparse("my.pack", archive.MOST_BYTES + 1)
    assert "my.pack is not installed: it is oversized" in error("kernels install my.pack")


def test_a_pack_that_fills_the_disk_names_where_it_was_going():
    Path("my.pack").write_bytes((DATA / "kernels_v1.pack").read_bytes())
    ended = training.command("kernels install my.pack", (training.fill_the_disk, 400), OTTAVA_CACHE_DIR="cache")
    assert ended == (1, "error: my.pack is not installed: cannot write cache/packs: File too large\n")


def test_a_corpus_too_large_for_memory_is_named():
    sparse("book.txt", 2**42)
    assert "error: book.txt is too large for memory: it has 4,096.0 GiB" in error(f"train {TRAIN} book.txt")
    sparse("book.txt", 2**29)
    ended = training.alone(f"{TRAIN} book.txt book.txt book.txt", (training.limit_memory, 2**30))
    assert ended.status == 1
    assert ended.output.startswith("error: the text of the 3 files is too large for memory: it has 1.5 GiB")


def test_a_corpus_that_leaves_no_room_to_train_is_named():
    sparse("book.txt", 960 * 2**20)
    ended = training.alone(f"{TRAIN} book.txt", (training.limit_memory, 2**30))
    assert ended.status == 1
    assert ended.output.startswith("error: book.txt is too large for memory: it has 960.0 MiB")


def test_free_memory_respects_a_container_and_is_shared_among_ranks(monkeypatch):
    Path("meminfo").write_text("MemTotal: 9000 kB\nMemAvailable:    8000 kB\nSwapFree: 0 kB\n")
    Path("status").write_text("RssAnon:\t 100 kB\n")
    Path("limit").write_text("max\n")
    monkeypatch.setattr(memory, "_MEMINFO", Path("meminfo"))
    monkeypatch.setattr(memory, "_STATUS", Path("status"))
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [Path("missing"), Path("limit")])
    assert (memory.free_bytes(), memory.free_bytes(4)) == (8000 * 1024, 2000 * 1024)
    Path("limit").write_text(f"{1000 * 1024}\n")
    assert (memory.free_bytes(), memory.free_bytes(4)) == (900 * 1024, 150 * 1024)


# Text


@pytest.mark.parametrize(
    "text",
    [
        "prix\u00a0: 1\u202f000\u2009€",
        "今日は\u3000晴れ",
        "می\u200cکشم \u200f\u202bکتب\u202c",
        "👩\u200d👩\u200d👧 ❤\ufe0f \U0001fae9 🏴\U000e0067\U000e007f",
        "\ufeffsoft\u00adhyphen\t\ue000\u2028\n",
    ],
)
def test_only_control_codes_are_escaped(text):
    assert as_text(text, "utf-8") == text
    assert as_text(f"\0\x1b[2J{text}\r\b\x7f\x9b", "utf-8") == rf"\x00\x1b[2J{text}\r\x08\x7f\x9b"
    assert CliRunner().invoke(app, ["generate", "model", "--tokens", "0", "--prompt", text]).stdout == text + "\n"


def test_inspect_leaves_the_name_of_a_layer_as_it_is():
    name = "層\u3000می\u200cکشم.weight"
    torch.save({name: torch.full((2, 2), torch.inf)}, "model.pt")
    assert f"{name} holds infinity" in CliRunner().invoke(app, "inspect model.pt").stdout


def test_a_file_name_keeps_its_spaces_and_stays_on_one_line():
    assert "cannot read a\u3000b\u200c\\u2028\\u202e\\n:" in error(["generate", "a\u3000b\u200c\u2028\u202e\n"])
