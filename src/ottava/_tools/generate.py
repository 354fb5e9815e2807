"""Samples bytes from a model that `ottava train` wrote."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import ottava
from ottava._runtime import hardware
from ottava._tools.train import folder
from ottava._tools.train.checkpoint import Checkpoint, damaged
from ottava._tools.train.settings import Precision, TrainError
from ottava._tools.train.trainer import model_config
from ottava.models import GPT, copy_weights


def load_model(path: Path, device: torch.device, fp8_weights: bool) -> GPT:
    """`path` is a run's folder or its checkpoint. A baseline's weights move into Ottava's layers."""
    path = path / folder.CHECKPOINT if path.is_dir() else path
    if not path.is_file():
        raise TrainError(f"cannot read {path}: there is no such file")
    saved = Checkpoint.read(path)
    config, native = model_config(saved.settings), device.type == "cuda" and ottava.is_bf16_available()
    dtype = torch.bfloat16 if native and (fp8_weights or saved.settings.precision != Precision.FP32) else torch.float32
    source = GPT(config, baseline=saved.settings.baseline, device="meta")
    weights = {key.removeprefix("model."): value for key, value in saved.tensors.items() if key.startswith("model.")}
    try:
        source.load_state_dict(weights, assign=True)
    except (RuntimeError, ValueError) as error:
        raise damaged(path, error) from error
    if not all(parameter.isfinite().all() for parameter in source.parameters()):
        raise TrainError(f"{path} has weights that are not finite")
    with ottava.quantized_model_init(fp8_weights):
        model = GPT(config, device="meta", dtype=dtype).to_empty(device=device)
    copy_weights(source, model)
    return model.eval().requires_grad_(False)


class Decoder:
    """Gives the logits of the byte that follows. On a GPU, the step of one byte replays a CUDA graph."""

    def __init__(self, model: GPT, graph: bool) -> None:
        config, weight = model.config, model.head.weight
        self._model, self._use_graph, self._window = model, graph, bytearray()
        self._cache = ottava.InferenceParams(
            1, config.sequence, config.heads, config.hidden // config.heads, weight.dtype
        )
        self._token = torch.zeros(1, 1, dtype=torch.long, device=weight.device)
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    @torch.no_grad()
    def feed(self, new: bytes) -> Tensor:
        longest = self._model.config.sequence
        if len(self._window) + len(new) > longest:  # Positions are learned, so start again with the newest bytes.
            new = bytes(self._window + new)[-min(longest, max(len(new), longest // 2)) :]
            self._window.clear()
            self._cache.reset()
        self._window += new
        self._cache.pre_step({0: len(new)})
        if len(new) > 1 or not self._use_graph:
            return self._step(self._token.new_tensor([list(new)]))
        self._token.fill_(new[0])
        if self._captured is None:
            self._step(self._token)  # Compiles the kernels. The replay writes the same keys and values again.
            graph = torch.cuda.CUDAGraph()
            with hardware.capture(graph, torch.cuda.Stream()):
                self._captured = graph, self._step(self._token)
        self._captured[0].replay()
        return self._captured[1]

    def _step(self, tokens: Tensor) -> Tensor:
        return self._model(tokens, self._cache)[0, -1].float()


def sample(decoder: Decoder, prompt: bytes, count: int, temperature: float, top_k: int, seed: int) -> Iterator[bytes]:
    """Draws on the host, so that a seed means the same on every device."""
    generator, new = torch.Generator().manual_seed(seed), prompt
    for _ in range(count):
        logits, candidates = decoder.feed(new).cpu().double().topk(top_k if temperature else 1)
        odds = ((logits - logits[0]) / (temperature or 1)).exp()
        new = bytes([int(candidates[torch.multinomial(odds, 1, generator=generator)])])
        yield new
