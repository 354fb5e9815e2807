"""`ottava generate`: its options and what it prints."""

import codecs
import itertools
import math
import os
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ottava._tools.cli.terminal import as_text, say, say_error
from ottava._tools.generate import Decoder, load_model, sample
from ottava._tools.train import machine
from ottava._tools.train.settings import TrainError


def generate(
    checkpoint: Annotated[Path, typer.Argument(help="A run's folder, or the checkpoint in it.", readable=False)],
    prompt: Annotated[str, typer.Option(help="The text to continue.", show_default="a new line")] = "",
    tokens: Annotated[int, typer.Option(min=0, help="Bytes to add.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest byte.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=1, max=256, help="Draw from this many of the likeliest bytes.")] = 40,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    fp8_weights: Annotated[bool, typer.Option("--fp8-weights", help="Store the layers' weights in FP8.")] = False,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if any")] = None,
    graph: Annotated[bool, typer.Option(help="On a GPU, replay each step as a CUDA graph.")] = True,
) -> None:
    """Continue a text with a model that `ottava train` wrote."""
    console, notes = Console(), Console(stderr=True)
    try:
        if not math.isfinite(temperature):
            raise TrainError(f"--temperature must be a finite number, not {temperature}")
        where = machine.select_device(device)
        with machine.plain_errors(f"the model in {checkpoint} is too large for memory"):
            model = load_model(checkpoint, where, fp8_weights)
            given, longest = os.fsencode(prompt), model.config.sequence
            if len(given) > longest:
                say(notes, f"The model reads only the last {longest} bytes of the prompt.")
            decoder = Decoder(model, graph and where.type == "cuda")
            drawn = sample(decoder, given or b"\n", tokens, temperature, top_k, seed)
            start = time.perf_counter()
            for piece in codecs.iterdecode(itertools.chain([given], drawn), "utf-8", "replace"):
                print(as_text(piece, console.encoding), end="", flush=True)
    except TrainError as error:
        say_error(error)
        raise typer.Exit(1) from None
    print()
    say(notes, f"{tokens:,} bytes in {time.perf_counter() - start:.2f} s on {where}.")
