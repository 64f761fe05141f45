"""A policy's limits, in the units that enforce them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from ..inside.protocol import MIB, SPARE_TASKS
from ..policy import Policy


@dataclass(frozen=True)
class Limits:
    memory: int
    tasks: int
    """The most processes and threads at once."""
    cpus: float | None
    disk: int
    output: int

    @classmethod
    def of(cls, policy: Policy, own_tasks: int) -> Self:
        """`own_tasks` counts the extra threads and processes that the kernel itself needs."""
        return cls(
            policy.memory_mb * MIB,
            policy.processes + own_tasks,
            policy.cpus,
            policy.disk_mb * MIB,
            int(policy.output_mb * MIB),
        )

    def with_room_for_a_supervisor(self) -> Self:
        return replace(self, memory=self.memory + 64 * MIB, tasks=self.tasks + 16 + SPARE_TASKS)

    def for_templates(self, sessions: int) -> Self:
        """The limits for templates and their supervisors, which buffer uploads and output."""
        each = 16 * MIB + 2 * self.output + min(self.disk, self.memory)
        memory = self.memory + 512 * MIB + sessions * each
        return replace(self, memory=memory, tasks=self.tasks + 256 + 2 * sessions)

    def unenforced(self, hard: Collection[str]) -> list[str]:
        """The limits that only the watchdog enforces. `hard` names the stricter means at hand."""
        held = {
            "hard_memory_limit": "memory" in hard,
            "hard_process_limit": "pids" in hard or "nproc" in hard,
            "hard_cpu_limit": "cpu" in hard or not self.cpus,
            "hard_disk_limit": "disk" in hard,
        }
        return [gap for gap, is_held in held.items() if not is_held]
