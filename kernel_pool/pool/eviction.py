"""Chooses the idle session that a crowded pool can best do without."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

HALF_LIFE = 300.0
_KINSHIP = 4  # a parent or a child fades 1 + 4 times as slowly, a sibling 1 + 2 times
_MOST = 8.0  # so that a long burst of calls is not remembered for hours


@dataclass
class _Record:
    lineage: frozenset[str]
    score: float = 0


class Attention(Generic[T]):
    """Each use adds 1 to a session's score, which then halves with every half-life of disuse."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.active: T | None = None
        """The session that was used last."""
        self._records: dict[T, _Record] = {}
        self._focus: frozenset[str] = frozenset()
        self._clock = clock
        self._faded = clock()

    def add(self, session: T, lineage: Sequence[str]) -> None:
        """`lineage` holds the ids of the session and of its ancestors."""
        self._records[session] = _Record(frozenset(lineage))
        self.touch(session)

    def remove(self, session: T) -> None:
        self._records.pop(session, None)
        self.active = None if self.active is session else self.active

    def touch(self, session: T, uses: int = 1, at: float | None = None) -> None:
        if record := self._records.get(session):
            self._fade(at)
            record.score = min(record.score + uses, _MOST)
            self.active, self._focus = session, record.lineage

    def least(self, sessions: Iterable[T]) -> T | None:
        self._fade()
        return min(sessions, key=lambda each: self._records[each].score, default=None)

    def _fade(self, until: float | None = None) -> None:
        now = self._clock() if until is None else max(until, self._faded)
        passed, self._faded = now - self._faded, now
        for record in self._records.values():
            related = not record.lineage.isdisjoint(self._focus)
            kinship = _KINSHIP / max(1, len(record.lineage ^ self._focus)) if related else 0
            record.score *= 0.5 ** (passed / (HALF_LIFE * (1 + kinship)))
