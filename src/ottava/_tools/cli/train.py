"""`ottava train`: its options and what it prints."""

import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ottava._tools.cli import output
from ottava._tools.cli.terminal import option, say, say_error
from ottava._tools.train import folder, results
from ottava._tools.train.history import History
from ottava._tools.train.ranks import Ranks, SharedError, joined
from ottava._tools.train.run import Run
from ottava._tools.train.settings import Memory, Parallel, Precision, Preset, Recipe, Settings, TrainError
from ottava._tools.train.start import open_run
from ottava._tools.train.stop import StopRequest

_MODEL, _PRECISION, _TRAINING, _RUN = "Model", "Precision", "Training", "Run"


def train(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Text in any encoding.", readable=False, show_default=False),
    ] = None,
    preset: Annotated[
        Preset | None, option(_MODEL, "Sizes, steps and learning rate.", "gpt768 on a GPU, tiny on a CPU")
    ] = None,
    hidden: Annotated[int | None, option(_MODEL, "Width of the model.")] = None,
    layers: Annotated[int | None, option(_MODEL, "Number of layers.")] = None,
    heads: Annotated[int | None, option(_MODEL, "Number of attention heads.")] = None,
    ffn: Annotated[int | None, option(_MODEL, "Width of the MLP.", "4 x hidden")] = None,
    baseline: Annotated[bool | None, option(_MODEL, "Use plain PyTorch layers.", False, "--baseline")] = None,
    precision: Annotated[
        Precision | None, option(_PRECISION, "Weights stay in FP32.", "fp8, or bf16 with --baseline")
    ] = None,
    recipe: Annotated[Recipe | None, option(_PRECISION, "How FP8 scales are chosen.", Settings.recipe)] = None,
    memory: Annotated[Memory | None, option(_PRECISION, "lean keeps less for backward.", Settings.memory)] = None,
    steps: Annotated[int | None, option(_TRAINING, "Steps in the whole run.")] = None,
    batch: Annotated[int | None, option(_TRAINING, "Sequences in a step, over all ranks.")] = None,
    sequence: Annotated[int | None, option(_TRAINING, "Bytes in a sequence.")] = None,
    lr: Annotated[float | None, option(_TRAINING, "Peak learning rate.")] = None,
    dropout: Annotated[float | None, option(_TRAINING, "Attention and residual dropout.", Settings.dropout)] = None,
    seed: Annotated[int | None, option(_TRAINING, "Decides weights, batches and dropout.", Settings.seed)] = None,
    validate_every: Annotated[
        int | None, option(_TRAINING, "Steps between validations.", Settings.validate_every)
    ] = None,
    validation_batches: Annotated[
        int | None, option(_TRAINING, "Most batches in a validation.", Settings.validation_batches)
    ] = None,
    out: Annotated[Path | None, option(_RUN, "Folder for the results.", "runs/001, runs/002, ...")] = None,
    resume: Annotated[bool, option(_RUN, "Continue the run in --out, or the last in runs.", False, "--resume")] = False,
    save_every: Annotated[float, option(_RUN, "Seconds between checkpoints.", 300)] = 300,
    device: Annotated[str | None, option(_RUN, "cpu, cuda or cuda:N.", "the GPU if there is one")] = None,
    graph: Annotated[
        bool | None,
        option(_RUN, "Replay each step as a CUDA graph.", "on a GPU, without torchrun", "--graph/--no-graph"),
    ] = None,
    parallel: Annotated[
        Parallel | None, option(_RUN, "Under torchrun: copy the model to each rank, or shard it.", Parallel.DDP)
    ] = None,
) -> None:
    """Train a GPT on the bytes of text files, or with no file on arithmetic sequences."""
    given = {field.name: value for field in fields(Settings) if (value := context.params[field.name]) is not None}
    start = partial(open_run, given, files or [], out=out, resume=resume, device_name=device, graph=graph)
    with output.deferring_failure():
        try:
            with joined(parallel, gpu=device != "cpu" and torch.cuda.is_available()) as ranks:
                status = _train_as_one_of(ranks, start, save_every)
        except TrainError as error:
            status = _report(error)
        if status:
            raise typer.Exit(status)


