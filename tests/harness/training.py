"""The commands in processes of their own, `ottava train` also as ranks, and faults to plant in them.

They are forked from a server that has imported PyTorch, which saves seconds each. The tests' own process would not do,
because it may have threads and a CUDA context.
"""

import itertools
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

import ottava
from ottava._tools.cli import app
from ottava._tools.train import checkpoint, folder, results
from ottava._tools.train.data import Data
from ottava._tools.train.trainer import Trainer

PACKAGE = Path(ottava.__file__).parent
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo")
PATIENCE = 240  # Seconds after which a process counts as hung.


class Ended(NamedTuple):
    status: int
    output: str


def command(line, fault=None, **environment):
    return _run(line, [environment], {0: fault})[0]


def alone(options, fault=None):
    return command(f"train {options}", fault)


def as_ranks(count, options, faults=None):
    """Start ranks as torchrun does, but end none of them when another fails. `faults` are by rank."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True, **LOOPBACK}
    ranks = [{**shared, "WORLD_SIZE": count, "RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    return _run(f"train {options}", ranks, faults or {})


def _run(line, environments, faults):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as logs:
        paths = [Path(logs, str(rank)) for rank in range(len(environments))]
        processes = [
            context.Process(target=_main, args=(line, environment, faults.get(rank), paths[rank]))
            for rank, environment in enumerate(environments)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + PATIENCE
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            ended = [Ended(process.exitcode, path.read_text()) for process, path in zip(processes, paths, strict=True)]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
    assert all(each.status is not None for each in ended), f"hung: {ended}"
    return ended


def _main(line, environment, fault, log):
    os.environ.update({name: str(value) for name, value in environment.items()})
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        os.environ.pop(name, None)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    results.can_plot = lambda: False  # A plot takes longer than these runs.
    if fault:
        function, *arguments = fault
        function(*arguments)
    app(line.split())


# A fault is a tuple of one of these functions and its arguments. It is called in the new process.


def several(*faults):
    for function, *arguments in faults:
        function(*arguments)


def before_step(number, action, *arguments):
    """Call `action` as step `number`, counted from 1, begins."""
    batch = Data.batch

    def acting(self, step):
        if step + 1 == number:
            action(*arguments)
        return batch(self, step)

    Data.batch = acting


def before_a_benchmark(action):
    """Call `action` as `ottava bench` begins to measure a width."""
    bench = sys.modules["ottava._tools.cli.bench"]
    climb = bench.climb
    bench.climb = lambda *arguments, **options: (action(), climb(*arguments, **options))[1]


def signal_in_step(number, *signals):
    before_step(number, several, *((signal.raise_signal, each) for each in signals))


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


def print_writes():
    write = folder.write_atomically
    folder.write_atomically = lambda path, how: (print("writing", path.name), write(path, how))


def give_each_rank_the_same_row():
    """Also prints this rank's part of each loss."""
    batch, step = Data.batch, Trainer.step

    def printing(self, *arguments):
        figures = step(self, *arguments)
        print("part", figures[0].item())
        return figures

    Data.batch = lambda self, step: (rows := batch(self, step))[:1].expand_as(rows)
    Trainer.step = printing


def kill_at_line(count, source):
    """SIGKILL once `count` lines have run in the files whose paths start with `source`."""
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(str(source)):
            return None
        if event == "line" and next(lines) == count:
            signal.raise_signal(signal.SIGKILL)
        return trace

    sys.settrace(trace)


def kill_at_byte(size):
    """SIGKILL with `size` bytes of the next checkpoint written. safetensors writes in one call, so cut it after."""
    save_file = checkpoint.save_file

    def cut_short(tensors, path, metadata):
        save_file(tensors, path, metadata)
        os.truncate(path, size)
        signal.raise_signal(signal.SIGKILL)

    checkpoint.save_file = cut_short


def fill_the_disk(room=10_000):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def limit_memory(spare):
    """Let the process grow by only `spare` bytes, as `ulimit -v` does."""
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + spare, size + spare))


def close_the_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


def fill_the_output():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def lose_the_terminal(step, controlling):
    """Print to a terminal that vanishes as `step` begins. Only a `controlling` terminal sends SIGHUP."""
    import fcntl
    import termios

    emulator, terminal = os.openpty()
    os.environ["TERM"] = "xterm"
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if controlling:
        os.setsid()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for descriptor in (1, 2):
        os.dup2(terminal, descriptor)
    before_step(step, os.close, emulator)
