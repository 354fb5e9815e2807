"""The model, its optimizer, and one step of training."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

import ottava
from ottava._tools.train import parallel
from ottava._tools.train.graph import GraphedStep
from ottava._tools.train.ranks import ALONE, Ranks
from ottava._tools.train.settings import Memory, Parallel, Precision, Recipe, Settings
from ottava.models import GPT, GPTConfig

_BETAS = (0.9, 0.95)
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Trainer:
    """FP32 master weights and AdamW. Neither `step` nor `validation_loss` waits for the GPU.

    A GPU `device` must be the current one. Every rank makes the same calls with the same whole batches, and gets its
    own part of each loss: the parts add up to the mean.
    """

    def __init__(self, settings: Settings, device: torch.device, *, graph: bool, ranks: Ranks = ALONE) -> None:
        self.settings, self.device, self._ranks = settings, device, ranks
        torch.manual_seed(settings.seed)
        self.model = GPT(model_config(settings), baseline=settings.baseline, device=device, dtype=torch.float32)
        self._in_training = parallel.spread(self.model, ranks, device)
        self._fp8_region: Callable[[], AbstractContextManager[object]] = nullcontext
        if settings.precision is Precision.FP8:
            # With the group named, one rank runs the same collectives as many.
            group = torch.distributed.group.WORLD if ranks.parallel else None
            self._fp8_region = partial(fp8_region(settings.recipe, settings.memory, device), amax_reduction_group=group)
        # A CUDA graph reads these two where they lie, so they are only ever written in place.
        self._lr = torch.tensor(settings.lr, dtype=torch.float32, device=device)
        self._batch = ranks.share(torch.zeros(settings.batch, settings.sequence + 1, dtype=torch.uint8, device=device))
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [p for p in self.model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, lr=self._lr, betas=_BETAS, fused=True)
        self._graphed = GraphedStep(self._update, self._optimizer) if graph else None

    def step(self, step: int, batch: Tensor) -> Tensor:
        """Trains on `batch` as step number `step`, from 0. Returns the loss and the gradient norm, on the device."""
        self._seed_dropout(step)
        self._set_learning_rate(self.settings.learning_rate(step))
        self._batch.copy_(self._pinned(self._ranks.share(batch)), non_blocking=True)
        return self._graphed() if self._graphed else self._update()

    def validation_loss(self, batch: Tensor) -> Tensor:
        """The mean loss on `batch`, in the precision of training but without dropout."""
        share = self._ranks.share(batch)
        rows = share if len(share) else batch[:1]  # Under FSDP2, a rank with no rows must still hand out its shards.
        self.model.eval()
        with torch.no_grad():
            loss = self._loss(self.model, self._pinned(rows).to(self.device, non_blocking=True))
        self.model.train()
        return loss * (len(share) / len(batch))

    def state(self) -> dict[str, Tensor]:
        """The weights, FP8 scales and AdamW moments, whole and on the CPU. Only the first rank gets them."""
        with torch.enable_grad(), self._fp8_region():
            pass  # Its end shares the last step's gradient amaxes, so that one rank's scales stand for all.
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            moments = self._optimizer.state.get(parameter)
            for moment in _MOMENTS:
                tensors[f"{moment}.{name}"] = moments[moment] if moments else torch.zeros_like(parameter)
        state = {}
        for name, tensor in tensors.items():  # One at a time, because the GPU may not have room for them all.
            gathered = parallel.whole(tensor)
            if self._ranks.first:
                state[name] = gathered.cpu()
        return state

    def load_state(self, tensors: Mapping[str, Tensor], steps_done: int) -> None:
        """Takes up what `state` returned, under any number of ranks. Call it before the first step."""

        def placed(name: str, parameter: Tensor) -> Tensor:
            if tensors[name].shape != parameter.shape:
                raise ValueError(f"{name} is {list(tensors[name].shape)}, not {list(parameter.shape)}")
            return parallel.laid_out_as(tensors[name], parameter)

        parameters = dict(self.model.named_parameters())
        weights = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if name.startswith("model.")}
        self.model.load_state_dict(weights | {name: placed(f"model.{name}", p) for name, p in parameters.items()})
        # Not `Optimizer.load_state_dict`, which would replace the learning rate tensor with a copy.
        for name, parameter in parameters.items():
            state = {moment: placed(f"{moment}.{name}", parameter) for moment in _MOMENTS}
            state["step"] = torch.tensor(steps_done, dtype=torch.float32, device=self.device)
            self._optimizer.state[parameter] = state

    def _update(self) -> Tensor:
        loss = self._loss(self._in_training, self._batch)
        if self._ranks.size > 1:
            loss = loss * (len(self._batch) / self.settings.batch)
        loss.backward()
        norm = parallel.whole(nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM))
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)
        return torch.stack((loss.detach(), norm))

    def _loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        tokens = batch.long()
        mixed = self.settings.precision is not Precision.FP32
        # Cached casts of the weights cannot be captured in a graph, and each weight is used once anyway.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False), self._fp8_region():
            logits = model(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    def _set_learning_rate(self, rate: float) -> None:
        if self._ranks.parallel is Parallel.FSDP:  # It has no graph, and a number need not be mixed with DTensors.
            for group in self._optimizer.param_groups:
                group["lr"] = rate
        else:
            self._lr.fill_(rate)

    def _seed_dropout(self, step: int) -> None:
        """Makes dropout a function of the seed, the step and the rank, so a checkpoint needs no generator state."""
        seed = int(np.random.SeedSequence([self.settings.seed, step, self._ranks.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)  # A graph reads the generator anew at each replay.

    def _pinned(self, batch: Tensor) -> Tensor:
        # PyTorch does not reuse pinned memory until the copy from it is done, so the host may run ahead.
        return batch.pin_memory() if self.device.type == "cuda" else batch


def model_config(settings: Settings) -> GPTConfig:
    names = "hidden", "layers", "heads", "ffn", "sequence", "dropout"
    return GPTConfig(**{name: getattr(settings, name) for name in names})


def fp8_region(recipe: Recipe, memory: Memory, device: torch.device) -> Callable[..., AbstractContextManager[object]]:
    kept: Literal["default", "lean"] = "lean" if memory is Memory.LEAN else "default"
    chosen = getattr(ottava.recipe, recipe.class_name)()
    # A CPU emulates either way. Asking for it spares a warning about what the command has already said.
    return partial(ottava.autocast, recipe=chosen, memory=kept, emulate=device.type == "cpu")
