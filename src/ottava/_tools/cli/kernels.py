"""`ottava kernels`: its options and what it prints."""

import hashlib
import os
import re
import shlex
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ottava._runtime.packs import archive, cache, download, files, installed
from ottava._runtime.packs.instances import PackError, toolchain
from ottava._tools.build import jobs as job_count
from ottava._tools.build import order, workers
from ottava._tools.build.order import Weights
from ottava._tools.build.workers import Built
from ottava._tools.cli import output
from ottava._tools.cli.terminal import option, say
from ottava._tools.train.settings import Memory, Precision, Preset, Recipe, Settings

app = typer.Typer(no_args_is_help=True, help="Compile kernels ahead of time, and manage the packs that hold them.")

_MODEL, _BUILD = "Model", "Build"
_SETTINGS = ("preset", "hidden", "heads", "ffn", "dropout", "precision", "recipe", "memory")
_OUT = Path("ottava-kernels.pack")
_SLOWEST = 5


@contextmanager
def _reporting_errors() -> Iterator[Console]:
    try:
        yield Console()
    except (PackError, OSError) as error:
        for line in f"error: {error}".splitlines():
            say(Console(stderr=True), line, "red")
        raise typer.Exit(1) from None


@app.command()
def build(
    context: typer.Context,
    preset: Annotated[Preset | None, option(_MODEL, "Sizes, as in ottava train.", Preset.GPT768)] = None,
    hidden: Annotated[int | None, option(_MODEL, "Width of the model.")] = None,
    heads: Annotated[int | None, option(_MODEL, "Number of attention heads.")] = None,
    ffn: Annotated[int | None, option(_MODEL, "Width of the MLP.", "4 x hidden")] = None,
    dropout: Annotated[float | None, option(_MODEL, "Any rate above 0 serves for all.", Settings.dropout)] = None,
    precision: Annotated[Precision | None, option(_MODEL, "Precision of the GEMMs.", Settings.precision)] = None,
    recipe: Annotated[Recipe | None, option(_MODEL, "How FP8 scales are chosen.", Settings.recipe)] = None,
    memory: Annotated[Memory | None, option(_MODEL, "lean keeps less for backward.", Settings.memory)] = None,
    weights: Annotated[
        list[Weights] | None, option(_MODEL, "fp32 under torch.autocast, as in ottava train, or plain bf16.", "fp32")
    ] = None,
    recorded: Annotated[
        list[Path] | None, option(_MODEL, "In place of a model, a file that OTTAVA_RECORD_KERNELS named. Repeatable.")
    ] = None,
    arch: Annotated[
        str | None, option(_BUILD, 'Architectures, such as "80;90".', "the environment's, the GPUs here, or all")
    ] = None,
    jobs: Annotated[
        int | None, option(_BUILD, "Compilers at once.", "the environment's, or what cores and memory allow")
    ] = None,
    debug: Annotated[bool, option(_BUILD, "Keep line information, for a profiler.", False, "--debug")] = False,
    out: Annotated[Path, option(_BUILD, "The pack to write.", _OUT)] = _OUT,
) -> None:
    """Compile the kernels that a model needs into one pack. It needs no GPU."""
    given = {name: value for name in _SETTINGS if (value := context.params[name]) is not None}
    start = time.perf_counter()
    with _reporting_errors() as console:
        if recorded and (given or weights):
            raise PackError(f"--recorded says what to build, so --{next(iter(given), 'weights')} cannot be given too")
        count, note = job_count.choose(jobs), partial(say, console)
        _require_writable(out)
        model, instances = (
            order.for_records(recorded, arch, note) if recorded else order.for_model(given, weights or [], arch, note)
        )
        built = _with_progress(console, workers.build(instances, count, debug), len(instances))
        data = archive.encode(archive.Pack(toolchain(), model, debug, {b.instance.key: b.compiled for b in built}))
        with _writing(out):
            files.write_atomically(out, data)
        _report(console, built)
        compiled = sum(one.seconds is not None for one in built)
        say(
            console,
            f"Compiled {compiled} of {len(built)} instances in {time.perf_counter() - start:.1f} s; jobs: {count}.",
        )
        say(console, f"Wrote {out}: {_size(len(data))}, SHA-256 {hashlib.sha256(data).hexdigest()}", "bold")
        say(console, f"To use it: ottava kernels install {shlex.quote(str(out))}")


def _require_writable(out: Path) -> None:
    """Found now, and not after minutes of compiling."""
    if out.exists() and not out.is_file():
        raise PackError(f"--out must name a file, and {out} is not one")
    with _writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Names `path` in the error if it cannot be written. The error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise PackError(f"cannot write {path}: {error.strerror or error}") from error


