"""What has been measured over a run, resumed parts included."""

from dataclasses import dataclass, field


@dataclass
class History:
    train_loss: list[float] = field(default_factory=list)  # One for each step done.
    validation_loss: dict[int, float] = field(default_factory=dict)  # By the number of steps done.
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    peak_memory_bytes: int = 0  # 0 where the system does not say.

    @property
    def step(self) -> int:
        return len(self.train_loss)

    @property
    def tokens_per_second(self) -> float | None:
        return self.timed_tokens / self.timed_seconds if self.timed_seconds else None
