"""What a module needs for tensor parallelism: its group, marks on its parameters, and randomness of its own."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, Self

from torch import Tensor, nn

from ottava._nn import checks
from ottava._parallel import ALONE, TensorParallel

_SHARED_RANDOMNESS = nullcontext()


class Parallel(nn.Module):
    _parallel = ALONE
    _marks: Mapping[str, dict[str, Any]] = MappingProxyType({})
    get_rng_state_tracker: Callable[[], Any] | None = None
    rng_tracker_name: str | None = None

    @property
    def tp_size(self) -> int:
        return self._parallel.size

    @property
    def tp_group(self) -> Any:
        return self._parallel.group

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """For a module that was built with `tp_size` alone, and those in it."""
        for module in self.modules():
            if isinstance(module, Parallel) and module._parallel.size > 1:
                module._parallel = module._parallel.bound_to(tp_group)

    def set_context_parallel_group(self, cp_group: Any, *args: Any, **kwargs: Any) -> None:
        """Ottava has no context parallelism, so the group must be None."""
        checks.unsupported(cp_group=cp_group)

    def _shard(
        self, wanted: bool, group: Any, size: int, sequence: bool | None, tracker: Callable[[], Any] | None
    ) -> TensorParallel:
        self._parallel = TensorParallel.of(group, size, sequence) if wanted else ALONE
        self.get_rng_state_tracker = tracker
        return self._parallel

    def _own_randomness(self) -> AbstractContextManager[Any]:
        """For what must differ between the ranks: their shards of a weight, and the dropout of their heads."""
        if self.get_rng_state_tracker is None:
            return _SHARED_RANDOMNESS
        tracker = self.get_rng_state_tracker()
        return tracker.fork() if self.rng_tracker_name is None else tracker.fork(self.rng_tracker_name)

    # Trainers read these marks, which are Megatron-LM's.

    def _mark_sharded(self, dim: int, *names: str) -> None:
        self._mark(names, tensor_model_parallel=True, partition_dim=dim, partition_stride=1)

    def _mark_replicated(self, *names: str) -> None:
        """Under sequence parallelism each rank has only its own tokens' part of these gradients."""
        if self._parallel.sequence:
            self._mark(names, sequence_parallel=True)

    def _mark(self, names: Iterable[str], **marks: Any) -> None:
        self._marks = {**self._marks, **dict.fromkeys(names, marks)}
        self._put_marks()

    def _put_marks(self) -> None:
        """Copying, `to_empty` and loading by assignment all make new parameters, which have none."""
        for name, marks in self._marks.items():
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter).update(marks)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._put_marks()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._put_marks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._put_marks()