def _with_progress(console: Console, results: Iterator[Built], total: int) -> list[Built]:
    columns = TextColumn("Compiling"), BarColumn(30), MofNCompleteColumn(), TimeElapsedColumn()
    built: list[Built] = []
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)
        for one in results:
            built.append(one)
            progress.advance(task)
            if not console.is_terminal and one.seconds is not None and len(built) % 10 == 0:  # A log gets no bar.
                say(console, f"{len(built)}/{total}")
    return built


def _report(console: Console, built: Sequence[Built]) -> None:
    groups: dict[int, dict[str, list[Built]]] = defaultdict(lambda: defaultdict(list))
    for one in built:
        groups[one.instance.capability][one.instance.kernel].append(one)
    for capability, kernels in sorted(groups.items()):
        say(console, "")
        say(console, f"{f'sm_{capability}':<32}{'Instances':>10}{'Cached':>8}{'Seconds':>9}{'Code':>11}", "bold")
        every = [one for one in built if one.instance.capability == capability]
        for name, group in [*sorted(kernels.items()), ("total", every)]:
            cached, seconds = sum(one.seconds is None for one in group), sum(one.seconds or 0 for one in group)
            size = _size(sum(map(len, {one.compiled.cubin for one in group})))
            say(console, f"  {name:<30}{len(group):>10}{cached:>8}{seconds:>9.1f}{size:>11}")
    if slowest := sorted((one for one in built if one.seconds), key=lambda one: -(one.seconds or 0))[:_SLOWEST]:
        say(console, "")
        say(console, "Slowest compilations", "bold")
        for instance, _, taken in slowest:
            say(console, f"  {taken:5.1f} s  sm_{instance.capability:<4}{instance.kernel} {instance.key[:8]}")
    say(console, "")


def _size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.0f} KB"


@app.command()
def install(
    source: Annotated[str, typer.Argument(metavar="PATH|URL", help="A pack.", show_default=False)],
    sha256: Annotated[str | None, typer.Option(help="The digest that the pack must have.")] = None,
) -> None:
    """Check a pack and keep a copy, which every later run uses."""
    with _reporting_errors() as console:
        if sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
            raise PackError("--sha256 must be 64 hexadecimal digits")
        remote = download.is_url(source)
        try:
            data = download.fetch(source, partial(say, console)) if remote else archive.read_bytes(Path(source))
            archive.require_content(data)  # Before the digest, which a pointer would fail without saying why.
            if sha256 is not None and (found := hashlib.sha256(data).hexdigest()) != sha256.lower():
                raise PackError(f"its SHA-256 is {found}, and not {sha256}")
            with _writing(installed.folder()):
                pack = installed.install(data)
        except PackError as error:
            raise PackError(f"{download.shown(source) if remote else source} is not installed: {error}") from error
        _show(console, pack, "Installed ")


@app.command("list")
def list_packs() -> None:
    """Show the packs that a run would look in, and the size of the cache."""
    with _reporting_errors() as console:
        packs = installed.search()
        for found in packs:
            _show(console, found)
        if not packs:
            say(console, "No pack is installed, and OTTAVA_KERNELS names none. Kernels compile on first use.")
        entries = files.packs_in(cache.folder())
        size = _size(sum(map(os.path.getsize, entries)))
        say(console, f"Cache: {len(entries)} instances, {size}, in {cache.folder()}")


def _show(console: Console, found: installed.Found, prefix: str = "") -> None:
    say(console, f"{prefix}{found.path}", "bold")
    if pack := found.pack:
        lines = ", with line information" if pack.debug else ""
        say(console, f"  {pack.model}")
        say(console, f"  {len(pack.instances)} instances for {installed.architectures(pack)}{lines}")
        say(console, f"  Ottava {pack.toolchain.ottava}, Triton {pack.toolchain.triton}")
    if problem := found.problem():
        say(console, f"  Passed over here, because {problem}.", "yellow")


@app.command()
def clear(
    only_packs: Annotated[bool, typer.Option("--packs", help="Remove only the installed packs.")] = False,
    only_cache: Annotated[bool, typer.Option("--cache", help="Remove only the cache.")] = False,
) -> None:
    """Remove the installed packs and the cache. What OTTAVA_KERNELS names is left alone."""
    with output.deferring_failure(), _reporting_errors() as console:
        if only_packs or not only_cache:
            say(console, f"Installed packs removed: {files.clear(installed.folder())}")
        if only_cache or not only_packs:
            say(console, f"Cached instances removed: {files.clear(cache.folder())}")