def _train_as_one_of(ranks: Ranks, start: Callable[..., AbstractContextManager[Run]], save_every: float) -> int:
    """Returns the exit status."""
    console = Console(quiet=not ranks.first)
    try:
        with ranks.together():
            if not save_every >= 0:
                raise TrainError(f"--save-every must be at least 0, not {save_every}")
        with (
            start(ranks=ranks, note=partial(say, console)) as run,
            StopRequest(ranks, output_lost=lambda: output.failure() is not None) as stop,
        ):
            _introduce(console, run)
            _train_with_progress(console, run, stop, save_every)
            _conclude(console, run)
            status, signal = ranks.max(_report_lost_output(run)), stop.agreed_signal()
    except SharedError as error:
        return _report(error) if ranks.first else 1
    return 128 + signal if signal else status


def _report(error: TrainError) -> int:
    say_error(error)
    return 1


def _report_lost_output(run: Run) -> int:
    """Says on standard error what became of the run, if standard output has failed. Returns the exit status."""
    if (failure := output.failure()) is None:
        return 0
    say_error(f"{failure}. The run is saved in {run.out}. {_outcome(run)}")
    return output.CLOSED if failure.closed else 1


def _introduce(console: Console, run: Run) -> None:
    settings = run.settings
    say(
        console,
        f"GPT of {run.parameters:,} parameters: layers {settings.layers}, width {settings.hidden}, "
        f"heads {settings.heads}, batch {settings.batch}, sequence {settings.sequence}",
    )
    how = " with a CUDA graph" if run.graph else ""
    if settings.precision is Precision.FP8 and not run.fp8_hardware:
        how += ", without FP8 hardware" if run.device.type == "cuda" else ", emulated"
    say(console, f"{results.title(settings)} on {run.device_name}{how}; {run.data.description}")
    if run.ranks.parallel:
        say(console, _sharing(run))


def _sharing(run: Run) -> str:
    mode = "FSDP2" if run.ranks.parallel is Parallel.FSDP else "DDP"
    backend = "NCCL, without a CUDA graph" if run.device.type == "cuda" else "gloo"
    rows, extra = divmod(run.settings.batch, run.ranks.size)
    share = f"{rows} or {rows + 1}" if extra else rows
    return f"{mode} over {backend}: ranks {run.ranks.size}, batch {share} each"


def _figures(history: History) -> str:
    figures = [f"loss {history.train_loss[-1]:.4f}"] if history.train_loss else []
    if history.tokens_per_second:
        figures.append(f"{history.tokens_per_second:,.0f} tokens/s")
    if history.peak_memory_bytes:
        figures.append(f"peak {history.peak_memory_bytes / 2**20:,.0f} MiB")
    return "  ".join(figures)


def _train_with_progress(console: Console, run: Run, stop: StopRequest, save_every: float) -> None:
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    reported = set(run.history.validation_loss)
    hidden = console.quiet or not console.is_terminal
    # Drawing holds the interpreter lock, which an eager step needs, so draw seldom.
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden) as progress:
        task = progress.add_task("", total=run.settings.steps, completed=run.history.step)

        def show(history: History) -> None:
            progress.update(task, completed=history.step, description=_figures(history))
            if history.step in history.validation_loss and history.step not in reported:
                reported.add(history.step)
                loss = history.validation_loss[history.step]
                say(console, f"step {history.step:>5}  validation {loss:.4f}  {_figures(history)}")

        run.train(stop, save_every, show)


def _outcome(run: Run) -> str:
    step, steps = run.history.step, run.settings.steps
    if steps in run.history.validation_loss:
        return f"Validation loss {run.history.validation_loss[steps]:.4f} after {steps} steps."
    options = f"--resume --out {shlex.quote(str(run.out))}"
    return f"Stopped at step {step} of {steps}. To continue, run the same command with {options}"


def _conclude(console: Console, run: Run) -> None:
    say(console, _outcome(run), "bold")
    if results.can_plot():
        say(console, f"Saved {folder.CHECKPOINT}, {folder.METRICS} and {folder.PLOT} in {run.out}")
    else:
        say(console, f"Saved {folder.CHECKPOINT} and {folder.METRICS} in {run.out}")
        say(console, "For a loss plot too: pip install matplotlib")
