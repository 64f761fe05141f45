"""What a kernel that cannot fork has run, so that a new one can be brought to the same state."""

from dataclasses import dataclass, field

from ..inside.exchange.parcel import Parcel

MAX_SIZE = 64 << 20


@dataclass(frozen=True)
class Step:
    work: str | Parcel
    stdin: str | None
    timeout: float | None
    status: str
    """As `Execution.status`."""

    @property
    def size(self) -> int:
        code = self.work if isinstance(self.work, str) else self.work.values
        return len(code) + len(self.stdin or "") + 256


@dataclass
class History:
    steps: list[Step] = field(default_factory=list)
    size: int = 0

    @property
    def is_whole(self) -> bool:
        return self.size <= MAX_SIZE

    def add(self, step: Step) -> None:
        self.size += step.size
        self.steps.append(step)
        if not self.is_whole:
            self.steps.clear()

    def copy(self) -> "History":
        return History([*self.steps], self.size)
