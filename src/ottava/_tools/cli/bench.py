"""`ottava bench`: its options and what it prints."""

import os
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ottava._tools.bench import context, table
from ottava._tools.bench.chart import write_chart
from ottava._tools.bench.ladder import climb
from ottava._tools.bench.results import Ladder, is_our_json, write_json
from ottava._tools.bench.settings import PEERS, BenchError, Preset, Settings, Style, Work, parse_peers
from ottava._tools.cli import output
from ottava._tools.cli.terminal import option, say, say_error
from ottava._tools.train import folder, machine, results
from ottava._tools.train.settings import Memory, Recipe, TrainError

JSON, CHART = "bench.json", "bench.png"
_OUT = Path("runs", "bench")
_SIZE, _RUNGS, _RUN = "Size", "Rungs", "Run"


def bench(
    command: typer.Context,
    preset: Annotated[Preset | None, option(_SIZE, "All the sizes.", "tutorial on a GPU, tiny on a CPU")] = None,
    hidden: Annotated[int | None, option(_SIZE, "Width of a layer.")] = None,
    ffn: Annotated[int | None, option(_SIZE, "Width of the MLP.", "in the preset's ratio to --hidden")] = None,
    heads: Annotated[int | None, option(_SIZE, "Number of attention heads.")] = None,
    kv_heads: Annotated[int | None, option(_SIZE, "Key and value heads, in the llama style.")] = None,
    layers: Annotated[int | None, option(_SIZE, "Number of layers.")] = None,
    batch: Annotated[int | None, option(_SIZE, "Sequences in a step.")] = None,
    sequence: Annotated[int | None, option(_SIZE, "Tokens in a sequence.")] = None,
    style: Annotated[Style | None, option(_SIZE, "llama: RMSNorm, SwiGLU, rotary embedding, no biases.")] = None,
    experts: Annotated[int | None, option(_SIZE, "Makes a layer this many SwiGLU experts, with no attention.")] = None,
    top_k: Annotated[int | None, option(_SIZE, "Experts that each token visits.")] = None,
    sweep: Annotated[str | None, option(_SIZE, "Widths to scale the layer to, such as 512,1024,2048,4096.")] = None,
    recipe: Annotated[Recipe, option(_RUNGS, "How FP8 scales are chosen.", Settings.recipe)] = Settings.recipe,
    memory: Annotated[Memory, option(_RUNGS, "lean keeps less for backward.", Settings.memory)] = Settings.memory,
    peers: Annotated[
        str | None, option(_RUNGS, f"all, none, or any of {','.join(PEERS)}.", "all on a GPU, none on a CPU")
    ] = None,
    rounds: Annotated[int, option(_RUN, "Turns that each rung is timed for.", Settings.rounds)] = Settings.rounds,
    seconds: Annotated[float, option(_RUN, "Length of a turn.", Settings.seconds)] = Settings.seconds,
    out: Annotated[Path, option(_RUN, f"Folder for {JSON} and {CHART}.", _OUT)] = _OUT,
    device: Annotated[str | None, option(_RUN, "cpu, cuda or cuda:N.", "the GPU if there is one")] = None,
) -> None:
    """Time a layer from plain PyTorch up to FP8, beside its peers."""
    given = {field.name: value for field in fields(Work) if (value := command.params[field.name]) is not None}
    try:
        where = machine.select_device(device)
        gpu = where.type == "cuda"
        work = Work.new(preset or (Preset.TUTORIAL if gpu else Preset.TINY), given)
        works = [work] if sweep is None else work.sweep(sweep)
        chosen = (PEERS if gpu else ()) if peers is None else parse_peers(peers)
        settings = Settings(recipe=recipe, memory=memory, peers=chosen, rounds=rounds, seconds=seconds)
        machine.require_memory(where, works[-1].least_memory_bytes)
        with folder.claimed(out):
            _require_ours(out)
            ladders = _run(Console(), works, settings, where, out)
    except (BenchError, TrainError, OSError) as error:
        unusable = isinstance(error, OSError) and error.filename and f"cannot use {error.filename}: {error.strerror}"
        say_error(unusable or error)
        raise typer.Exit(1) from None
    if any(ladder.failed for ladder in ladders):
        raise typer.Exit(1)


def _require_ours(out: Path) -> None:
    """Refuses a folder in which the results would replace files that are not those of an earlier benchmark."""
    if not is_our_json(out / JSON):
        for name in (JSON, CHART) if results.can_plot() else (JSON,):
            if os.path.lexists(out / name):
                raise BenchError(f"{out / name} is not from an earlier ottava bench: move it, or choose another --out")


def _run(console: Console, works: list[Work], settings: Settings, device: torch.device, out: Path) -> list[Ladder]:
    title, sweep = context.title(settings, device), len(works) > 1
    for line in (title, *context.caveats(device, sweep)):
        say(console, line)
    ladders: list[Ladder] = []
    for work in works:
        say(console, "")
        say(console, table.title(work), "bold")
        with output.deferring_failure():
            ladders.append(_climb(console, work, settings, device, count_launches=not sweep))
            # After each width, so that a sweep that is cut short keeps what it has.
            record = context.record(settings, device)
            folder.write_atomically(out / JSON, partial(write_json, context=record, ladders=ladders))
            if results.can_plot():
                folder.write_atomically(out / CHART, partial(write_chart, title=title, ladders=ladders))
    for line in ("", *table.sweep_lines(ladders), "") if sweep else ("",):
        say(console, line)
    if results.can_plot():
        say(console, f"Saved {JSON} and {CHART} in {out}")
    else:
        say(console, f"Saved {JSON} in {out}")
        if (out / CHART).exists():
            say(console, f"{out / CHART} is not from this run.")
        say(console, "For a chart too: pip install matplotlib")
    return ladders


def _climb(console: Console, work: Work, settings: Settings, device: torch.device, count_launches: bool) -> Ladder:
    # It is drawn only between stages: a thread that drew it would take the interpreter lock from the steps.
    with Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else nullcontext() as live:

        def doing(stage: str) -> None:
            if live is not None:
                live.update(Text(stage, "dim"), refresh=True)

        ladder = climb(work, settings, device, count_launches=count_launches, doing=doing)
    for line in table.ladder_lines(ladder):
        say(console, line)
    return ladder
