"""The model, its optimizer, and one step of training."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

import ottava
from ottava._train.graph import GraphedStep
from ottava._train.settings import Memory, Precision, Recipe, Settings
from ottava.models import GPT, GPTConfig

_BETAS = (0.9, 0.95)
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Trainer:
    """FP32 master weights and AdamW. Neither `step` nor `validation_loss` waits for the GPU.

    A GPU `device` must be the current one.
    """

    def __init__(self, settings: Settings, device: torch.device, *, graph: bool) -> None:
        self.settings, self.device = settings, device
        torch.manual_seed(settings.seed)
        self.model = GPT(model_config(settings), baseline=settings.baseline, device=device, dtype=torch.float32)
        fp8 = settings.precision is Precision.FP8
        self._fp8_region = fp8_region(settings.recipe, settings.memory, device) if fp8 else nullcontext
        # A CUDA graph reads these two where they lie, so they are only ever written in place.
        self._lr = torch.tensor(settings.lr, dtype=torch.float32, device=device)
        self._batch = torch.zeros(settings.batch, settings.sequence + 1, dtype=torch.uint8, device=device)
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [p for p in self.model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, lr=self._lr, betas=_BETAS, fused=True)
        self._graphed = GraphedStep(self._update, self._optimizer) if graph else None

    def step(self, step: int, batch: Tensor) -> Tensor:
        """Train on `batch` as step number `step`, from 0. Returns the loss and the gradient norm, on the device."""
        self._seed_dropout(step)
        self._lr.fill_(self.settings.learning_rate(step))
        self._batch.copy_(self._pinned(batch), non_blocking=True)
        return self._graphed() if self._graphed else self._update()

    def validation_loss(self, batch: Tensor) -> Tensor:
        """The mean loss on `batch`, in the precision of training but without dropout."""
        self.model.eval()
        with torch.no_grad():
            loss = self._loss(self._pinned(batch).to(self.device, non_blocking=True))
        self.model.train()
        return loss

    def state(self) -> dict[str, Tensor]:
        """The weights, FP8 scales and AdamW moments."""
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            moments = self._optimizer.state.get(parameter)
            for moment in _MOMENTS:
                tensors[f"{moment}.{name}"] = moments[moment] if moments else torch.zeros_like(parameter)
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor], steps_done: int) -> None:
        """Take up what `state` returned. Call it before the first step."""
        weights = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if name.startswith("model.")}
        self.model.load_state_dict(weights)
        # Not `Optimizer.load_state_dict`, which would replace the learning rate tensor with a copy.
        for name, parameter in self.model.named_parameters():
            state = {"step": torch.tensor(steps_done, dtype=torch.float32, device=self.device)}
            for moment in _MOMENTS:
                saved = tensors[f"{moment}.{name}"]
                if saved.shape != parameter.shape:
                    raise ValueError(f"{moment}.{name} is {list(saved.shape)}, not {list(parameter.shape)}")
                state[moment] = torch.empty_like(parameter).copy_(saved)
            self._optimizer.state[parameter] = state

    def _update(self) -> Tensor:
        loss = self._loss(self._batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)
        return torch.stack((loss.detach(), norm))

    def _loss(self, batch: Tensor) -> Tensor:
        tokens = batch.long()
        mixed = self.settings.precision is not Precision.FP32
        # Cached casts of the weights cannot be captured in a graph, and each weight is used once anyway.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False), self._fp8_region():
            logits = self.model(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    def _seed_dropout(self, step: int) -> None:
        """Make dropout a function of the seed and the step, so that a checkpoint needs no generator state."""
        seed = int(np.random.SeedSequence([self.settings.seed, step]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)  # A graph reads the generator anew at each replay.

    def _pinned(self, batch: Tensor) -> Tensor:
        # PyTorch does not reuse pinned memory until the copy from it is done, so the host may run ahead.
        return batch.pin_memory() if self.device.type == "cuda" else batch


def model_config(settings: Settings) -> GPTConfig:
    names = "hidden", "layers", "heads", "ffn", "sequence", "dropout"
    return GPTConfig(**{name: getattr(settings, name) for name in names})


def fp8_region(recipe: Recipe, memory: Memory, device: torch.device) -> Callable[[], AbstractContextManager[object]]:
    kept: Literal["default", "lean"] = "lean" if memory is Memory.LEAN else "default"
    chosen = getattr(ottava.recipe, recipe.class_name)()
    # A CPU emulates either way. Asking for it spares a warning about what the command has already said.
    return partial(ottava.autocast, recipe=chosen, memory=kept, emulate=device.type == "cpu")
