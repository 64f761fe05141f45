"""Counts and times what a pool does."""

import logging
import math
from collections import Counter, deque
from dataclasses import dataclass, replace
from typing import get_args

from ..masking import mask
from ..result import Result, Status
from .audit import AuditFile, Origin

log = logging.getLogger("kernel_pool")

_SAMPLES_KEPT = 1024


def _mask_record(record: logging.LogRecord) -> bool:
    """Mask secrets in a log record, before any handler sees it."""
    if (masked := mask(said := record.getMessage())) != said:
        record.msg, record.args = masked, ()
    if record.exc_info:
        record.exc_text = mask(logging.Formatter().formatException(record.exc_info))
    return True


log.addFilter(_mask_record)


@dataclass(frozen=True)
class Latency:
    """How long something takes. `count` covers the pool's life. The other fields are milliseconds,
    over the latest 1,024 times.
    """

    count: int = 0
    p50: float = 0
    p95: float = 0
    max: float = 0


@dataclass(frozen=True)
class SessionUse:
    """What one session uses, as its sandbox reported at most about a second ago."""

    id: str
    name: str | None
    language: str
    sandbox: str
    busy: bool
    cells: int
    cpu_ms: float
    memory_mb: float
    processes: int
    parent: str | None = None
    """The id of the nearest open session that it was forked from."""
    pinned: bool = False


@dataclass(frozen=True)
class Stats:
    sessions: int
    """The sessions that are open now."""
    waiting: int
    """Callers in the queue."""
    warm: int
    """Kernels that are ready to be handed out."""
    warm_hits: int
    cold_starts: int
    """Sessions that found no warm kernel."""
    cells: dict[str, int]
    """How many cells have ended with each status."""
    queue_wait_ms: Latency
    start_ms: Latency
    """From the end of the queue to a kernel that is ready."""
    run_ms: Latency
    live: list[SessionUse]
    forks: int = 0
    evictions: int = 0


class Timings:
    def __init__(self) -> None:
        self.total = 0.0
        self._count = 0
        self._latest: deque[float] = deque(maxlen=_SAMPLES_KEPT)

    def add(self, milliseconds: float) -> None:
        self._count += 1
        self.total += milliseconds
        self._latest.append(milliseconds)

    def summary(self) -> Latency:
        ordered = sorted(self._latest.copy()) or [0]  # a copy, as another thread may be adding
        ranked = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.95, 1))
        return Latency(self._count, *(round(value, 3) for value in ranked))


class Monitor:
    def __init__(self, audit: AuditFile | None) -> None:
        self.audit = audit
        self.cells = Counter(dict.fromkeys(get_args(Status), 0))
        self.warm_hits = self.cold_starts = self.forks = self.evictions = 0
        self.queue_wait, self.start, self.run = Timings(), Timings(), Timings()

    def opened(
        self,
        origin: Origin,
        sandbox: str,
        warm: bool,
        wait: float,
        start: float,
        ancestors: tuple[str, ...],
    ) -> None:
        """Record a new session. `wait` and `start` are in seconds."""
        self.warm_hits += warm
        self.forks += bool(ancestors)
        self.cold_starts += not (warm or ancestors)
        source = f"a fork of {ancestors[-1]}" if ancestors else "warm" if warm else "cold"
        self.queue_wait.add(wait * 1000)
        self.start.add(start * 1000)
        log.info(
            "kpool: session %s: %s in %s, %s, ready in %.0f ms after %.0f ms in the queue",
            *(origin.session, origin.language, sandbox, source),
            *(start * 1000, wait * 1000),
        )

    def evicted(self, origin: Origin, why: str) -> None:
        self.evictions += 1
        log.info("kpool: session %s %s", origin.session, why)

    def ran(self, origin: Origin, cell: int, code: str, result: Result) -> None:
        usage = result.usage
        self.cells[result.status] += 1
        if usage.wall_ms:  # or it never reached the kernel
            self.run.add(usage.wall_ms)
        log.info(
            "kpool: session %s: cell %d: %s in %.0f ms, with %.0f ms of CPU and %.0f MB",
            *(origin.session, cell, result.status),
            *(usage.wall_ms, usage.cpu_ms, usage.peak_memory_mb),
        )
        if self.audit and not self.audit.closed:
            self.audit.write(replace(origin, cell=cell), code, result)
