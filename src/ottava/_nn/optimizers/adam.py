"""`FusedAdam`. `_core/adam.py` describes the forms of its state."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ottava import _ops
from ottava._core.adam import MASTER, SCALED_LIMITS, AdamStep, AdamTensors
from ottava._core.formats import E4M3
from ottava._core.tensors import is_dtensor, local_part, require_dense
from ottava._nn import checks
from ottava._ops.reference import optimizer as reference
from ottava._runtime import hardware
from ottava._weights.sharded import without_gathering
from ottava._weights.weight import is_stored

_STATES = ("master_param", "exp_avg", "exp_avg_sq")  # In the order of `AdamTensors`.
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ATTRIBUTES = (
    *("adam_w_mode", "capturable", "master_weights", "use_decoupled_grad", "set_grad_none", "store_param_remainders"),
    *("_dtypes", "_scales"),
)


class FusedAdam(torch.optim.Optimizer):
    """AdamW in one kernel for many tensors, with optional master weights, and with states in 32, 16 or 8 bits."""

    trains_fp8_weights = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        checks.unsupported(amsgrad=amsgrad)
        checks.one_of("master_weight_dtype", master_weight_dtype, _FLOATS[:2])
        checks.one_of("exp_avg_dtype", exp_avg_dtype, (*_FLOATS, torch.uint8))
        checks.one_of("exp_avg_sq_dtype", exp_avg_sq_dtype, (*_FLOATS, torch.uint8))
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            given = f"{lr=}, {eps=}, {weight_decay=} and {betas=}"
            raise ValueError(f"lr, eps and weight_decay must not be negative, and betas must be in [0, 1): {given}")
        self.adam_w_mode, self.capturable, self.master_weights = adam_w_mode, capturable, master_weights
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none
        self.store_param_remainders = store_param_remainders and master_weight_dtype == torch.float32
        dtypes = master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype
        self._dtypes = {name: E4M3 if x == torch.uint8 else x for name, x in zip(_STATES, dtypes, strict=True)}
        self._scales: dict[Tensor, Tensor] = {}
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, numbers | {"bias_correction": bias_correction})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._place_numbers(self.param_groups[-1])
        for device in {p.device for p in self.param_groups[-1]["params"]}:
            _ops.select_optimizer(device)  # Its trial needs room on the GPU, which may be full by the first step.

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        set_to_none = (self.set_grad_none if set_to_none is None else set_to_none) is not False
        if not self.use_decoupled_grad:
            return super().zero_grad(set_to_none)
        for p in self._parameters():
            if (grad := self._grad(p)) is not None:
                p.decoupled_grad = None if set_to_none else grad.zero_()

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` returns."""
        if grad_scaler is not None:
            checks.unsupported(**{"a closure together with a grad_scaler": closure})
            return grad_scaler.step(self)
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.no_grad():
            # Every parameter is checked before any changes.
            work = [self._with_gradients(group["params"]) for group in self.param_groups]
            for group, tensors in zip(self.param_groups, work, strict=True):
                _update(tensors, self._advance(group))
        return loss

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Gives a parameter moments of zero, and under `master_weights` a master with its present values."""
        self.state[param].clear()
        self._complete_state(param, store_param_remainders)

    @torch.no_grad()
    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Tensor:
        """Returns a state's values in FP32. A remainder stays int16, and with `skip_unscale` BF16 stays too."""
        state = self.state[param][state_name]
        if state.dtype in (torch.float32, torch.int16) or (skip_unscale and state.dtype == torch.bfloat16):
            return state
        values = torch.empty_like(state, dtype=torch.float32)
        local_part(values).copy_(reference.read(self._tensors(param), _STATES.index(state_name)))
        return values

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Stores values such as `get_unscaled_state` returns."""
        self._check_saved(param, state_name, unscaled_state)
        own, index = self._tensors(param), _STATES.index(state_name)
        values = local_part(unscaled_state).to(own.master.device)
        if values.dtype == torch.int16:
            own.master.copy_(values)
        else:
            reference.write(own, index, values.float())

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in FP32, without scales. Remainders stay int16."""

        def unscale(_: Any, saved: dict[str, Any]) -> None:
            parameters = list(self._parameters())
            for index, state in saved["state"].items():
                saved["state"][index] = {name: self.get_unscaled_state(parameters[index], name) for name in state}

        with self.register_state_dict_post_hook(unscale, prepend=True):  # The caller's own hooks then see the result.
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of PyTorch's Adam. PyTorch's loader would round it to the weights' type."""
        states: list[tuple[Tensor, str, Tensor]] = []

        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._checked_groups(saved["param_groups"])
            for group, own in zip(groups, self.param_groups, strict=True):
                for index, p in zip(group["params"], own["params"], strict=True):
                    state = dict(saved["state"].get(index, {}))
                    if "step" in state:
                        group["step"] = max(int(state.pop("step")), int(group.get("step", 0)))
                    states.extend((p, name, values) for name, values in state.items())
            for arguments in states:
                self._check_saved(*arguments)
            return saved | {"state": {}, "param_groups": groups}

        def put_states(_: Any) -> None:
            for group in self.param_groups:
                self._place_numbers(group)
            for arguments in states:
                self.set_scaled_state(*arguments)

        with (  # The caller's own hooks run outside these two, and so see whole states.
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_groups(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the saved groups with missing options filled in. Raises if they ask for an update that differs."""
        groups = [self.defaults | group for group in saved]
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("The saved state has other groups of parameters than the optimizer")
        for group in groups:
            if group.get("maximize") or group.get("amsgrad"):
                raise ValueError("The saved state has maximize or amsgrad, which FusedAdam lacks")
            is_decoupled = group.get("decoupled_weight_decay", self.adam_w_mode)
            if group["weight_decay"] and bool(is_decoupled) != bool(self.adam_w_mode):
                raise ValueError(f"The saved state's kind of weight decay needs adam_w_mode={is_decoupled}")
        return groups

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: vars(self)[name] for name in _ATTRIBUTES}

    def _parameters(self) -> Iterator[Any]:
        return (p for group in self.param_groups for p in group["params"])

    def _grad(self, p: Tensor) -> Tensor | None:
        return getattr(p, "decoupled_grad", None) if self.use_decoupled_grad else p.grad

    def _with_gradients(self, parameters: list[Tensor]) -> dict[Any, AdamTensors]:
        return {p: self._tensors(p, grad) for p in parameters if (grad := self._grad(p)) is not None}

    def _has_remainder(self, p: Tensor, wanted: bool | None = None) -> bool:
        wanted = self.store_param_remainders if wanted is None else wanted
        return wanted and p.dtype == torch.bfloat16 and not is_stored(p)

    def _place_numbers(self, group: dict[str, Any]) -> None:
        """Makes the learning rate and the step count tensors on the device if a graph must see them change."""
        if not self.capturable:
            group |= {name: kind(group[name]) for name, kind in (("lr", float), ("step", int)) if name in group}
        elif group["params"]:
            device = group["params"][0].device
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)
            group["step"] = torch.as_tensor(group.get("step", 0), dtype=torch.int32, device=device).reshape(1)

    def _advance(self, group: dict[str, Any]) -> AdamStep:
        """Counts a step of this group, and returns its numbers."""
        if self.capturable and group["params"]:
            self._place_numbers(group)  # The caller may have assigned a number.
            lr, count = group["lr"].reshape(()), group["step"].add_(1).reshape(()).double()
        elif group["params"] and hardware.is_capturing(group["params"][0].device):
            raise RuntimeError("A CUDA graph would repeat this step's count and learning rate. Pass capturable=True")
        else:
            lr, count = float(group["lr"]), int(group.get("step", 0)) + 1
            group["step"] = count
        betas = [float(beta) for beta in group["betas"]]
        corrections = [1 - beta**count if group["bias_correction"] else 1.0 for beta in betas]
        first, second = (x.float() if isinstance(x, Tensor) else x for x in corrections)
        eps, decay = float(group["eps"]), float(group["weight_decay"])
        return AdamStep(lr, first, second, 1 - betas[0], 1 - betas[1], eps, decay, bool(self.adam_w_mode))

    @torch.no_grad()
    def _complete_state(self, p: Any, remainder: bool | None = None) -> None:
        """Makes whichever of a parameter's states it lacks."""
        if p.dtype not in _FLOATS:
            raise TypeError(f"FusedAdam takes parameters in float32, float16 or bfloat16, not {p.dtype}")
        if is_stored(p) and not self.master_weights:
            raise ValueError("FusedAdam can train a weight that is stored in FP8 only with master_weights=True")
        state, values = self.state[p], p.dequantize(dtype=torch.float32) if is_stored(p) else p
        lacks_master = self.master_weights and "master_param" not in state
        dtypes = self._dtypes | ({"master_param": torch.int16} if self._has_remainder(p, remainder) else {})
        for name in _STATES[not self.master_weights :]:
            if name not in state:
                state[name] = torch.zeros_like(values, dtype=dtypes[name])
        if p not in self._scales and any(x.dtype in SCALED_LIMITS for x in state.values()):
            self._scales[p] = torch.ones(3, dtype=torch.float32, device=p.device)
        if lacks_master:
            reference.write(self._tensors(p), MASTER, without_gathering(local_part(values)).float())

    def _tensors(self, p: Any, grad: Any = None) -> AdamTensors:
        """Returns this rank's part of a parameter, its states and its gradient."""
        if len(state := self.state[p]) < 2 + bool(self.master_weights):
            self._complete_state(p)
        if grad is not None:
            require_dense("A gradient", grad)
            if is_dtensor(grad) and grad.placements != p.placements:
                grad = grad.redistribute(placements=p.placements)
        own, is_copy = without_gathering(local_part(p)), bool(self.master_weights)
        master = state["master_param"] if is_copy else own
        parts = [local_part(x) for x in (master, state["exp_avg"], state["exp_avg_sq"], grad)]
        if any(x is not None and (x.shape, x.device) != (own.shape, own.device) for x in parts):
            raise ValueError(f"A parameter of shape {list(own.shape)} on {own.device} is unlike its gradient or state")
        rounded = own if is_copy and not is_stored(p) else None
        return AdamTensors._make((*parts, self._scales.get(p), rounded, is_copy))

    def _check_saved(self, p: Tensor, name: str, values: Tensor) -> None:
        """Raises unless these values can be a state of this parameter."""
        checks.one_of("The name of a state", name, _STATES[not self.master_weights :])
        if local_part(values).shape != local_part(p).shape:
            raise ValueError(f"{name} has shape {list(values.shape)}, but its parameter has {list(p.shape)}")
        if (values.dtype == torch.int16) != (name == "master_param" and self._has_remainder(p)):
            raise ValueError(
                f"The saved {name} is {values.dtype}. Masters are remainders in int16 if, and only if, there are "
                "store_param_remainders and BF16 parameters"
            )


def _update(parameters: dict[Any, AdamTensors], step: AdamStep) -> None:
    """Takes one step. An FP8 weight is then rounded again from its master."""
    by_device = defaultdict(list)
    for own in parameters.values():
        by_device[own.master.device].append(own)
    for device, tensors in by_device.items():
        numbers = AdamStep._make(x.to(device) if isinstance(x, Tensor) else x for x in step)
        _ops.select_optimizer(device).adam(tensors, numbers)
    torch.autograd.graph.increment_version(list(parameters))
    for p, own in parameters.items():
        if is_stored(p):
            p.history.was_read = False  # A master is never computed from its weight.
            p.copy_(reference.read(own, MASTER))
